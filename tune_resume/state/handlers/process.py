"""What belongs to the process or to the code. It is not saved, but found again in the new process."""

import enum
import functools
import io
import logging
import random
import threading
import types
import weakref
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

import numpy as np

from tune_resume.state import names
from tune_resume.state.arrays.base import Array
from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import (
    BuildContext,
    CannotSave,
    Handler,
    Parts,
    PrepareContext,
    Registration,
    SaveContext,
)
from tune_resume.state.handlers.objects import LIVE_ITERATOR, PICKLE
from tune_resume.state.handlers.sampling import children, sample_reachable
from tune_resume.state.names import ABSENT
from tune_resume.state.rng import is_global_generator


class KeepLiveHandler(Handler):
    """The base for objects that stay as `setup` built them."""

    stateless = True

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        # A closure or a `partial` may be the only holder of a random generator, which must still be saved.
        if context.at_setup and context.handler_for(obj).is_code:
            reachable = sample_reachable(children(obj, context), context)
            context.memo[id(obj)] = [item for item in reachable if context.handler_for(item).is_rng]
        rngs = context.memo.get(id(obj), ())
        return {f":generators[{index}]": rng for index, rng in enumerate(rngs)}, []

    def prepare(self, context: PrepareContext) -> None:
        pass

    def create(self, context: BuildContext) -> Any:
        return context.live


class LeftOutHandler(KeepLiveHandler):
    """A file, socket, thread or the like. No checkpoint may create one."""

    is_generic = True

    def safe_name(self, obj: Any, node: Node) -> None:
        return None


class OwnerHandler(LeftOutHandler):
    """A reference back to the trainable, loop or actor whose state is being saved."""

    is_generic = False

    def create(self, context: BuildContext) -> Any:
        return context.live if context.owner is None else context.owner


class LockHandler(KeepLiveHandler):
    never_pickled = True

    def create(self, context: BuildContext) -> Any:
        if context.live is not ABSENT:
            return context.live
        factories = {"lock": threading.Lock, "RLock": threading.RLock}
        return factories[context.node["class"].rpartition(":")[2]]()


class LoggerHandler(KeepLiveHandler):
    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node["name"] = obj.name
        return {}, []

    def create(self, context: BuildContext) -> Any:
        return logging.getLogger(context.node["name"]) if context.live is ABSENT else context.live


class NamedHandler(KeepLiveHandler):
    """A function, class, module or constant, which is stored as its name."""

    stores_class = False
    is_code = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if names.name_of(obj):
            return self
        if from_setup and not isinstance(obj, enum.Enum):
            return LEFT_OUT
        return PICKLE

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node["name"] = names.name_of(obj)
        return {}, []

    def children(self, obj: Any) -> list[Any]:
        if isinstance(obj, functools.partial):
            return [obj.func, *obj.args, *obj.keywords.values()]
        if type(obj) is not types.FunctionType:
            return []
        held = list(obj.__defaults__ or ())
        for cell in obj.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                held.append(cell.cell_contents)
        return held

    def pickle_by_reference(self, obj: Any, context: SaveContext) -> bool:
        if (
            isinstance(obj, type)
            and names.module_name(obj) == "__main__"
            and "<locals>" not in obj.__qualname__
        ):
            return True  # cloudpickle would create a second class of that name
        return context.is_from_setup(obj) and not names.name_of(obj)

    def can_pair(self, saved: Node, live: Node) -> bool:
        return saved["name"] == live["name"]

    def safe_name(self, obj: Any, node: Node) -> tuple[str, Any]:
        return node["name"], obj

    def prepare(self, context: PrepareContext) -> None:
        if context.live is ABSENT:
            context.require_name(context.node["name"])

    def create(self, context: BuildContext) -> Any:
        return context.resolved(context.node["name"]) if context.live is ABSENT else context.live


class MethodHandler(Handler):
    """A bound method, which is stored as its object and its name."""

    stores_class = False
    built_from_parts = True
    stateless = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        is_bound = obj.__self__ is not None and not isinstance(obj.__self__, types.ModuleType)
        if is_bound and getattr(obj.__self__, getattr(obj, "__name__", ""), None) == obj:
            return self
        return NAMED.refine(obj, from_setup, context)

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        node["name"] = obj.__name__
        return {".__self__": obj.__self__}, []

    def children(self, obj: Any) -> list[Any]:
        owner = obj.__self__
        is_generator = isinstance(owner, (random.Random, np.random.Generator, np.random.RandomState))
        # Not every owner of a method that is written in C: a vocabulary's `get` would cost time at each save.
        is_followed = type(obj) is types.MethodType or (is_generator and not is_global_generator(owner))
        return [owner] if is_followed else []

    def pickle_by_reference(self, obj: Any, context: SaveContext) -> bool:
        return NAMED.pickle_by_reference(obj, context)

    def prepare(self, context: PrepareContext) -> None:
        if context.live is ABSENT:
            context.require_trust("is a method")

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        live = context.live
        if ".__self__" not in parts or (live is not ABSENT and live.__self__ is parts[".__self__"]):
            return live
        return getattr(parts[".__self__"], context.node["name"] if live is ABSENT else live.__name__)


class WeakReferenceHandler(Handler):
    stores_class = False
    built_from_parts = True

    def parts(self, obj: Any) -> Parts:
        return {"()": obj()}

    def construct(self, parts: Parts, context: BuildContext) -> Any:
        referent = parts.get("()")
        if referent is None:
            return weakref.ref(set())  # the set is freed at once, so a dead reference stays dead
        return weakref.ref(referent)


class RefusingHandler(Handler):
    """For a type that cannot be saved. `reason` is the message of the `CannotSave`."""

    is_stored = False
    match_priority = 2

    def __init__(self, reason: str, allowed_from_setup: bool = False) -> None:
        super().__init__("refused")
        self._reason, self._allowed_from_setup = reason, allowed_from_setup

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if from_setup and self._allowed_from_setup:
            return LEFT_OUT
        raise CannotSave(self._reason)


class ChildProcessHandler(LeftOutHandler):
    is_stored = False

    def describe(self, obj: Any, node: Node, context: SaveContext) -> tuple[Parts, list[Array]]:
        # Release 0.1.0 refused only its key, so programs have that path in `not_saved`.
        if context.is_saved(node, "._config.authkey") and context.is_saved(node, "._config"):
            raise CannotSave(
                "is another process, whose state cannot be saved. Call "
                "tune_resume.register(cls, get_state, set_state) for the class that holds it"
            )
        return {}, []


class ActorHandler(LeftOutHandler):
    """A Ray actor that the trial created. Its state is saved in its own process, by the same rules."""

    is_actor = True
    is_generic = False
    stateless = False
    holds_weights = True
    never_pickled = True

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        if not context.owns_actor(obj):
            return LEFT_OUT
        if not from_setup:
            raise CannotSave(
                "is an actor that was made after setup, so a resumed trial lacks it. Make it in setup"
            )
        return self


LEFT_OUT = LeftOutHandler("left_out")
OWNER = OwnerHandler("owner")
NAMED = NamedHandler("named")
ACTOR = ActorHandler("actor")

_CACHED_FUNCTION = type(functools.cache(len))
_LEFT_OUT_CLASSES = """
    _thread._local threading.Thread threading.Event threading.Condition threading.Semaphore
    tempfile.TemporaryDirectory tempfile._TemporaryFileWrapper _csv.writer csv.DictWriter _socket.socket
    subprocess.Popen multiprocessing.Pool psutil.Process torch.Stream torch.Event torch.ProcessGroup
    torch.Graph torch.SummaryWriter tensorboardX.SummaryWriter tqdm.tqdm wandb.Run keras.Tracker
    datasets.arrow_dataset.Dataset datasets.dataset_dict.DatasetDict datasets.iterable_dataset.IterableDataset
    ray.Dataset tensorflow.DatasetV2 multiprocessing._ConnectionBase selectors.BaseSelector
    torch.FSDPState torch.FSDPParamGroup torch.DeviceMesh
"""

REGISTRATIONS = [
    Registration(
        NAMED,
        base_classes=[
            type,
            types.FunctionType,
            types.ModuleType,
            functools.partial,
            _CACHED_FUNCTION,
            np.ufunc,
            enum.Enum,
        ],
    ),
    Registration(
        LEFT_OUT,
        base_classes=[io.IOBase, Executor, logging.Handler, logging.LoggerAdapter, random.SystemRandom],
        class_names=_LEFT_OUT_CLASSES.split(),
    ),
    Registration(OWNER),
    Registration(LoggerHandler("logger"), base_classes=[logging.Logger]),
    Registration(LockHandler("lock"), exact_types=[type(threading.Lock()), type(threading.RLock())]),
    Registration(MethodHandler("method"), exact_types=[types.MethodType, types.BuiltinMethodType]),
    Registration(WeakReferenceHandler("weakref"), exact_types=[weakref.ref]),
    Registration(ACTOR, class_names=["ray.ActorHandle"]),
    Registration(
        RefusingHandler(LIVE_ITERATOR),
        exact_types=[types.GeneratorType],
        class_names=["torch._BaseDataLoaderIter"],
    ),
    Registration(ChildProcessHandler(LEFT_OUT.kind), class_names=["multiprocessing.BaseProcess"]),
    Registration(
        RefusingHandler(
            "is a trainer with a loop of its own. Give it a ResumeCallback from tune_resume.integrations"
        ),
        class_names=["lightning.Trainer", "pytorch_lightning.Trainer", "transformers.Trainer"],
    ),
    Registration(
        RefusingHandler(
            "is a result that another process holds. Fetch it before the step ends", allowed_from_setup=True
        ),
        class_names=["ray.ObjectRef"],
    ),
]
