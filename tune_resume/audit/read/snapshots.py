"""Read Ray's snapshot of an experiment, `experiment_state-*.json`, in all its layouts since Ray 0.6."""

import re
from dataclasses import dataclass
from typing import Any

from tune_resume.audit.read.files import Malformed, parse_json

_CHECKPOINT_PATH = re.compile(rb"/([^/]{1,255})/checkpoint_(\d{1,9})")


@dataclass(frozen=True, slots=True)
class SnapshotTrial:
    """What the snapshot says about one trial."""

    trial_id: str
    folder_name: str
    tag: str
    status: str
    iteration: int | None
    last_result: dict[str, Any]
    newest_checkpoint: int | None  # its number, among those in the trial's own folder
    # Checkpoints in other trials' folders, as after a PBT exploit: (folder name, number)
    borrowed_checkpoints: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Snapshot:
    trials: dict[str, SnapshotTrial]  # by trial id
    metric: str | None
    failed_fast: bool  # under `fail_fast`, an error made Ray terminate every other trial
    start_time: float | None  # of the driver that wrote it, in seconds since the epoch


def parse_snapshot(data: bytes) -> Snapshot:
    state = parse_json(data)
    try:
        stored_trials = state["trial_data"] if "trial_data" in state else state["checkpoints"]
        trials = {trial.trial_id: trial for trial in map(_parse_trial, stored_trials)}
        run = state["runner_data"]
        metric, start_time = run.get("_metric"), run.get("_start_time")
    except (TypeError, KeyError, AttributeError, ValueError):
        raise Malformed("does not hold Ray's list of trials") from None
    # With fail_fast="raise", the driver ends without terminating any.
    failed_fast = run.get("_fail_fast") is True and run.get("_has_errored") is True
    start_time = start_time if isinstance(start_time, float) else None
    return Snapshot(trials, metric if isinstance(metric, str) else None, failed_fast, start_time)


def _parse_trial(stored: Any) -> SnapshotTrial:
    # Depending on Ray's version, a trial is a dict, a JSON string, or a list of two JSON strings.
    parts = stored if isinstance(stored, list) else [stored]
    trial: dict[str, Any] = {}
    for part in parts:
        trial.update(parse_json(part) if isinstance(part, str) else part)
    path = trial.get("relative_logdir") or trial.get("logdir") or ""
    folder_name = path.replace("\\", "/").rstrip("/").split("/")[-1]
    result = trial.get("last_result") or trial.get("_last_result")
    if not isinstance(result, dict):
        result = {}
    iteration = result.get("training_iteration")
    tracked = _tracked_checkpoints(trial.get("checkpoint_manager"))
    return SnapshotTrial(
        trial_id=str(trial["trial_id"]),
        folder_name=folder_name,
        tag=str(trial.get("experiment_tag") or ""),
        status=str(trial["status"]),
        iteration=iteration if isinstance(iteration, int) else None,
        last_result=result,
        newest_checkpoint=max((number for folder, number in tracked if folder == folder_name), default=None),
        borrowed_checkpoints=tuple((folder, number) for folder, number in tracked if folder != folder_name),
    )


def _tracked_checkpoints(manager: Any) -> set[tuple[str, int]]:
    """The (folder name, number) of each checkpoint that Ray's checkpoint manager names.

    The manager is a pickle in hex. It is never loaded, but the paths in it are plain text, and searching
    for them is many times faster than `pickletools.genops`.
    """
    if not isinstance(manager, dict):
        return set()
    pickled = bytes.fromhex(manager.get("value", ""))
    matches = _CHECKPOINT_PATH.findall(pickled.replace(b"\\", b"/"))
    return {(folder.decode(errors="replace"), int(number)) for folder, number in matches}
