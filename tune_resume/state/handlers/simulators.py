"""Simulators that keep their state in C: MuJoCo and pybullet are saved, and others are refused by name.

A simulator's own format is held in a `BytesIO`, which is stored as a pickle. So an untrusted checkpoint
never reaches the simulator's parser, and the resume check does not compare the addresses in it.
"""

import os
import tempfile
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from tune_resume.state.format.document import Node
from tune_resume.state.handlers.base import Handler, Parts, PrepareContext, Registration, SaveContext
from tune_resume.state.handlers.most_attributes import MostAttributesHandler
from tune_resume.state.handlers.objects import PICKLE, StateFunctionsHandler
from tune_resume.state.handlers.process import RefusingHandler

_WAYS_OUT = (
    "To resume exactly, call tune_resume.register(cls, get_state, set_state) for it or for its env. To "
    "restart the episode instead, reset the env after a resume, and list the env in not_saved"
)


class MujocoHandler(StateFunctionsHandler):
    """Restores in place, since envs, renderers and views such as `data.qpos` hold the object's memory."""

    def refine(self, obj: Any, from_setup: bool, context: SaveContext) -> Handler:
        return self if from_setup else PICKLE


def _get_data(data: Any) -> BytesIO:
    # All of it, not `mj_getState`: envs read positions and contacts that the last step computed.
    return BytesIO(data.__getstate__())


def _set_data(data: Any, state: BytesIO) -> None:
    import mujoco

    saved = mujoco.MjData.__new__(mujoco.MjData)
    saved.__setstate__(state.getvalue())
    if saved.nbuffer != data.nbuffer:
        raise ValueError("it belongs to a model of another size")
    mujoco.mj_copyData(data, data.model, saved)


def _get_fields(struct: Any) -> dict[str, Any]:
    """What can be changed in a model, as domain randomization does, or in its options."""
    fields: dict[str, Any] = {}
    for name in dir(struct):
        if name.startswith("_"):
            continue
        value, descriptor = getattr(struct, name), getattr(type(struct), name, None)
        if isinstance(value, np.ndarray):
            if value.size and value.flags.writeable:
                fields[name] = value
        elif name in ("opt", "stat"):
            fields[name] = _get_fields(value)
        elif isinstance(value, (int, float)) and getattr(descriptor, "fset", None):
            fields[name] = value
    return fields


def _set_fields(struct: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _set_fields(getattr(struct, name), value)
        elif isinstance(value, np.ndarray):
            getattr(struct, name)[...] = value
        else:
            setattr(struct, name, value)


class BulletHandler(MostAttributesHandler):
    """Not refused, though pybullet saves only part of a world: many programs rebuild theirs in each step."""

    of_this_process = ("_client", "_pid")

    def parts(self, obj: Any) -> Parts:
        parts = super().parts(obj)
        if obj._client >= 0 and obj.isConnected():
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "world.bullet")
                obj.saveBullet(str(path))
                parts |= {":world": BytesIO(path.read_bytes()), ":joints": _joint_counts(obj)}
        return parts

    def prepare(self, context: PrepareContext) -> None:
        super().prepare(context)
        context.add_warning(
            f"{context.node['path']} is a pybullet world. Its bodies' positions and velocities are restored "
            "if setup made the same bodies, and nothing else is: not motor targets, constraints or dynamics "
            f"that a step set. {_WAYS_OUT}."
        )

    def empty(self, cls: Any) -> Any:
        client = object.__new__(cls)
        vars(client).update(_client=-1, _pid=os.getpid())  # any use raises "Not connected"
        return client

    def fill(self, obj: Any, parts: Parts, node: Node) -> None:
        super().fill(obj, parts, node)
        if ":world" in parts and obj._client >= 0 and parts[":joints"] == _joint_counts(obj):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "world.bullet")
                path.write_bytes(parts[":world"].getvalue())
                obj.restoreState(fileName=str(path))


def _joint_counts(client: Any) -> tuple[int, ...]:
    return tuple(client.getNumJoints(client.getBodyUniqueId(index)) for index in range(client.getNumBodies()))


REGISTRATIONS = [
    Registration(MujocoHandler("mujoco_data", _get_data, _set_data), class_names=["mujoco.MjData"]),
    Registration(MujocoHandler("mujoco_model", _get_fields, _set_fields), class_names=["mujoco.MjModel"]),
    Registration(BulletHandler("pybullet"), class_names=["pybullet_utils.BulletClient"]),
    Registration(
        RefusingHandler(f"is a simulator that keeps its state in C. {_WAYS_OUT}"),
        class_names=["ale_py.ALEInterface", "Box2D.b2World"],
    ),
]
