"""A new array library and a new handler plug in through the registry alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tune_resume import UnsupportedVersion, load
from tune_resume.checkpoint.manifest import read_manifest
from tune_resume.checkpoint.writer import measure
from tune_resume.state.arrays.base import ArrayLibrary
from tune_resume.state.format.listing import list_contents
from tune_resume.state.handlers.base import Handler, Registration
from tune_resume.state.handlers.objects import StateFunctionsHandler
from tune_resume.state.registry import BUILT_IN, REGISTRY, Registry


class FrozenArray:
    """Immutable, as JAX's arrays are, and unknown to NumPy and to pickle."""

    dtype, itemsize = "float32", 4

    def __init__(self, numbers):
        self.data = np.array(numbers, np.float32).tobytes()
        self.shape, self.nbytes = (len(numbers),), len(self.data)

    def __reduce__(self):
        raise TypeError("cannot be pickled")


class PicklableArray(FrozenArray):
    def __reduce__(self):
        return PicklableArray, (np.frombuffer(self.data, np.float32).tolist(),)


class FrozenArrays(ArrayLibrary):
    def dtype_name(self, array):
        return array.dtype

    def to_bytes(self, array):
        return np.frombuffer(array.data, np.uint8)

    def snapshot(self, array, buffer):
        return np.frombuffer(array.data, np.float32).copy()


class FrozenArrayHandler(Handler):
    array_library = FrozenArrays()
    stores_class = False
    holds_weights = True
    restores_in_place = False

    def describe(self, obj, node, context):
        node.update(dtype=obj.dtype, shape=list(obj.shape))
        return {}, [obj]

    def create(self, context):
        return FrozenArray(context.read().view(np.float32))


class Cursor:
    """Holds a generator, so it is refused unless it has a handler."""

    def __init__(self):
        self.seek({"position": 0})

    def seek(self, state):
        self.position = state["position"]
        self.items = (n * n for n in range(self.position, 99))

    def read(self):
        self.position += 1
        return next(self.items)


@pytest.fixture(scope="module", autouse=True)
def toy_library():
    REGISTRY.add(Registration(FrozenArrayHandler("toy_array"), exact_types=[FrozenArray]))
    cursors = StateFunctionsHandler("toy_cursor", lambda cursor: {"position": cursor.position}, Cursor.seek)
    REGISTRY.add(Registration(cursors, base_classes=[Cursor]))


def setup_toys():
    return {"params": {"w": FrozenArray([0, 0])}, "data": FrozenArray(range(70_000)), "cursor": Cursor()}


@pytest.mark.parametrize("detached", [False, True])
def test_a_new_array_library_and_a_new_handler_round_trip(trial, detached):
    first, second = trial(setup_toys), trial(setup_toys)
    first["params"]["w"] = trained = FrozenArray([1, 2])
    first.roots["history"] = [FrozenArray([n]) for n in range(300)]
    first["cursor"].read(), first["cursor"].read()
    saved, cursor = first.save(first.capture(detached)), second["cursor"]
    assert second.restore(saved) == []
    assert second["params"]["w"].data == trained.data and second["data"].data == first["data"].data
    assert [array.data for array in second["history"]] == [array.data for array in first["history"]]
    assert second["cursor"] is cursor and cursor.read() == 4

    folder = Path(saved.path, "tune_resume")
    assert read_manifest(saved).pickled == [] and len(list(folder.glob("setup-*"))) == 1
    assert load_file(folder / "arrays-0.safetensors")["params.w"].tolist() == [1, 2]
    assert list_contents(saved)["params.w"].description == "float32 [2]"
    params = {"w": FrozenArray([0, 0])}
    load(saved.path, params=params)
    assert params["w"].data == trained.data


def test_an_array_that_was_pickled_resumes_once_it_has_a_handler(trial):
    def setup():
        return {"data": PicklableArray([7]), "params": {"w": PicklableArray([0])}}

    first = trial(setup)
    first["params"]["w"] = PicklableArray([1])
    saved = first.save()
    assert read_manifest(saved).pickled == ["data", "params.w"]

    handler = FrozenArrayHandler("picklable_toy_array")
    handler.stores_class = True
    REGISTRY.add(Registration(handler, exact_types=[PicklableArray]))
    second = trial(setup)
    assert second.restore(saved) == []
    assert (second["data"].data, second["params"]["w"].data) == (
        first["data"].data,
        first["params"]["w"].data,
    )
    assert read_manifest(second.save()).pickled == []


def test_a_collision_is_an_error_and_registers_nothing():
    registry, mine = Registry(BUILT_IN), Handler("mine")
    before = registry.for_type(Cursor)
    with pytest.raises(ValueError, match="for 'tensor': TensorHandler is already registered"):
        registry.add(Registration(Handler("tensor")))
    with pytest.raises(ValueError, match="numpy.ndarray.*already registered"):
        registry.add(Registration(mine, exact_types=[Cursor, np.ndarray]))
    assert mine not in registry.handlers() and registry.for_type(Cursor) is before
    registry.add(Registration(mine, exact_types=[Cursor]))
    assert registry.for_type(Cursor) is mine


def test_an_unknown_kind_is_named_before_anything_is_restored(trial):
    first, second = (trial(lambda: {"w": np.zeros(1), "log": []}) for _ in range(2))
    first["w"][0], first.roots["late"] = 1, Cursor()
    saved = first.save()
    manifest, file = read_manifest(saved), Path(saved.path, "tune_resume/state.json")
    file.write_text(file.read_text().replace("toy_cursor", "from_the_future"))
    manifest.files["tune_resume/state.json"] = measure(lambda: [file.read_bytes()])
    file.with_name("manifest.json").write_bytes(manifest.to_bytes())
    with pytest.raises(UnsupportedVersion, match="stores late as the kind 'from_the_future'"):
        second.restore(saved)
    assert second["w"][0] == 0
    load(saved.path, w=second["w"])  # the rest can still be loaded
    assert second["w"][0] == 1


def test_the_handlers_load_without_their_libraries():
    code = "import json, sys, tune_resume.state.load; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code], env=os.environ))
    assert not {"torch", "keras", "ray", "jax", "flax", "xgboost", "lightgbm"} & set(modules)
