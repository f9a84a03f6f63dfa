"""What the driver says to the user about recoveries, failures and slow starts."""

import time

from ray.exceptions import RayActorError

from tune_resume.log import logger
from tune_resume.search.journal import Fact
from tune_resume.search.state import SearchState

LISTED_TRIALS = 20


def announce(fact: Fact, on_restart: str) -> None:
    if fact["kind"] == "restart":
        plan = " It is replayed up to there, and nothing is ranked twice." * (on_restart == "restore")
        logger.warning("Trial %s %s.%s", fact["trial"], fact["message"], plan)
    elif fact["kind"] == "recovered":
        logger.warning("Trial %s: %s", fact["trial"], fact["message"])
    elif fact["kind"] == "ended" and fact["outcome"] in ("failed", "quarantined"):
        logger.warning("Trial %s %s: %s", fact["trial"], _verb(fact["outcome"]), fact["reason"])


def _verb(outcome: str) -> str:
    return "was quarantined" if outcome == "quarantined" else outcome


def is_death(error: Exception | None) -> bool:
    return isinstance(error, RayActorError) and not error.actor_init_failed


def describe_failure(error: Exception | None) -> str:
    if error is None:
        return "see its error.txt"
    if is_death(error):
        return "its worker died"
    cause = getattr(error, "cause", None)
    text = f"{type(cause).__name__}: {cause}" if cause else str(error).strip().rpartition("\n")[2]
    return " ".join(text.split())[:500]


def summarize(ledger: SearchState) -> None:
    lost, recovered = [], []
    for trial, record in ledger.trials.items():
        if record.outcome in ("failed", "quarantined"):
            lost.append(f"{trial} {_verb(record.outcome)}: {record.reason}")
        elif record.recoveries:
            recovered.append(
                f"{trial} recovered: {'; '.join(note.rstrip('.') for note in record.recoveries[-3:])}"
            )
    quarantined = sum(record.outcome == "quarantined" for record in ledger.trials.values())
    counts = (
        f"{len(ledger.trials)} trials: {len(recovered)} recovered, {quarantined} quarantined, "
        f"{len(lost) - quarantined} failed, {len(ledger.unfinished)} unfinished."
    )
    lines = [*lost, *recovered]
    if len(lines) > LISTED_TRIALS:
        lines[LISTED_TRIALS:] = ["`python -m tune_resume audit` lists the rest."]
    (logger.warning if lines else logger.info)("%s", "\n  ".join([counts, *lines]))


class Pace:
    """Says once when workers spend more time starting than training."""

    def __init__(self, reuses_actors: bool) -> None:
        self._quiet = reuses_actors
        self._since = time.monotonic()
        self._starts = self._workers = 0
        self._training_s = 0.0

    def trained(self, seconds: float) -> None:
        self._training_s += seconds

    def started(self, running: int) -> None:
        self._starts, self._workers = self._starts + 1, max(self._workers, running)
        share = self._training_s / (self._workers * (time.monotonic() - self._since) or 1.0)
        if not self._quiet and self._starts >= 3 * self._workers + 3 and share < 0.5:
            self._quiet = True
            logger.info(
                "Workers have trained for %.0f%% of the time, and every pause starts a new process. "
                "Pass reuse_actors=True; a ResumableTrainable or a function needs no other change.",
                100 * share,
            )
