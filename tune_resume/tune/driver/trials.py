"""Ray's trials and failures, turned into the plain data that the coordinator takes."""

import json
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from tune_resume.search.trials import Status, TrialInfo
from tune_resume.search.tune_events import TrialFailed

MAX_DESCRIPTION = 500  # characters


def last_result(trial: Trial) -> dict[str, Any]:
    """`Trial.last_result` would wait for the worker if there is none yet."""
    return dict(trial.run_metadata.last_result)


def describe(trial: Trial) -> TrialInfo:
    return TrialInfo(
        trial.trial_id,
        trial.experiment_tag,
        trial.relative_logdir,
        Status(trial.status),
        flatten_dict(last_result(trial)),
        checkpoint_frequency=trial.checkpoint_freq or 0,
        checkpoint_at_end=bool(trial.checkpoint_at_end),
        retries_forever=trial.max_failures < 0,
    )


def describe_failure(trial: Trial, error: Exception, fails_fast: bool) -> TrialFailed:
    if isinstance(error, RayActorError) and not error.actor_init_failed:
        return TrialFailed(trial.trial_id, "its worker died", worker_died=True, fails_fast=fails_fast)
    return TrialFailed(trial.trial_id, describe_error(error), worker_died=False, fails_fast=fails_fast)


def describe_error(error: Exception) -> str:
    """On one line, without the traceback that Ray adds."""
    if cause := getattr(error, "cause", None):
        text = f"{type(cause).__name__}: {cause}"
    else:
        text = str(error).strip().rpartition("\n")[2]
    return " ".join(text.split())[:MAX_DESCRIPTION]


def apply_logged_results(trial: Trial, log: bytes) -> list[dict[str, Any]]:
    """Give Ray the results in result.json that are newer than its snapshot. Returns all of them."""
    rows = []
    for line in log.splitlines():
        with suppress(ValueError):  # the audit reports a bad line; the journal holds what was ranked
            row = json.loads(line)
            if isinstance(row, dict) and "training_iteration" in row:
                rows.append({**row, "config": trial.config})
    snapshot_time = last_result(trial).get("timestamp", 0)
    for row in rows:
        if row.get("timestamp", 0) >= snapshot_time:
            trial.update_last_result(row)
    # The snapshot may hold a repeat of an earlier iteration. Repeats are not logged.
    if rows and rows[-1]["training_iteration"] > last_result(trial).get("training_iteration", 0):
        trial.update_last_result(rows[-1])
    return rows
