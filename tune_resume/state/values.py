"""Plain values: small immutable ones, which are written straight into the JSON and get no node."""

import ast
import math
import re
import sys
from pathlib import Path, PurePath
from typing import Any

import numpy as np

NOT_PLAIN: Any = object()
MAX_TUPLE_LENGTH = 32
MAX_BYTES_LENGTH = 256
MAX_STRING_LENGTH = 4096
MAX_TUPLE_DEPTH = 4
NUMERIC_DTYPE_KINDS = "biufc"  # NumPy's codes for bool, int, unsigned int, float and complex

_PATH_OR_DEVICE = re.compile(r"(/|[A-Za-z]:[\\/]|\w+://).*|(cpu|cuda|mps|xpu)(:\d+)?", re.DOTALL)


def dtype_to_text(dtype: np.dtype) -> str:
    if dtype.isbuiltin == 1 and dtype.kind in NUMERIC_DTYPE_KINDS:
        return dtype.name
    return repr(np.lib.format.dtype_to_descr(dtype))


def dtype_from_text(text: str) -> np.dtype:
    dtype = np.dtype(text) if text.isalnum() else np.lib.format.descr_to_dtype(ast.literal_eval(text))
    if dtype.hasobject:
        raise ValueError(f"Stored bytes cannot be read as {dtype}, which holds pointers.")
    return dtype


def is_raw(dtype: np.dtype) -> bool:
    """Whether the bytes and the name of the type say everything about a value."""
    is_user_defined = dtype.isbuiltin == 2
    return not dtype.hasobject and not is_user_defined and dtype.itemsize > 0


def torch_dtype(name: str) -> Any:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}. Upgrade torch.")
    return dtype


def encode(value: Any, depth: int = 0) -> Any:
    """The JSON form, or `NOT_PLAIN`."""
    cls = type(value)
    if value is None or cls is bool or (cls is str and len(value) <= MAX_STRING_LENGTH):
        return value
    if cls is int:
        return value if value.bit_length() < 64 else {"int": hex(value)}
    if cls is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if cls is tuple and len(value) <= MAX_TUPLE_LENGTH and depth < MAX_TUPLE_DEPTH:
        items = [encode(item, depth + 1) for item in value]
        return NOT_PLAIN if any(item is NOT_PLAIN for item in items) else {"tuple": items}
    if cls is bytes and len(value) <= MAX_BYTES_LENGTH:
        return {"bytes": value.hex()}
    if cls is complex:
        return {"complex": repr(value)}
    if cls is range or cls is slice:
        bounds = encode((value.start, value.stop, value.step), depth + 1)
        return NOT_PLAIN if bounds is NOT_PLAIN else {cls.__name__: bounds}
    if issubclass(cls, np.generic) and is_raw(value.dtype):
        return {"numpy": [dtype_to_text(value.dtype), value.tobytes().hex()]}
    if issubclass(cls, np.dtype) and is_raw(value):
        return {"numpy_dtype": dtype_to_text(value)}
    if issubclass(cls, PurePath) and cls is type(Path()):
        return {"path": value.as_posix()}
    if torch := sys.modules.get("torch"):
        if cls is torch.Size:
            return {"torch_size": list(value)}
        if cls is torch.dtype or cls is torch.device:
            return {f"torch_{cls.__name__}": str(value).removeprefix("torch.")}
    return NOT_PLAIN


def decode(stored: Any) -> Any:
    if type(stored) is not dict:
        return stored
    ((tag, body),) = stored.items()
    return _DECODERS[tag](body)


def is_path_or_device(stored: Any) -> bool:
    """Whether an encoded value describes the machine, so that another process may need another one."""
    if type(stored) is dict:
        return "path" in stored or "torch_device" in stored
    return type(stored) is str and bool(_PATH_OR_DEVICE.fullmatch(stored))


def _torch() -> Any:
    import torch

    return torch


_DECODERS: dict[str, Any] = {
    "int": lambda body: int(body, 16),
    "float": float,
    "tuple": lambda body: tuple(map(decode, body)),
    "bytes": bytes.fromhex,
    "complex": complex,
    "range": lambda body: range(*decode(body)),
    "slice": lambda body: slice(*decode(body)),
    "numpy": lambda body: np.frombuffer(bytearray.fromhex(body[1]), dtype_from_text(body[0]))[0],
    "numpy_dtype": dtype_from_text,
    "path": Path,
    "torch_size": lambda body: _torch().Size(body),
    "torch_dtype": torch_dtype,
    "torch_device": lambda body: _torch().device(body),
}
