"""Which kind an object is. Classes of other libraries are matched by name, so none is imported."""

import enum
import functools
import importlib
import io
import logging
import random
import threading
import types
import weakref
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from tune_resume.state import values
from tune_resume.state.kinds import numerical, objects, process
from tune_resume.state.kinds.base import KINDS, Kind
from tune_resume.state.kinds.containers import CONTAINERS

# Kinds whose module is imported on first use.
_HOMES = {
    "dataset": "datasets",
    **dict.fromkeys(("tensor", "torch_generator"), "tensors"),
    **dict.fromkeys(("module", "wrapper", "optimizer", "loader", "handle"), "modules"),
    **dict.fromkeys(("keras", "keras_optimizer", "keras_variable"), "keras"),
}

_EXACTLY: dict[type, Kind] = {
    np.ndarray: numerical.ARRAY,
    np.memmap: numerical.ARRAY,
    np.random.Generator: numerical.GENERATOR,
    np.random.RandomState: numerical.RANDOM_STATE,
    random.Random: numerical.RANDOM,
    str: objects.TEXT,
    bytes: objects.BYTES,
    bytearray: objects.BYTEARRAY,
    io.BytesIO: objects.PICKLE,
    types.MethodType: process.METHOD,
    types.BuiltinMethodType: process.METHOD,
    types.SimpleNamespace: objects.OBJECT,
    types.GeneratorType: process.ITERATOR,
    weakref.ref: process.WEAK_REFERENCE,
    type(threading.Lock()): process.LOCK,
    type(threading.RLock()): process.LOCK,
}
_CODE = (type, types.FunctionType, types.ModuleType, functools.partial, np.ufunc, enum.Enum)
_PROCESS = (io.IOBase, Executor, logging.Handler, logging.LoggerAdapter, random.SystemRandom)

# "<top package>.<class>" of a class or any of its bases. The most derived one decides.
_BY_NAME = {
    "torch.Tensor": "tensor",
    "torch.Generator": "torch_generator",
    "torch.Module": "module",
    "torch.Optimizer": "optimizer",
    "torch.DataLoader": "loader",
    "torch.RemovableHandle": "handle",
    "torch.Dataset": "dataset",
    "keras.PyDataset": "dataset",
    "keras.Layer": "keras",
    "keras.Metric": "keras",
    "keras.SeedGenerator": "keras",
    "keras.BaseOptimizer": "keras_optimizer",
    "keras.Variable": "keras_variable",
    "ray.ActorHandle": "actor",
    "torch.DataParallel": "wrapper",
    "torch.DistributedDataParallel": "wrapper",
    "torch.OptimizedModule": "wrapper",
    "torch.ScriptModule": "wrapper",
    # Their own way of being pickled drops state, refuses, or is not needed.
    "torch.GradScaler": "object",
    "sklearn.BaseEstimator": "object",
    "keras.Loss": "object",
    "gymnasium.EzPickle": "object",
    "gym.EzPickle": "object",
}
_LEFT_OUT = """
    _thread._local threading.Thread threading.Event threading.Condition threading.Semaphore
    tempfile.TemporaryDirectory tempfile._TemporaryFileWrapper _csv.writer csv.DictWriter _socket.socket
    subprocess.Popen multiprocessing.Pool psutil.Process torch.Stream torch.Event torch.ProcessGroup
    torch.Graph torch.SummaryWriter tensorboardX.SummaryWriter tqdm.tqdm wandb.Run keras.Tracker
    datasets.Dataset datasets.DatasetDict datasets.IterableDataset ray.Dataset tensorflow.DatasetV2
"""
_BY_NAME |= dict.fromkeys(_LEFT_OUT.split(), "left_out")
_REFUSED = {
    "torch._BaseDataLoaderIter": process.ITERATOR,
    "ray.ObjectRef": process.FUTURE,
    "lightning.Trainer": process.TRAINER,
    "pytorch_lightning.Trainer": process.TRAINER,
    "transformers.Trainer": process.TRAINER,
}


def kind_named(name: str) -> Kind:
    if name not in KINDS and name in _HOMES:
        importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return KINDS[name]


def _kind_of(cls: type) -> Kind:
    if cls in _EXACTLY:
        return _EXACTLY[cls]
    if issubclass(cls, _CODE) or cls.__name__ == "_lru_cache_wrapper":
        return process.NAMED
    if issubclass(cls, _PROCESS):
        return process.LEFT_OUT
    if issubclass(cls, logging.Logger):
        return process.LOGGER
    if issubclass(cls, np.random.BitGenerator):
        return numerical.BIT_GENERATOR
    bases = [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]
    if refused := [_REFUSED[base] for base in bases if base in _REFUSED]:
        return refused[0]
    if known := [_BY_NAME[base] for base in bases if base in _BY_NAME]:
        # On the torch backend, Keras's layers are also torch modules.
        return kind_named("keras" if "keras" in known else known[0])
    for container in CONTAINERS:
        if issubclass(cls, container.base):
            in_python = cls is container.base or "__new__" not in vars(cls) or hasattr(cls, "_fields")
            return container if in_python and not objects.slots(cls) else objects.PICKLE
    if objects.is_all_attributes(cls) and not objects.overrides(cls, "__reduce__", "__reduce_ex__"):
        return objects.GETSTATE if objects.overrides(cls, "__getstate__", "__setstate__") else objects.OBJECT
    return objects.STATE_DICT if hasattr(cls, "load_state_dict") else objects.PICKLE


kind_of: Callable[[type], Kind] = functools.lru_cache(4096)(_kind_of)


def can_be_filled(obj: object) -> bool:
    """False for what a restore can only replace, which leaves the caller's variable as it was."""
    return values.encode(obj) is values.NOT_PLAIN and kind_of(type(obj)).name not in (
        "pickle",
        "bytes",
        "str",
    )
