"""What Ray's `experiment_state-*.json` says of each trial, in all its layouts since Ray 0.6."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from tune_resume.audit.files import Malformed, parse_json

SNAPSHOT = "experiment_state"
_CHECKPOINT = re.compile(rb"/([^/]{1,255})/checkpoint_(\d{1,9})")


@dataclass(frozen=True, slots=True)
class Entry:
    trial_id: str
    folder: str
    tag: str
    status: str
    iteration: int | None
    result: dict[str, Any]  # its last
    checkpoint: int | None  # the number of the newest that Ray tracks in the trial's own folder
    borrowed: tuple[tuple[str, int], ...]  # those in other folders, as after a PBT exploit


@dataclass(frozen=True)
class Snapshot:
    entries: dict[str, Entry]  # by trial id
    metric: str | None


def parse_snapshot(data: bytes) -> Snapshot:
    state = parse_json(data)
    try:
        entries = map(_entry, state["trial_data"] if "trial_data" in state else state["checkpoints"])
        metric = state["runner_data"].get("_metric")
        return Snapshot({e.trial_id: e for e in entries}, metric if isinstance(metric, str) else None)
    except (TypeError, KeyError, AttributeError, ValueError):
        raise Malformed("does not hold Ray's list of trials") from None


def folder_key(name: str) -> str:
    """The same for a name and its copy on macOS, which stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def _entry(stored: Any) -> Entry:
    trial: dict[str, Any] = {}
    for part in stored if isinstance(stored, list) else [stored]:
        trial.update(parse_json(part) if isinstance(part, str) else part)
    path = trial.get("relative_logdir") or trial.get("logdir") or ""
    folder = path.replace("\\", "/").rstrip("/").rpartition("/")[2]
    result = trial.get("last_result") or trial.get("_last_result")
    result = result if isinstance(result, dict) else {}
    iteration = result.get("training_iteration")
    tracked = _tracked_checkpoints(trial.get("checkpoint_manager"))
    return Entry(
        str(trial["trial_id"]),
        folder,
        str(trial.get("experiment_tag") or ""),
        str(trial["status"]),
        iteration if isinstance(iteration, int) else None,
        result,
        max((number for owner, number in tracked if owner == folder), default=None),
        tuple(sorted((owner, number) for owner, number in tracked if owner != folder)),
    )


def _tracked_checkpoints(manager: Any) -> set[tuple[str, int]]:
    """The manager is a pickle in hex. It is never loaded, but the paths in it are plain text."""
    pickled = bytes.fromhex(manager.get("value", "")) if isinstance(manager, dict) else b""
    found = _CHECKPOINT.findall(pickled.replace(b"\\", b"/"))
    return {(folder.decode(errors="replace"), int(number)) for folder, number in found}
