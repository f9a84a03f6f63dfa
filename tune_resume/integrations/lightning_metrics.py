"""Tells the logged metrics that resume exactly from those that do not.

Lightning has no public way to save the running sums behind `log(on_epoch=True)` in training. So those
averages are wrong for an epoch that was resumed in its middle.
"""

from collections.abc import Iterable
from typing import Any

from tune_resume.log import logger


class EpochAverages:
    def __init__(self, names: Iterable[str], is_in_tune: bool) -> None:
        self.names = sorted(names)  # empty unless an epoch was saved in its middle
        self._is_in_tune = is_in_tune
        self._metrics: dict[str, Any] | None = None
        self._was_resumed = False

    def watch_epoch(self, trainer: Any, was_resumed: bool = False) -> None:
        """Call this when an epoch is saved or resumed in its middle."""
        self._metrics = trainer.callback_metrics
        self._was_resumed = self._was_resumed or was_resumed

    def end_epoch(self, trainer: Any) -> None:
        if self._metrics is None:
            return
        before = dict(self._metrics)
        after = trainer.callback_metrics  # reading it puts the epoch's averages in the same dict
        averages = [name for name, value in after.items() if value is not before.get(name)]
        if self._is_in_tune and (new_names := [name for name in averages if name not in self.names]):
            logger.warning(
                "These are not reported to Tune, since a trial that pauses in the middle of an epoch loses "
                "what training has logged with on_epoch=True: %s. Validate once an epoch to report them.",
                ", ".join(new_names),
            )
        if self._was_resumed and averages and not self._is_in_tune:
            logger.warning(
                "The run resumed in the middle of epoch %d, so what training logs with on_epoch=True covers "
                "only the batches since then, in this one epoch: %s. Monitor a validation metric instead.",
                trainer.current_epoch,
                ", ".join(averages),
            )
        self.names = sorted({*self.names, *averages})
        self._metrics, self._was_resumed = None, False

    def exact_metrics(self, trainer: Any) -> dict[str, Any]:
        return {name: value for name, value in trainer.callback_metrics.items() if name not in self.names}
