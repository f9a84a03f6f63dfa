"""What follows when a trial fails: whether that counts against `max_failures`, and what is recorded."""

from tune_resume.search.context import SearchContext
from tune_resume.search.journal_events import Recovered
from tune_resume.search.messages import UNKNOWN_FAILURE
from tune_resume.search.restarts import MAX_FAILED_RESTARTS
from tune_resume.search.tune_events import TrialFailed

# One fewer than leads to a quarantine, which is final. A trial that has failed can be resumed.
UNCOUNTED_DEATHS = MAX_FAILED_RESTARTS - 1


class Failures:
    def __init__(self, search: SearchContext) -> None:
        self._search = search
        self._last: dict[str, TrialFailed] = {}
        self._deaths: dict[str, tuple[object, int]] = {}  # how far the trial had come, and its deaths there

    def add(self, failure: TrialFailed) -> bool:
        """Returns whether the trial is tried again whatever `max_failures` says, and without using it up."""
        self._last[failure.trial_id] = failure
        if not failure.worker_died or failure.fails_fast:
            return False
        deaths = self._count_death(failure.trial_id)
        if deaths > UNCOUNTED_DEATHS:
            failure.description += f", {deaths} times in a row without progress"
        return deaths <= UNCOUNTED_DEATHS

    def _count_death(self, trial_id: str) -> int:
        """A new result or a new checkpoint is progress, and starts the count again."""
        search = self._search
        reached = search.restarts.progress_of(trial_id).highest, search.state.trials[trial_id].saved_iteration
        reached_before, deaths = self._deaths.get(trial_id, (None, 0))
        deaths = deaths + 1 if reached == reached_before else 1
        self._deaths[trial_id] = reached, deaths
        return deaths

    def on_retried(self, trial_id: str) -> None:
        failure = self._last.pop(trial_id, None)
        cause = failure.description if failure else UNKNOWN_FAILURE
        self._search.state.record(Recovered(trial_id, f"{cause}; it is tried again"))
        if self._search.trials[trial_id].retries_forever and not (failure and failure.worker_died):
            self._search.restarts.count_failed_restart(trial_id, cause)

    def on_given_up(self, trial_id: str) -> None:
        failure = self._last.pop(trial_id, None)
        self._search.state.end(trial_id, "failed", failure.description if failure else UNKNOWN_FAILURE)
