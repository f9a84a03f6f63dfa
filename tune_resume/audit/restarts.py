"""Tell a trial that went back from one that took over another's checkpoint, and judge how it went on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tune_resume.audit.causes import Cause
from tune_resume.audit.experiment import Experiment
from tune_resume.audit.logs import Seam
from tune_resume.audit.trial import UNFINISHED, Trial


@dataclass(frozen=True)
class Takeovers:
    """Where trials took over other trials' checkpoints, as in PBT."""

    lineages: set[tuple[str, int]]  # from the journal: trial id and the iteration that it went to
    exploits: set[tuple[str, float]]  # from stock PBT: tag and the iteration that it left

    @classmethod
    def of(cls, experiment: Experiment) -> "Takeovers":
        facts = [fact for fact in experiment.journal.records if fact["kind"] == "lineage"]
        return cls({(fact["trial"], fact["iteration"]) for fact in facts}, experiment.exploits)

    def explain(self, trial: Trial, seam: Seam) -> bool:
        left, reached = trial.log.iterations[seam.row - 1 : seam.row + 1]
        tag = trial.entry.tag if trial.entry else str(trial.log.last.get("experiment_tag"))
        return (
            seam.restored_from
            or seam.config_changed
            or (tag.partition("@perturbed")[0], left) in self.exploits
            or any((trial.trial_id, iteration) in self.lineages for iteration in (reached - 1, reached))
        )


def restarts(trial: Trial, takeovers: Takeovers) -> Iterator[tuple[Cause, str]]:
    """One finding for each kind of restart in the trial's log, however often it happened."""
    iterations, seams = trial.log.iterations, trial.log.seams
    found: dict[Cause, list[str]] = {}
    # Backwards, to know how far the trial came afterwards. A takeover makes up for any lag.
    reached, end = -math.inf, len(iterations)
    for seam in reversed(seams):
        reached, end = max(reached, *iterations[seam.row : end]), seam.row
        left, restart = iterations[seam.row - 1], iterations[seam.row]
        if takeovers.explain(trial, seam):
            reached = math.inf
            continue
        if seam.ids:
            message = f"experiment_id changed from {seam.ids[0]} to {seam.ids[1]} at iteration {restart}"
            found.setdefault(Cause.NEW_ID, []).append(message)
        if restart <= left:
            cause = _judge(trial, seam, caught_up=reached >= left)
            found.setdefault(cause, []).append(f"Iteration {left} is followed by iteration {restart}")
    for cause, messages in found.items():
        yield cause, messages[-1] + (f", the first of {len(messages)} times" if messages[1:] else "")


def _judge(trial: Trial, seam: Seam, caught_up: bool) -> Cause:
    from_scratch = trial.log.iterations[seam.row] <= 1
    # The guard ranks nothing twice, and a ResumableTrainable is seeded. Ray alone does neither.
    is_looked_after = bool(trial.record or trial.identity)
    if from_scratch and not is_looked_after:
        return Cause.RESTARTED
    if not caught_up:
        return Cause.CATCHING_UP if trial.record or trial.status in UNFINISHED else Cause.FELL_BEHIND
    first, again = trial.log.scores[0], trial.log.scores[seam.row]
    differs = trial.log.iterations[0] <= 1 and math.isfinite(first) and not math.isclose(first, again)
    return Cause.REPLAY_DIFFERS if from_scratch and differs and trial.record else Cause.CAUGHT_UP
