"""Attribute paths such as "agent.model.weight", as users list them in `not_saved` and similar options."""

from collections.abc import Iterable


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    """Accepts a single string too, since `("env")` is easily written for `("env",)`."""
    return (names,) if isinstance(names, str) else tuple(names)


def is_under(path: str, names: Iterable[str]) -> bool:
    """Whether `path` is one of `names`, or a part of one of them."""
    return any(path == name or path.startswith((f"{name}.", f"{name}[", f"{name}:")) for name in names)


def relative_to(path: str, names: Iterable[str]) -> tuple[str, ...]:
    """Those of `names` that are attributes under `path`, without that prefix."""
    return tuple(name.removeprefix(f"{path}.") for name in names if name.startswith(f"{path}."))
