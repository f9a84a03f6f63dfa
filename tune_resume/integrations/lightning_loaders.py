"""The loaders that Lightning iterates while a `ResumeCallback` is attached."""

from collections.abc import Callable, Iterator
from typing import Any

from tune_resume.integrations.loader import EpochLoader, EvaluationLoader


class TrainingLoader(EpochLoader):
    """Calls `before_batch` whenever Lightning asks for a batch.

    Lightning starts its iterator before the hooks that start an epoch. If the loader has no length, it also
    keeps one batch in hand, to know which one is the last.
    """

    def __init__(self, loader: Any, seed: int, trainer: Any, before_batch: Callable[[], None]) -> None:
        super().__init__(loader, seed, trainer.current_epoch, trainer.global_rank)
        self._before_batch = before_batch
        self.first_epoch = trainer.current_epoch
        self.batch_in_hand: list[Any] = []  # one at most

    def __iter__(self) -> Iterator[Any]:
        if self.is_closed:  # between epochs, when Lightning is going to start the iterator again
            return
        yield from self.batch_in_hand
        self._before_batch()
        is_read_ahead = not self.has_length()
        for batch in super().__iter__():
            if is_read_ahead:
                self.batch_in_hand = [batch]
            yield batch
            self._before_batch()

    def end_epoch(self) -> None:
        super().end_epoch()
        self.is_closed, self.batch_in_hand = True, []

    # The callback saves the state. Without these two, Lightning warns that the loader cannot resume.

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class ValidationLoader(EvaluationLoader):
    """Its random numbers depend only on the trainer's epoch, and not on whether a sanity check has run."""

    def __init__(self, loader: Any, seed: int, trainer: Any, being_read: list[EpochLoader]) -> None:
        super().__init__(loader, seed, trainer.global_rank)
        self._trainer, self._being_read = trainer, being_read

    def __iter__(self) -> Iterator[Any]:
        self._being_read.append(self)  # the callback ends its epoch when the validation ends
        self._cursor.epoch = self._trainer.current_epoch
        return super().__iter__()
