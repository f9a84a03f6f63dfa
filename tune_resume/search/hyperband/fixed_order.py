"""With a seed, the searcher gets one fixed sequence of calls, whatever the timing and the crashes.

Before each suggestion it is told exactly the results that the virtual schedule has finished by then. If one
of them has not arrived, the suggestion waits.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from tune_resume.search.context import SearchContext
from tune_resume.search.hyperband.bracket import Bracket, BracketEntry
from tune_resume.search.hyperband.state import HyperBandState
from tune_resume.search.hyperband.virtual_schedule import Job, VirtualSchedule
from tune_resume.search.trials import Result

# More mean less waiting and an older model. benchmarks/search_quality measures both.
VIRTUAL_WORKERS_PER_WORKER = 2


@dataclass
class HeldTrial:
    """What the searcher has yet to be told of one trial."""

    results: deque[tuple[int, list[Result]]] = field(default_factory=deque)  # by iteration
    last_told: Result | None = None
    has_ended: bool = False
    final_result: Result | None = None  # None for a trial that failed


class FixedOrder:
    """Stands in front of `SearcherSync`. A new driver goes through the whole sequence again.

    That tells nothing twice, since `SearcherSync` is saved with the searcher and skips what it has told.
    """

    def __init__(self, state: HyperBandState, search: SearchContext) -> None:
        self._state, self._search, self._searcher = state, search, search.searcher
        self._held: defaultdict[str, HeldTrial] = defaultdict(HeldTrial)
        self._schedule: VirtualSchedule | None = None
        self._scheduled = 0  # how many of the admitted trials
        self._due: deque[Job] = deque()

    def report_result(self, trial_id: str, iteration: int, results: list[Result]) -> None:
        if results and trial_id in self._searcher.open_trials:
            self._held[trial_id].results.append((iteration, results))

    def complete(self, trial_id: str, result: Result | None) -> None:
        if trial_id in self._searcher.open_trials:
            held = self._held[trial_id]
            held.has_ended, held.final_result = True, result

    def tell_what_is_due(self) -> bool:
        """Returns whether the searcher now knows all that it should before its next suggestion."""
        state = self._state
        if self._schedule is None:  # only now, since a resume takes `parallelism` from the journal
            self._schedule = VirtualSchedule(VIRTUAL_WORKERS_PER_WORKER * (state.settings.parallelism or 1))
        for number in state.admissions[self._scheduled :]:
            self._due.extend(self._schedule.admit(number, state.first_spec(number)))
        self._scheduled = len(state.admissions)
        while self._due and self._tell(self._due[0]):
            self._due.popleft()
        return not self._due

    def tell_everything(self) -> None:
        for trial_id, held in list(self._held.items()):
            for iteration, results in held.results:
                self._searcher.report_result(trial_id, iteration, results)
            if held.has_ended:
                self._searcher.complete(trial_id, held.final_result)
        self._held.clear()

    def _tell(self, job: Job) -> bool:
        """Returns false if reality is behind the schedule. It can then be called again."""
        bracket = self._state.brackets[job.bracket]
        if job.rung and not _is_decided(bracket, job.rung - 1):
            return False
        entries = [entry for entry in bracket.entries if entry.rung >= job.rung]
        is_last_rung = job.rung == len(self._state.first_spec(job.bracket).times) - 1
        # If trials have failed, a rung can have fewer than the schedule counts on.
        if job.position < len(entries) and not self._tell_trial(entries[job.position], job, is_last_rung):
            return False
        if job.ends_rung and not is_last_rung:
            if not _is_decided(bracket, job.rung):
                return False
            for entry in entries:
                if entry.rung == job.rung:
                    self._complete(entry.trial, self._held[entry.trial].last_told)
        return True

    def _tell_trial(self, entry: BracketEntry, job: Job, is_last_rung: bool) -> bool:
        trial_id = entry.trial
        if trial_id not in self._searcher.open_trials:
            return True
        held, reached_rung = self._held[trial_id], len(entry.scores) > job.rung
        if not reached_rung and not held.has_ended and trial_id in self._search.trials:
            return False
        while held.results and (not reached_rung or held.results[0][0] <= entry.scores[job.rung].iteration):
            iteration, results = held.results.popleft()
            self._searcher.report_result(trial_id, iteration, results)
            held.last_told = results[-1]
        if not reached_rung:
            self._complete(trial_id, held.final_result)
        elif is_last_rung:
            self._complete(trial_id, held.last_told)
        return True

    def _complete(self, trial_id: str, result: Result | None) -> None:
        self._searcher.complete(trial_id, result)
        del self._held[trial_id]


def _is_decided(bracket: Bracket, rung: int) -> bool:
    """Whether it is known which trials the rung promotes."""
    return not bracket.vacancies and not any(r.expected or r.waiting for r in bracket.rungs[: rung + 1])
