"""Preallocated arrays are stored without their unwritten part, and column-major ones are not copied."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from tune_resume import CheckpointDamaged, load
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.state.arrays import pieces
from tune_resume.state.format.listing import each_item, list_contents
from tune_resume.state.format.sparse import SparseBytes

RECORD = np.dtype([("obs", "f4", 3), ("done", "?")])


def stored_bytes(checkpoint):
    return sum(entry.size for entry in read_manifest(checkpoint).files.values())


def peak_memory(action):
    tracemalloc.start()
    try:
        result = action()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(20))
def test_any_range_of_sparse_bytes_reads_back(seed):
    rng = np.random.default_rng(seed)
    data = np.resize(rng.integers(0, 256, 8, np.uint8), rng.integers(300_000, 1_500_000))
    for start in [0, len(data) - 9, *rng.integers(0, len(data), 6)][seed % 3 :]:
        run = data[start : start + rng.integers(1, 9000)]
        run[:] = rng.integers(0, 256, len(run))
    sparse = SparseBytes.find(data)
    stored = np.frombuffer(b"".join(sparse.stored_chunks(data)), np.uint8)
    assert len(stored) == sparse.stored_size < 120_000

    def read(into, skip):
        into[:] = stored[skip : skip + len(into)]

    for start, end in [(0, len(data)), *np.sort(rng.integers(0, len(data), (10, 2))).tolist()]:
        sparse.expand_into(memory := np.full(end - start, 7, np.uint8), start, read)
        assert np.array_equal(memory, data[start:end])


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.zeros((50_001, 21), np.float32),
        lambda: np.full((50_001, 21), np.nan),
        lambda: np.full(4_000_001, -1, np.int8),
        lambda: np.zeros(300_001, RECORD),
        lambda: torch.zeros(100_001, 21, dtype=torch.bfloat16),
    ],
)
@pytest.mark.parametrize("detached", [False, True])
def test_a_preallocated_buffer_is_stored_as_far_as_it_is_written(trial, allocate, detached):
    def as_bytes(array):
        return (array.view(torch.uint8).numpy() if torch.is_tensor(array) else array).tobytes()

    first, second = (trial(lambda: {"buffer": allocate()}) for _ in range(2))
    buffer = first["buffer"]
    assert stored_bytes(first.save()) < 40_000
    buffer[: len(buffer) // 100] = 3
    first.roots["later"] = allocate()
    first["later"][-1] = 5
    saved = first.save(first.capture(detached))
    assert stored_bytes(saved) < buffer.nbytes / 20
    second["buffer"][len(buffer) // 2] = 9  # which the restore must undo
    live = second["buffer"]
    second.restore(saved)
    assert second["buffer"] is live and as_bytes(live) == as_bytes(buffer)
    assert as_bytes(second["later"]) == as_bytes(first["later"])


def test_a_sparse_array_is_listed_loaded_and_verified_like_any_other(trial, monkeypatch):
    run = trial(lambda: {"buffer": np.zeros(100_000)})
    run["buffer"][[7, 60_000]] = 1.5, -0.0
    saved = run.save()
    monkeypatch.setattr(SparseBytes, "find", lambda data: None)
    whole = run.save()
    assert stored_bytes(whole) > 10 * stored_bytes(saved) and list_contents(saved) == list_contents(whole)
    (values,) = next(arrays for path, _, arrays in each_item(saved) if path == "buffer")
    load(saved.path, buffer=(loaded := np.ones(100_000)))
    assert loaded.tobytes() == values.tobytes() == run["buffer"].tobytes()

    file = Path(saved.path, "tune_resume/arrays-0.safetensors")
    assert safetensors.numpy.load_file(file)["buffer"][7] == 1.5
    file.write_bytes(file.read_bytes().replace(np.float64(1.5).tobytes(), np.float64(2.5).tobytes()))
    with pytest.raises(CheckpointDamaged, match="arrays-0"):
        run.restore(saved)


def test_a_layer_of_zeros_stays_whole_for_other_readers(trial):
    run = trial(lambda: {"model": torch.nn.Linear(400, 400)})
    torch.nn.init.zeros_(run["model"].weight)
    file = Path(run.save().path, "tune_resume/arrays-0.safetensors")
    assert safetensors.numpy.load_file(file)["model.weight"].shape == (400, 400)


@pytest.mark.parametrize("shape", [(1,), (100,), (7, 3), (2, 50), (3, 4, 9), (2, 1, 3, 40)])
@pytest.mark.parametrize("itemsize", [1, 8, 100])
def test_pieces_cover_an_array_in_row_major_order(monkeypatch, shape, itemsize):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 64)
    array = np.arange(np.prod(shape)).reshape(shape)
    cut = [array[index].ravel() for index in pieces.row_major_pieces(shape, itemsize)]
    assert np.array_equal(np.concatenate(cut), array.ravel())
    assert all(len(piece) == 1 or len(piece) * itemsize <= 64 for piece in cut)


@pytest.mark.parametrize("shape", [(2000, 1000), (2, 1_000_000)])
def test_a_column_major_array_is_never_copied_whole(trial, shape):
    def setup():
        (frozen := np.asfortranarray(np.random.rand(*shape))).flags.writeable = False
        return {"w": np.zeros(shape, order="F"), "frozen": frozen}

    first, second = trial(setup), trial(setup)
    first["w"][...] = np.random.rand(*shape)
    live = dict(second.roots)
    to_save, saved = peak_memory(first.save)
    to_restore, _ = peak_memory(lambda: second.restore(saved))
    assert max(to_save, to_restore) < first["w"].nbytes / 4
    assert all(second[name] is live[name] and np.array_equal(live[name], first[name]) for name in live)


@pytest.mark.parametrize("detached", [False, True])
def test_large_arrays_keep_their_values_and_strides(trial, detached):
    def setup():
        return {"t": torch.zeros(700, 500).T, "mostly_empty": np.zeros((700, 501), RECORD, order="F")}

    first, second = trial(setup), trial(setup)
    first["t"].normal_()
    first["mostly_empty"][400] = 1
    first.roots["reversed"] = np.random.rand(600, 1200)[::-1, ::2].T
    first.roots["channels_last"] = torch.rand(4, 8, 100, 100).to(memory_format=torch.channels_last)
    first.roots["expanded"] = torch.rand(600, 1).expand(600, 600)
    first.roots["complex"] = torch.rand(3, 4, dtype=torch.complex128).T
    address = second["t"].data_ptr()
    second.restore(first.save(first.capture(detached)))
    assert second["t"].data_ptr() == address
    for name, expected in first.roots.items():
        found, expected = np.asarray(second[name]), np.asarray(expected)
        assert found.strides == expected.strides and np.array_equal(found, expected)
