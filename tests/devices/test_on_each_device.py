"""Each test runs on the CPU, and on a CUDA GPU where there is one."""

import contextlib
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from tests.devices import kinds
from tune_resume import Loop, load, register
from tune_resume.checkpoint.verify import read_manifest
from tune_resume.storage.path import StoragePath


def train_with_dropout(folder, device, steps):
    loop = Loop(folder, seed=3)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.5), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0, growth_interval=2)
    loop.track(model=model, optimizer=optimizer, scaler=scaler)
    history = []
    for step in loop.steps(steps):
        inputs = torch.randn(16, 8, device=device)
        optimizer.zero_grad()
        with torch.autocast(device.type):
            loss = model(inputs).float().square().mean()
        overflow = float("inf") if step == 1 else 1.0  # so that the scaler also skips a step and backs off
        scaler.scale(loss * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((loss.item(), scaler.get_scale()))
    return history, [value.tolist() for value in model.state_dict().values()]


def test_a_resume_with_dropout_and_a_gradient_scaler_is_exact(tmp_path, device):
    history, weights = train_with_dropout(tmp_path / "straight", device, 6)
    assert [scale for _, scale in history] == [4, 2, 2, 4, 4, 8]
    train_with_dropout(tmp_path / "resumed", device, 3)
    assert train_with_dropout(tmp_path / "resumed", device, 6) == (history[3:], weights)


@contextlib.contextmanager
def on_a_late_side_stream(device):
    """What is queued inside runs a good while after the block has ended. The CPU has no streams."""
    if device.type == "cpu":
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)  # cycles
        yield
    assert not stream.query(), "the stream's work ended before the save began"


@pytest.mark.parametrize("save_every_s", [None, 1e-9], ids=["at once", "in the background"])
def test_a_save_waits_for_work_on_a_side_stream(tmp_path, device, save_every_s):
    def build():  # large enough for a save to use several threads
        return torch.zeros(9 << 20, device=device), [torch.zeros(4, device=device) for _ in range(256)]

    weight, rows = build()
    for tensor in (weight, *rows):
        tensor.add_(0)  # CUDA loads a kernel at its first use, and that would wait for the stream
    loop = Loop(tmp_path, save_every_s=save_every_s, weight=weight, rows=rows)
    for _ in loop.steps(3):
        with on_a_late_side_stream(device):
            for tensor in (weight, *rows):
                tensor.add_(1)
    checkpoints = sorted(tmp_path.glob("checkpoint_*"))
    assert checkpoints
    for checkpoint in checkpoints:
        weight, rows = build()
        load(checkpoint, weight=weight, rows=rows)
        steps_done = read_manifest(StoragePath.at(checkpoint)).training_iteration
        assert torch.cat([weight, *rows]).unique().tolist() == [steps_done]


def test_every_kind_of_tensor_resumes_on_its_own_device(tmp_path, device):
    kinds.train(tmp_path, device, "first")
    state = kinds.train(tmp_path, device, "second")
    assert state["made_by"] == "first"
    kinds.assert_all_on(device, state)


@pytest.mark.extra
def test_every_kind_of_tensor_resumes_where_there_is_no_gpu(tmp_path, device):
    kinds.train(tmp_path, device, "first")
    command = [sys.executable, "-c", "from tests.devices.kinds import main; main()", tmp_path]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output(command, env=hidden, text=True).strip() == "first"


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_run_resumes_on_another_gpu(tmp_path):
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    history, weights = train_with_dropout(tmp_path / "straight", first, 6)
    train_with_dropout(tmp_path / "moved", first, 3)
    with torch.cuda.device(second):  # where the scaler keeps its tensors
        assert train_with_dropout(tmp_path / "moved", second, 6) == (history[3:], weights)
    kinds.train(tmp_path / "kinds", first, "first")
    state = kinds.train(tmp_path / "kinds", second, "second")
    assert {state[name].device for name in ("dense", "sparse", "wrapper")} == {state["rows"][0].device}
    assert state["dense"].device == second


@pytest.mark.parametrize("direction", ["to the CPU", "from the CPU"])
def test_load_keeps_the_callers_devices(tmp_path, device, direction):
    def build(device):
        model = nn.Linear(4, 4).to(device)
        model.register_buffer("adjacency", torch.eye(4, device=device).to_sparse())
        return model, [torch.zeros(2, device=device) for _ in range(256)]

    source, target = (device, "cpu") if direction == "to the CPU" else ("cpu", device)
    trained, trained_rows = build(source)
    for _ in Loop(tmp_path, model=trained, rows=trained_rows).steps(1):
        trained.weight.data += 1
        trained.adjacency.mul_(3)
        trained_rows[7] += 5
    model, rows = build(target)
    load(tmp_path, allow_pickle=True, model=model, rows=rows)
    assert {tensor.device.type for tensor in (model.weight, model.adjacency, *rows)} == {
        torch.device(target).type
    }
    assert model.weight.tolist() == trained.weight.tolist() and rows[7].tolist() == [5, 5]
    assert model.adjacency.to_dense().tolist() == (3 * torch.eye(4)).tolist()


class Averager:
    """Its state is a new tensor each time, which only the save holds."""

    def __init__(self, device):
        self.total, self.copies = torch.zeros(1 << 16, device=device), []

    def state(self):
        self.copies.append(weakref.ref(copy := self.total.clone()))
        return {"total": copy}


def test_memory_stays_flat_over_20_saves(tmp_path, device, no_collector):
    register(Averager, Averager.state, lambda averager, state: averager.total.copy_(state["total"]))
    averager, rows = Averager(device), [torch.zeros(256, device=device) for _ in range(300)]
    loop, replaced, alive, allocated = Loop(tmp_path, averager=averager, rows=rows), [], [], []
    for step in loop.steps(21):
        # Of the copies, the first is what `setup` built, which is kept to compare with.
        alive.append(sum(ref() is not None for ref in averager.copies[1:] + replaced[:-1]))
        allocated.append(torch.cuda.memory_allocated() if device.type == "cuda" else 0)
        rows[step] = torch.ones(256, device=device)
        loop.state["pickled"] = torch.ones(64, device=device).to_sparse()
        replaced.append(weakref.ref(loop.state["pickled"]))
    assert len(averager.copies) > 20 and alive == [0] * 21
    assert max(allocated[2:]) <= allocated[1]
