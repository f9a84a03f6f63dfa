"""What a restore is asked to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)  # ("env") is an easy slip


def is_under(path: str, names: Iterable[str]) -> bool:
    return any(path == name or (path.startswith(name) and path[len(name)] in ".[:") for name in names)


def inside(path: str, names: Iterable[str]) -> tuple[str, ...]:
    """Those of the names that lie under `path`, relative to it."""
    return tuple(name.removeprefix(f"{path}.") for name in names if name.startswith(f"{path}."))


@dataclass(frozen=True)
class Request:
    filling: bool  # objects are filled by hand, as by `load`; otherwise a trial resumes
    adapting: bool  # the config is new, so what training never changed follows the new setup
    trusted: bool  # the checkpoint may name what to import and call
    only: tuple[str, ...] | None
    allow_missing: tuple[str, ...]
    not_saved: tuple[str, ...]

    def skips(self, path: str) -> bool:
        if self.only is None or path in self.not_saved:
            return path in self.not_saved
        return not (is_under(path, self.only) or any(is_under(name, [path]) for name in self.only))

    def for_actor(self, path: str) -> Request:
        only = None if self.only is None or is_under(path, self.only) else inside(path, self.only)
        return replace(self, only=only, allow_missing=inside(path, self.allow_missing))
