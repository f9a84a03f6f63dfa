"""Numbers and prunes a trial's saves without listing its folder, which may gain an entry at every step."""

from tune_resume.checkpoint import history
from tune_resume.storage.path import StoragePath

MOST_ENTRIES_TO_LIST = 64  # a listing of so few costs less than asking after single names


class RecentCheckpoints:
    def __init__(self, trial: StoragePath) -> None:
        self._trial = trial
        self._newest_first: list[StoragePath] = []  # as of our last save; empty while the folder is small

    def forget(self) -> None:
        """Call this when checkpoints may have been set aside."""
        self._newest_first = []

    def next_checkpoint(self, rays_highest_number: int = -1) -> StoragePath:
        """As `history.next_checkpoint`."""
        if self._newest_first and rays_highest_number < self._next_number():
            target = history.numbered(self._trial, self._next_number())
            # Another process would have taken that number first, and pruned our last save before that one.
            if self._newest_first[0].exists() and not history.is_taken(target):
                return target
        self.forget()
        return history.next_checkpoint(self._trial, rays_highest_number)

    def prune_after(self, saved: StoragePath) -> None:
        """Delete the automatic saves that this one makes unnecessary."""
        if self._newest_first and saved.path == history.numbered(self._trial, self._next_number()).path:
            found, remember = [saved, *self._newest_first], True
        else:
            names = self._trial.names()
            found = history.checkpoints_among(self._trial, names)
            remember = len(names) > MOST_ENTRIES_TO_LIST and bool(found) and found[0].path == saved.path
        self._newest_first = found[: history.CHECKPOINTS_SEEN_BY_PRUNING] if remember else []
        history.prune_automatic_saves(found)

    def _next_number(self) -> int:
        number = history.checkpoint_number(self._newest_first[0].name)
        assert number is not None
        return number + 1
