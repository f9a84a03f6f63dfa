"""What a restore is asked to do."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tune_resume.state.paths import is_under, relative_to


@dataclass(frozen=True)
class Request:
    config_changed: bool  # if so, what training never changed follows the new setup
    trusted: bool  # the checkpoint may name what to import and call
    only: tuple[str, ...] | None  # the paths to restore; None for all
    allow_missing: tuple[str, ...]
    not_saved: tuple[str, ...] = ()
    # For `initialize_from`: the paths that the user wrote in `only`, and the reprs of the config's values.
    named_by_user: tuple[str, ...] = ()
    config_values: frozenset[str] = frozenset()

    def skips(self, path: str) -> bool:
        if path in self.not_saved:
            return True
        if self.only is None or is_under(path, self.only):
            return False
        leads_to_requested_path = any(is_under(name, [path]) for name in self.only)
        return not leads_to_requested_path

    def for_actor(self, path: str) -> Request:
        """The same request, with paths relative to the actor at `path`."""
        only = None if self.only is None or is_under(path, self.only) else relative_to(path, self.only)
        allow_missing, named = relative_to(path, self.allow_missing), relative_to(path, self.named_by_user)
        return replace(self, only=only, allow_missing=allow_missing, named_by_user=named)
