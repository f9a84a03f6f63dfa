"""Attribute paths such as "agent.model.weight", as users list them in `not_saved` and similar options."""

import difflib
from collections.abc import Collection, Iterable


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    """Accepts a single string too, since `("env")` is easily written for `("env",)`."""
    return (names,) if isinstance(names, str) else tuple(names)


def is_under(path: str, names: Iterable[str]) -> bool:
    """Whether `path` is one of `names`, or a part of one of them."""
    return any(path == name or path.startswith((f"{name}.", f"{name}[", f"{name}:")) for name in names)


def relative_to(path: str, names: Iterable[str]) -> tuple[str, ...]:
    """Those of `names` that are attributes under `path`, without that prefix."""
    return tuple(name.removeprefix(f"{path}.") for name in names if name.startswith(f"{path}."))


def misspelt_names(not_saved: Iterable[str], met: Collection[str], paths: Iterable[str]) -> list[str]:
    """A warning for each name in `not_saved` that was never met, but is close to one of `paths`.

    One that is close to none may name an attribute that a later step or a subclass makes.
    """
    unmet = [name for name in not_saved if name not in met]
    siblings: dict[str, list[str]] = {name.rpartition(".")[0]: [] for name in unmet}
    for path in paths if unmet else ():
        parent, _, last = path.rpartition(".")
        if parent in siblings:
            siblings[parent].append(last)
    warnings = []
    for name in unmet:
        parent, dot, last = name.rpartition(".")
        for close in difflib.get_close_matches(last, siblings[parent], n=1, cutoff=0.65):
            meant = parent + dot + close
            warnings.append(f"not_saved lists {name!r}, which names nothing. Did you mean {meant!r}?")
    return warnings
