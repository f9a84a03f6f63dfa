"""What a GPU does differently, imitated on the CPU, so that these faults are caught on any machine."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.devices import kinds
from tune_resume import Loop, load
from tune_resume.checkpoint.verify import read_manifest
from tune_resume.checkpoint.writer import measure
from tune_resume.state.arrays.torch_arrays import TORCH
from tune_resume.state.arrays.torch_devices import available_device, on_chosen_device, wait_for_devices
from tune_resume.state.rng import move_cuda_generators
from tune_resume.storage.path import StoragePath


class OnDevice(nn.Parameter):
    """As on Apple's MPS, its pointer is that of a small handle, and says nothing of where its bytes are."""

    is_cpu = False

    def data_ptr(self):
        return 4096 + self.storage_offset() * self.itemsize


def test_tensors_on_a_device_are_views_only_if_they_share_a_storage(tmp_path):
    def train():
        loop = Loop(tmp_path)
        large, small = OnDevice(torch.zeros(64)), OnDevice(torch.zeros(8))
        loop.track(large=large, small=small)
        for _ in loop.steps(1):
            large.data += torch.arange(64)
            small.data -= 1
            loop.state["window"] = OnDevice(large.data[10:14])
        return large, small, loop.state["window"]

    train()
    large, small, window = train()
    assert small.tolist() == [-1] * 8 and window.tolist() == [10, 11, 12, 13]
    large.data.zero_()
    assert small.tolist() == [-1] * 8 and not window.any()


def test_a_long_container_on_a_device_is_stacked_in_pieces(monkeypatch):
    rows, lengths, stack = [OnDevice(torch.full((2,), n), False) for n in range(2500)], [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda items: lengths.append(len(items)) or stack(items))
    stacked, _, _ = TORCH.stack(rows)
    assert stacked.tolist() == [[n, n] for n in range(2500)] and lengths == [1024, 1024, 452]


def test_two_tensors_over_one_numpy_array_stay_views(tmp_path):
    def train():
        loop = Loop(tmp_path)
        for _ in loop.steps(1):
            memory = np.arange(6.0)
            loop.state.update(whole=torch.from_numpy(memory), end=torch.from_numpy(memory[4:]))
        return loop.state

    train()
    state = train()
    state["whole"] += 1
    assert state["end"].tolist() == [5, 6]


def imitate_cuda(monkeypatch, devices, synchronize=None, **others):
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: devices,
        "synchronize": synchronize,
        "get_rng_state_all": list,
        "set_rng_state_all": lambda _: None,
    }
    for name, function in (functions | others).items():
        monkeypatch.setattr(torch.cuda, name, function)


@pytest.mark.parametrize("save_every_s", [None, 1e-9])
def test_a_save_holds_the_work_that_was_still_queued(tmp_path, monkeypatch, save_every_s):
    queued = []

    def finish_queued_work(_):
        assert threading.current_thread() is threading.main_thread()
        while queued:
            queued.pop().add_(1)

    weight, rows = torch.zeros(4), [torch.zeros(1) for _ in range(256)]
    loop = Loop(tmp_path, save_every_s=save_every_s, weight=weight, rows=rows)
    with monkeypatch.context() as patch:
        imitate_cuda(patch, 1, finish_queued_work)
        for _ in loop.steps(2):
            queued += [weight, rows[0]]
    load(tmp_path, weight=(weight := torch.zeros(4)), rows=(rows := []))
    assert weight.tolist() == [2] * 4 and rows[0].item() == 2


def test_a_gpu_that_is_not_in_use_is_not_waited_for(monkeypatch):
    waited_for = []
    statistics = {"get_allocator_backend": lambda: "native", "memory_reserved": [0, 512, 0, 512].__getitem__}
    imitate_cuda(monkeypatch, 4, waited_for.append, **statistics)
    wait_for_devices()
    assert waited_for == [1, 3]


def save_as_if_on(device_name, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: device_name)  # in pickles
        kinds.train(folder, torch.device("cpu"), "first")
    (checkpoint,) = folder.glob("checkpoint_*")
    manifest, file = read_manifest(StoragePath.at(checkpoint)), Path(checkpoint, "tune_resume/state.json")
    document = json.loads(file.read_bytes())
    for node in document["nodes"] + document["setup"]:
        for part in (node, *node.get("columns", ())):
            if "device" in part and not node["path"].startswith("<generators>"):
                part["device"] = device_name
    file.write_text(json.dumps(document))
    manifest.files["tune_resume/state.json"] = measure(lambda: [file.read_bytes()])
    file.with_name("manifest.json").write_bytes(manifest.to_bytes())


@pytest.mark.parametrize("gpu_is_still_there", [False, True])
def test_what_training_made_on_a_gpu_follows_the_model_to_the_cpu(tmp_path, monkeypatch, gpu_is_still_there):
    save_as_if_on("cuda:1", tmp_path, monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_is_still_there)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 * gpu_is_still_there)
    state = kinds.train(tmp_path, torch.device("cpu"), "second")
    assert state["made_by"] == "first"
    kinds.assert_all_on(torch.device("cpu"), state)


def test_load_puts_a_sparse_tensor_where_the_callers_is(tmp_path, monkeypatch):
    def build():
        model = nn.Module()
        model.register_buffer("adjacency", torch.eye(2).to_sparse())
        return model

    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        for _ in Loop(tmp_path, model=(trained := build())).steps(1):
            trained.adjacency.mul_(3)
    imitate_cuda(monkeypatch, 1, is_initialized=lambda: False)
    load(tmp_path, allow_pickle=True, model=(model := build()))
    assert model.adjacency.is_cpu and model.adjacency.to_dense().tolist() == [[3, 0], [0, 3]]


def test_a_wrapper_subclass_is_rebuilt_on_the_chosen_device():
    rebuild, arguments = torch.Tensor._reduce_ex_internal(kinds.Wrapper(torch.ones(2)), 4)
    on_gpu = [torch.device("cuda:1") if isinstance(value, torch.device) else value for value in arguments]
    moved = on_chosen_device(rebuild.__module__, rebuild.__name__, rebuild, {"cuda:1": "cpu"}.get)(*on_gpu)
    assert type(moved) is kinds.Wrapper and moved.device == torch.device("cpu")


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (1, "cuda:0"), (4, "cuda:3")])
def test_a_missing_gpu_is_replaced_by_the_first_or_else_by_the_cpu(monkeypatch, gpus, expected):
    imitate_cuda(monkeypatch, gpus, is_available=lambda: gpus > 0)
    assert str(available_device("cuda:3")) == expected


def test_a_gpus_generator_moves_with_the_model():
    state = {"cuda": ["first", "second"]}
    move_cuda_generators(state, {"cuda:1": "cuda:0", "cuda:0": "cuda:3", "mps:0": "cuda:1"})
    assert [state["cuda"][index] for index in (0, 1, 3)] == ["second", "second", "first"]
