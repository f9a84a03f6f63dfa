"""HyperBand as a function of the journal: which trial is in which bracket, and what it should do now."""

from dataclasses import dataclass

from tune_resume.search.hyperband.bracket import Bracket, BracketEntry, Score
from tune_resume.search.hyperband.shapes import BracketSpec, bracket_specs, extended_spec
from tune_resume.search.journal_events import (
    Admitted,
    BracketClosed,
    Dropped,
    Ended,
    Extended,
    JournalEvent,
    Promoted,
    Replaced,
    Revived,
    RungReached,
    TrialEvent,
)
from tune_resume.search.state import Action, SearchState
from tune_resume.search.trials import Status


@dataclass(frozen=True)
class Settings:
    """The field names are stored in the journal."""

    scheduler: str  # "SafeBOHB" or "SafeHyperBand"
    time_attr: str
    metric: str
    mode: str
    max_t: int  # at the start of the search
    reduction_factor: float
    stop_last_trials: bool
    # Format 1 has none of these.
    min_t: int | None = None
    seed: int | None = None
    parallelism: int | None = None
    sampler: str | None = None  # "bohb", "random", or the class of the user's searcher
    searcher_space: str | None = None  # in words, if it was given to the searcher and not to Ray


@dataclass(frozen=True)
class NextStep:
    action: Action
    save: bool


class HyperBandState(SearchState):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.use_settings(settings)
        self.brackets: list[Bracket] = []
        self.admissions: list[int] = []  # each trial's bracket, in order
        self.entries: dict[str, BracketEntry] = {}
        self._changed_brackets: dict[Bracket, None] = {}  # an ordered set

    def use_settings(self, settings: Settings) -> None:
        """Only before the first trial is admitted."""
        self.settings, self.max_t = settings, settings.max_t
        self.former_max_ts: list[int] = []  # before each time that it was raised
        widest_first = settings.scheduler == "SafeBOHB"
        self.specs = bracket_specs(settings.max_t, settings.reduction_factor, widest_first, settings.min_t)
        self._first_specs = self.specs

    def first_spec(self, bracket: int) -> BracketSpec:
        """The bracket's shape without the rungs that a higher `max_t` has added."""
        return self._first_specs[bracket % len(self._first_specs)]

    def apply(self, event: JournalEvent) -> None:
        super().apply(event)
        match event:
            case Admitted():
                self.entries[event.trial] = self._bracket(event.bracket).admit(event.trial)
                self.admissions.append(self.entries[event.trial].bracket.number)
            case Extended():
                self._extend(event.max_t)
            case Replaced():
                self.entries[event.trial] = self.entries.pop(event.old)
                self.entries[event.trial].trial = event.trial
            case BracketClosed():
                self.brackets[event.bracket].is_closed = True
                self._changed_brackets[self.brackets[event.bracket]] = None
        if isinstance(event, TrialEvent) and (entry := self.entries.get(event.trial)):
            self._apply_to_entry(event, entry)

    def _extend(self, max_t: int) -> None:
        finalists = [entry for entry in self.entries.values() if entry.is_finalist]
        self.former_max_ts.append(self.max_t)
        self.max_t = max_t
        self.specs = [extended_spec(spec, max_t, self.settings.reduction_factor) for spec in self.specs]
        for bracket in self.brackets:
            bracket.extend(self.specs[bracket.number % len(self.specs)])
            self._changed_brackets[bracket] = None
        for entry in finalists:
            record = self.trials[entry.trial]
            if record.outcome == "finished" and entry.at_rung:
                self._revive(entry.trial)
                record.status = Status.PAUSED
                record.note_interruption(entry.scores[entry.rung].iteration)
                entry.bracket.readmit(entry)

    def _bracket(self, number: int | None) -> Bracket:
        if number is None:
            raise ValueError("a trial was admitted to no bracket")
        if number == len(self.brackets):
            spec = self.specs[number % len(self.specs)]
            self.brackets.append(Bracket(number, spec, maximize=self.settings.mode == "max"))
        return self.brackets[number]

    def _apply_to_entry(self, event: TrialEvent, entry: BracketEntry) -> None:
        bracket = entry.bracket
        match event:
            case RungReached():
                entry.scores.append(Score(event.score, event.time, event.iteration))
                bracket.rank(entry)
            case Promoted():
                bracket.promote(entry)
            case Dropped():
                bracket.drop(entry)
            case Ended():
                bracket.withdraw(entry)
            case Revived() | Replaced():
                bracket.readmit(entry)
            case _:
                return
        self._changed_brackets[bracket] = None

    def _open_bracket(self) -> Bracket | None:
        """The bracket that the next trial would join, unless that would be a new one."""
        return self.brackets[-1] if self.brackets and self.brackets[-1].vacancies else None

    def admit(self, trial: str, tag: str, folder: str) -> None:
        bracket = self._open_bracket()
        self.record(Admitted(trial, tag, folder, bracket.number if bracket else len(self.brackets)))

    def new_rungs(self, trial: str, time: float) -> list[int]:
        """The rungs that a result at this time reaches, and at which the trial has no score yet."""
        entry = self.entries[trial]
        times = entry.bracket.spec.times
        return [rung for rung in range(len(entry.scores), len(times)) if time >= times[rung]]

    def report(self, trial: str, iteration: int, time: float, score: float | None) -> list[int]:
        """Record the result at each new rung, and return those rungs."""
        reached = self.new_rungs(trial, time)
        for rung in reached:
            self.record(RungReached(trial, rung, score, time, iteration))
        return reached

    def close_open_bracket(self) -> bool:
        """No more trials can come, so stop waiting for them. Returns whether a bracket was waiting."""
        if bracket := self._open_bracket():
            self.record(BracketClosed(bracket.number))
        return bracket is not None

    def decide_promotions(self) -> None:
        """Record every promotion and every drop that has become certain."""
        while self._changed_brackets:
            bracket, _ = self._changed_brackets.popitem()
            for decision in bracket.certain_decisions():
                event_type = Promoted if decision.promoted else Dropped
                self.record(event_type(decision.entry.trial, decision.entry.rung, decision.rank))

    def action(self, trial: str) -> Action:
        if trial not in self.unfinished:
            return super().action(trial)
        entry = self.entries[trial]
        if not entry.at_rung:
            return Action.RUN
        if not entry.dropped and not entry.is_finalist:
            return Action.WAIT
        # A trial ends with a checkpoint, even if it has to run again to get one. So does a dropped one,
        # whose score is the search's best if the others get worse.
        saved = self.trials[trial].saved_iteration >= entry.scores[-1].iteration
        return Action.STOP if saved and (entry.dropped or self.settings.stop_last_trials) else Action.RUN

    def next_step(self, trial: str, iteration: int) -> NextStep:
        """For a running trial that has just reported `iteration`."""
        action, entry = self.action(trial), self.entries[trial]
        if action is Action.STOP:
            return NextStep(Action.STOP, save=False)
        if entry.at_rung and iteration >= entry.scores[entry.rung].iteration:
            if not entry.dropped and not entry.is_finalist:
                return NextStep(Action.WAIT, save=True)
            if entry.dropped or self.settings.stop_last_trials:
                return NextStep(Action.STOP, save=True)
        # A trial that is promoted at once keeps its worker, but saves as a paused one would.
        return NextStep(Action.RUN, save=any(score.iteration == iteration for score in entry.scores))
