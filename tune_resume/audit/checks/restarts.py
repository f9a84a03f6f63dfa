"""Find where a trial's log goes back to an earlier iteration, and decide how serious that is."""

import math
from collections import defaultdict
from collections.abc import Iterator

from tune_resume.audit.checks.causes import Cause, Problem
from tune_resume.audit.checks.context import Context
from tune_resume.audit.read.logs import Discontinuity
from tune_resume.audit.read.trial import UNFINISHED, Trial


def check_restarts(trial: Trial, context: Context) -> Iterator[Problem]:
    """Yields one problem for each kind of restart, however often it happened."""
    log = trial.log
    messages: dict[Cause, list[str]] = defaultdict(list)  # newest first
    # Go backwards through the log, so that the highest iteration after each discontinuity is known.
    highest_later, end = -math.inf, len(log.iterations)
    for discontinuity in reversed(log.discontinuities):
        highest_later = max(highest_later, *log.iterations[discontinuity.index : end])
        end = discontinuity.index
        if context.is_exploit(trial, discontinuity):
            highest_later = math.inf  # its state was replaced, so earlier restarts need no catching up
            continue
        before, after = log.iterations_around(discontinuity)
        if discontinuity.experiment_ids:
            old_id, new_id = discontinuity.experiment_ids
            message = f"experiment_id changed from {old_id} to {new_id} at iteration {after}"
            messages[Cause.EXPERIMENT_ID_CHANGED].append(message)
        if after <= before:
            cause = _classify(trial, discontinuity, caught_up=highest_later >= before)
            messages[cause].append(f"Iteration {before} is followed by iteration {after}")
    for cause, occurrences in messages.items():
        message = occurrences[-1]
        if len(occurrences) > 1:
            message += f", the first of {len(occurrences)} times"
        yield Problem(cause, log.name, message)


def _classify(trial: Trial, restart: Discontinuity, caught_up: bool) -> Cause:
    log = trial.log
    from_scratch = log.iterations[restart.index] <= 1
    # A Safe scheduler ranks no result twice, and a ResumableTrainable is seeded. Stock Ray does neither.
    uses_package = bool(trial.in_journal or trial.identity)
    if from_scratch and not uses_package:
        return Cause.RESTARTED
    if not caught_up:
        may_continue = trial.in_journal or trial.status in UNFINISHED
        return Cause.CATCHING_UP if may_continue else Cause.FELL_BEHIND
    if from_scratch and trial.in_journal and log.iterations[0] <= 1:
        first_score, repeated_score = log.scores[0], log.scores[restart.index]
        if math.isfinite(first_score) and not math.isclose(first_score, repeated_score):
            return Cause.REPLAY_DIFFERS
    return Cause.CAUGHT_UP
