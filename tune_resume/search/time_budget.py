"""`time_budget_s`. It is shared by a search's drivers until it runs out, and the next one gets it anew."""

import itertools

from tune_resume.log import logger
from tune_resume.search.context import SearchContext
from tune_resume.search.journal_events import Closed, JournalEvent, Resumed


def seconds_used(events: list[JournalEvent]) -> float:
    """Since the budget last ran out, or the search finished. A killed driver counts up to its last event."""
    used_s = 0.0
    for before, event in itertools.pairwise(events):
        if isinstance(event, Closed) and event.reason in ("out_of_time", "finished"):
            used_s = 0.0
        elif not isinstance(event, Resumed) and event.at is not None and before.at is not None:
            used_s += max(0.0, event.at - before.at)
    return used_s


class TimeBudget:
    def __init__(self, search: SearchContext) -> None:
        self._search = search
        self._left_s = search.options.time_budget_s
        self._deadline: float | None = None
        self.has_run_out = self.grace_expired = False

    def on_resumed(self, events: list[JournalEvent]) -> None:
        # A driver that was killed during the grace has used it all, and so this one gets it anew.
        if self._left_s is not None and 0 < (used_s := seconds_used(events)) < self._left_s:
            logger.info("Earlier runs have used %.0f s of time_budget_s=%g.", used_s, self._left_s)
            self._left_s -= used_s

    def on_tick(self, now: float) -> None:
        if self._left_s is None:
            return
        search, options = self._search, self._search.options
        if self._deadline is None:
            self._deadline = now + self._left_s
        if now >= self._deadline and not search.is_preempted:
            self.has_run_out = search.is_preempted = True
            self._deadline = now  # the grace is whole, however late this tick is
            logger.warning(
                "time_budget_s=%g has run out, so the search pauses. Running trials have %g s to end their "
                "step and save. A resume gets the whole budget anew.",
                options.time_budget_s,
                options.grace_s,
            )
        self.grace_expired = self.has_run_out and now > self._deadline + options.grace_s
