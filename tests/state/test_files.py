"""What gets written: shared, left out, detached, and how it grows."""

import gc
import random
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tune_resume import CheckpointDamaged, UnsavableState
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.checkpoint.writer import CheckpointWriter, measure
from tune_resume.state.format.listing import list_contents
from tune_resume.state.rng import seed_everything
from tune_resume.storage.path import StoragePath


def with_inputs():
    return {"data": np.random.rand(100_000), "frozen": nn.Linear(300, 300), "w": np.zeros(100_000)}


def files(checkpoint, pattern="setup-*"):
    return sorted(Path(checkpoint.path, "tune_resume").glob(pattern))


def flip_a_byte(path):
    with path.open("r+b") as file:
        file.seek(1000)
        byte = file.read(1)[0]
        file.seek(1000)
        file.write(bytes([byte ^ 1]))


def test_only_unchanged_arrays_are_shared_and_each_checkpoint_stands_alone(trial, tmp_path):
    first, second = trial(with_inputs), trial(with_inputs)
    first["w"][0], second["w"][0] = 1, 2
    a, b = first.save(), second.save()
    assert len(files(a)) == 2 and [f.stat().st_ino for f in files(a)] == [f.stat().st_ino for f in files(b)]
    second["frozen"].weight.data[0, 0] += 1  # which torch's version counter does not see
    c = second.save()
    assert len(files(c)) == 1
    for gone in (a.path, b.path, tmp_path / "pool"):
        shutil.rmtree(gone)
    (third := trial(with_inputs)).restore(c)
    assert third["w"][0] == 2 and torch.equal(third["frozen"].weight, second["frozen"].weight)


def test_trials_that_write_an_input_at_the_same_time_still_store_it_once(tmp_path):
    writers = [
        CheckpointWriter(StoragePath.at(tmp_path / name), StoragePath.at(tmp_path / "pool")) for name in "ab"
    ]
    entry = measure(lambda: [b"input"])

    def overtaken():
        writers[1].write_from_setup("file", lambda: [b"input"], entry, True)
        return [b"input"]

    writers[0].write_from_setup("file", overtaken, entry, True)
    assert [[path.name for path in writer.folder.iterdir()] for writer in writers] == [["file"], ["file"]]
    assert (writers[0].folder / "file").samefile(writers[1].folder / "file")


def test_long_texts_and_lists_from_setup_are_inputs_too(trial):
    run = trial(lambda: {"corpus": "é" * 200_000, "lines": [f"line {i}" for i in range(40_000)]})
    assert len(files(saved := run.save())) == 2 and files(saved, "state.json")[0].stat().st_size < 5000


def test_damage_to_what_setup_rebuilds_costs_nothing_and_does_not_spread(trial):
    first = trial(with_inputs)
    first["w"][0] = 1
    saved = first.save()
    good = list_contents(saved)
    for file in files(saved):
        flip_a_byte(file)
    notes = (second := trial(with_inputs)).restore(saved)
    assert len(notes) == 2 and all("setup rebuilt it" in note for note in notes)
    assert list_contents(second.save()) == good


def test_damage_to_what_setup_builds_differently_is_damage(trial):
    def setup():
        return {"data": np.random.default_rng().random(100_000)}

    saved = trial(setup).save()
    flip_a_byte(*files(saved))
    with pytest.raises(CheckpointDamaged, match="setup-"):
        trial(setup).restore(saved)


def test_datasets_and_used_gradients_are_left_out(trial):
    def setup():
        model = nn.Linear(100, 100)
        data = torch.utils.data.TensorDataset(torch.rand(9000, 100))
        return {"model": model, "opt": torch.optim.SGD(model.parameters()), "data": data}

    run = trial(setup)
    run["model"](run["data"][0][0]).sum().backward()
    assert "model.weight.grad" in list_contents(run.save())
    run["opt"].step()
    saved = run.save()
    assert "model.weight.grad" not in list_contents(saved)
    assert len(read_manifest(saved).files) == 2
    assert sum(entry.size for entry in read_manifest(saved).files.values()) < 70_000


def test_a_detached_capture_is_not_changed_by_training_and_reuses_its_buffers(trial):
    def setup():
        return {"t": torch.zeros(4, 4).T, "a": np.zeros(3), "log": []}

    run, buffers = trial(setup), []
    for step in (1, 2):
        capture = run.capture(detached=True)
        buffers.append({id(array) for arrays in capture.arrays.values() for array in arrays})
        run["t"].add_(1), run["a"].fill(step), run["log"].append(step)
        (other := trial(setup)).restore(run.save(capture))
        assert (other["t"][0, 1], other["a"][0], len(other["log"])) == (step - 1,) * 3
    assert buffers[0] == buffers[1]


def test_saving_changes_neither_the_generators_nor_the_tensors(trial):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    run = trial(lambda: {"t": torch.zeros(2)})
    expected = draws()
    seed_everything(0)
    run.save(capture := run.capture())
    assert draws() == expected
    capture.restore_generators()
    assert draws() == expected
    assert run["t"].resize_(999).shape == (999,)


def test_a_model_that_training_replaced_is_let_go(trial):
    run = trial(lambda: {"model": nn.Linear(2, 2)})
    old = weakref.ref(run["model"].weight)
    run.roots["model"] = nn.Linear(2, 2)
    run.save()
    gc.collect()
    assert old() is None


def test_restoring_into_a_trial_that_has_trained_on_undoes_that(trial):
    run = trial(lambda: {"w": np.zeros(2), "log": [], "model": nn.Linear(2, 2)})
    run["w"][0] = 1
    saved = run.save()
    run.roots.update(w=np.ones(5), late=1, model=nn.Linear(2, 2))
    run["log"].append(1)
    run.save()
    run.restore(saved)
    assert list_contents(run.save()) == list_contents(saved)


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.soak)])
def test_a_replay_buffer_becomes_a_few_arrays(trial, count):
    first, second = (trial(lambda: {"buffer": []}) for _ in range(2))
    states = [np.full(4, i, np.float32) for i in range(count + 1)]
    first["buffer"].extend((states[i], i % 3, i / 7, states[i + 1], i % 9 == 0) for i in range(count))
    saved = first.save()
    assert files(saved, "state.json")[0].stat().st_size < 5000
    assert sum(file.stat().st_size for file in files(saved, "arrays-*")) < 45 * count + 20_000
    second.restore(saved)
    buffer = second["buffer"]
    assert [t[1:3] + t[4:] for t in buffer] == [t[1:3] + t[4:] for t in first["buffer"]]
    assert np.array_equal([t[0] for t in buffer], states[:-1]) and buffer[5][3] is buffer[6][0]


def test_the_description_gives_the_size_and_the_largest_attributes(trial):
    run = trial(lambda: {"small": np.zeros(1024), "big": [np.zeros(2**17), np.zeros(2**17)]})
    assert run.capture().describe() == "2.1 MB of arrays; largest: big (2.1 MB), small (8.2 kB)"


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_over_a_read_only_file_is_not_written_to(trial, tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(4.0))
    first, second = (trial(lambda: {"x": torch.from_numpy(np.load(path, mmap_mode="r"))}) for _ in range(2))
    second.restore(first.save())
    assert second["x"].tolist() == [0, 1, 2, 3]


def holding(**attributes):
    vars(data := torch.utils.data.Dataset()).update(attributes)
    return lambda: {"data": data}


def test_a_dataset_that_setup_now_makes_differently_is_named(trial):
    def setup(words, folder):
        files = [(f"{folder}/{i}.png", i) for i in range(999)]
        return holding(vocabulary={w: i for i, w in enumerate(words)}, files=files, x=torch.ones(2))

    saved = trial(setup("ab", "/old")).save()
    assert trial(setup("ab", "/moved")).restore(saved) == []
    (note,) = trial(setup("ba", "/old")).restore(saved)
    assert note.startswith("data.vocabulary is not what setup made before")


def test_a_large_array_that_a_dataset_shuffles_is_saved(trial):
    first, second = (trial(holding(x=np.arange(3e6))) for _ in range(2))
    assert "data.x" not in list_contents(first.save())
    first["data"].x[:] = first["data"].x[::-1]
    second.restore(first.save())
    assert second["data"].x[-1] == 0


def test_a_stream_inside_a_dataset_is_refused(trial):
    with pytest.raises(UnsavableState, match="data.stream is a live iterator"):
        trial(holding(stream=(x for x in "ab"))).capture()


def test_a_restored_gradient_is_left_out_too_once_a_step_has_used_it(trial):
    """Or check_resume would find a difference that changes no number."""

    def setup():
        return {"w": (w := nn.Parameter(torch.ones(1))), "opt": torch.optim.SGD([w])}

    first, second = trial(setup), trial(setup)
    first["w"].backward()
    second.restore(first.save())
    second["opt"].step()
    assert second["w"].grad == 1 and "w.grad" not in list_contents(second.save())
