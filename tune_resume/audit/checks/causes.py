"""Everything that an audit can find: its code, its severity, and what to do about it.

Findings are reported in the order of this file: by severity, with root causes before their effects.
Several causes may share a code. Codes are part of `--json`, so they never change.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tune_resume.audit.read.files import describe_error
from tune_resume.audit.read.trial import ID_OUTSIDE_TUNE
from tune_resume.errors import UnsupportedVersion

SEVERITIES = ("error", "warning", "info")
_OR_USE_TRAINABLE = "or let tune_resume.ResumableTrainable do the saving."
_NOT_RESUMED = "A resume leaves them out: Ray reads only the newest snapshot, which does not list them."
_RUN_REPAIR = "Run `python -m tune_resume repair` on the experiment"


class Effect(Enum):
    DISTRUSTS_TRIAL = auto()  # its last score may be wrong, so it is left out of the ranking
    CANNOT_BE_REPAIRED = auto()  # files are lost or unreadable; `repair` lists the finding and exits with 1


# fmt: off
class Cause(Enum):
    """Each member is (code, severity, title, advice), followed by any `Effect`s."""

    def __init__(self, code: str, severity: str, title: str, advice: str, *effects: Effect) -> None:
        self.code = code
        self.severity = severity
        self.title = title
        self.advice = advice
        self.effects = effects

    SAVE_FAILED = (
        "save-failed", "error", "Saving on pause failed, so there was nothing to resume from",
        "Make `_save` return the path of a file that it wrote, such as folder + \"/actor.h5\", and find the "
        f"other files beside it in `_restore`; {_OR_USE_TRAINABLE}",
        Effect.CANNOT_BE_REPAIRED,
    )
    NO_METADATA = (
        "metadata-missing", "error", "Ray cannot restore without .tune_metadata",
        "If the folder was copied, copy it again with its hidden files. Otherwise make `_save` return the "
        f"path of a file that it wrote, not the folder; {_OR_USE_TRAINABLE}",
        Effect.CANNOT_BE_REPAIRED,
    )
    RESUME_LOSES_STATE = (
        "resume-differs", "error", "A resumed trial does not continue as it would have",
        "Make the checkpoint hold what is lost, until tune_resume.check_resume passes. Then search again.",
    )
    RESUMED_TRIAL_DIFFERS = (
        "resume-differs", "error", "A trial was resumed, so its results cannot be trusted",
        "Run its config again without a pause, or fix the resume and search again.",
        Effect.DISTRUSTS_TRIAL,
    )
    CHECKPOINT_DAMAGED = (
        "checkpoint-damaged", "error", "A checkpoint is damaged",
        f"{_RUN_REPAIR} to set it aside as damaged_checkpoint_*. A resumed trial skips it either way.",
    )
    STOCK_CHECKPOINT_DAMAGED = (
        "checkpoint-damaged", "error", "A checkpoint lacks its data",
        "Restore it from a backup, or start a new trial from an earlier checkpoint.",
        Effect.CANNOT_BE_REPAIRED,
    )
    CHECKPOINT_FOREIGN = (
        "checkpoint-foreign", "error", "A checkpoint belongs to another trial",
        f"{_RUN_REPAIR} to set it aside as damaged_checkpoint_*, and find out what copied it there.",
    )
    CHECKPOINT_MISSING = (
        "checkpoint-missing", "error", "A checkpoint that was saved is gone",
        "Restore it from a backup, or train that configuration again. On a cluster, storage_path must be "
        "shared by all nodes.",
        Effect.CANNOT_BE_REPAIRED,
    )
    RESTORE_FAILED = (
        "restore-failed", "error", "Loading a checkpoint failed",
        "See error.txt. Either the files are damaged, or the code that loads them no longer fits them.",
        Effect.CANNOT_BE_REPAIRED,
    )
    SNAPSHOT_DAMAGED = (
        "snapshot-damaged", "error", "Ray cannot resume from the experiment's snapshot",
        f"{_RUN_REPAIR}, before any resume. It restores the last good copy, if a Safe scheduler kept one.",
    )
    DRIVER_FILE_DAMAGED = (
        "driver-file-damaged", "error", "A file that the driver resumes from is damaged or missing",
        f"{_RUN_REPAIR}, before any resume. It says what it can fix.",
    )
    RESTARTED = (
        "iteration-regressed", "error", "A trial lost its progress and began again",
        "Distrust its results and each ranking that it took part in. It must save a checkpoint before a "
        f"pause and load it on start: fix that, {_OR_USE_TRAINABLE}",
        Effect.DISTRUSTS_TRIAL,
    )
    FELL_BEHIND = (
        "iteration-regressed", "error", "A trial went back to a checkpoint and ended before it caught up",
        "Its last result is older than one that it was ranked on. Train that configuration again.",
        Effect.DISTRUSTS_TRIAL,
    )
    EXPERIMENT_ID_CHANGED = (
        "experiment-id-changed", "error", "A trial's log mixes separate training runs",
        "Treat the results under each experiment_id as a run of its own. The state was not carried over.",
        Effect.DISTRUSTS_TRIAL,
    )
    QUARANTINED = (
        "trial-quarantined", "error", "A trial was quarantined",
        "It was stopped and ranked last; the others are unaffected. Make it save and load its state, then "
        "train that configuration again.",
        Effect.DISTRUSTS_TRIAL,
    )
    ERRORED = (
        "trial-errored", "error", "A trial ended in an error",
        "Fix the cause in its error.txt, then resume with Tuner.restore(..., resume_errored=True). "
        "max_failures lets Ray retry a trial whose worker died.",
        Effect.DISTRUSTS_TRIAL,
    )
    ERRORED_IN_OTHER_RUN = (
        "trial-errored", "error", "Trials of another run in this folder ended in an error",
        f"{_NOT_RESUMED} Fix the cause in error.txt, and train those configurations again.",
        Effect.DISTRUSTS_TRIAL,
    )
    CUT_BY_FAIL_FAST = (
        "trial-stranded", "error", "fail_fast ended the search before these trials were done",
        "Ray marked them TERMINATED, so a resume skips them. Fix the trial that failed, and train these "
        "configurations again. Under tune_resume's schedulers, a resume continues such trials.",
        Effect.DISTRUSTS_TRIAL,
    )
    STRANDED = (
        "trial-stranded", "error", "The driver stopped before these trials ended",
        "Their results are not final. Unless the run is still going on another machine, resume it with "
        "Tuner.restore or tune.run(resume=True). Ray's own schedulers forget their rankings on a resume; "
        "tune_resume's do not.",
    )
    STRANDED_IN_OTHER_RUN = (
        "trial-stranded", "error", "Another run in this folder stopped before these trials ended",
        f"Their results are not final. {_NOT_RESUMED} Train those configurations again, and give each run "
        "a name of its own.",
    )
    NO_RESULTS = (
        "log-damaged", "error", "A log has no result that can be read",
        "Restore the file from a backup, as Ray wrote it.",
        Effect.CANNOT_BE_REPAIRED,
    )
    UNREADABLE = (
        "file-unreadable", "error", "Something could not be read, so it was not checked",
        "Check the permissions and the connection, then audit again. The file may well be intact.",
        Effect.CANNOT_BE_REPAIRED,
    )
    TOO_NEW = (
        "format-unsupported", "error", "A newer tune_resume wrote this",
        "Upgrade tune_resume, then audit again.",
        Effect.CANNOT_BE_REPAIRED,
    )

    INTERRUPTED = (
        "trial-stranded", "warning", "The driver stopped before these trials ended",
        "Resume the search with Tuner.restore or tune.run(resume=True). It continues where it stopped.",
    )
    UNFINISHED_TRIAL_LOST_CHECKPOINT = (
        "checkpoint-missing", "warning", "An unfinished trial's newest checkpoint is gone",
        "Resume as usual. The trial runs the steps since its newest intact checkpoint again.",
    )
    LAST_CHECKPOINT_MARKED_DAMAGED = (
        "checkpoint-missing", "warning", "A finished trial's last checkpoint was bad, and was set aside",
        "Its results are valid. For its final weights, restore a backup or train from an earlier checkpoint.",
    )
    SETUP_FILE_DAMAGED = (
        "checkpoint-damaged", "warning", "A file that `setup` built is damaged",
        "A resume builds it again in `setup`. To load the checkpoint elsewhere, restore it from a backup.",
    )
    CATCHING_UP = (
        "iteration-regressed", "warning", "A trial went back and has not caught up",
        "Use its earlier results until it has passed their iteration.",
        Effect.DISTRUSTS_TRIAL,
    )
    REPLAY_DIFFERS = (
        "iteration-regressed", "warning", "A trial ran again from the start, with other numbers",
        "It was ranked on the first numbers, but its checkpoints hold the second. Seed it, "
        f"{_OR_USE_TRAINABLE}",
        Effect.DISTRUSTS_TRIAL,
    )
    SCORE_NOT_FINITE = (
        "metric-nan", "warning", "A trial's last score is not a finite number",
        "It diverged, or the value was not reported as a number. Leave it out of any ranking. Ray's own "
        "schedulers may have promoted it over better trials.",
        Effect.DISTRUSTS_TRIAL,
    )
    FAILED_WITH_UNKNOWN_END = (
        "trial-errored", "warning", "A trial failed and continued, and no snapshot says how it ended",
        "Read its error.txt, and check that its last iteration is the one that you expect.",
    )
    BAD_LINES = (
        "log-damaged", "warning", "Part of a log cannot be read",
        "The valid rows were used. Remove the bad lines before you load the file with other tools.",
    )
    NO_FOLDER = (
        "trial-missing", "warning", "A trial that reported results has no folder",
        "Restore its folder from a backup. It is left out of the ranking here.",
    )
    JOURNAL_DAMAGED = (
        "journal-damaged", "warning", "The journal is damaged or missing",
        "Resume as usual: it is rebuilt from the trials' logs.",
    )
    OLD_SNAPSHOT_DAMAGED = (
        "snapshot-damaged", "warning", "An earlier run's snapshot is damaged",
        "A resume does not read it. Trials that only it lists have no known status.",
    )
    BAD_LINK = (
        "link-not-followed", "warning", "A link loops, is broken or leads outside the folder",
        "It was not checked. Audit a folder that also holds its target, or replace it with a copy.",
    )

    STILL_RUNNING = ("run-in-progress", "info", "The run is still going", "Audit again when it has ended.")
    RESUME_NOT_VERIFIED = (
        "resume-not-verified", "info", "The search could not check that a resume is exact",
        "Run tune_resume.check_resume on the trainable.",
    )
    CAUGHT_UP = ("iteration-regressed", "info", "A trial ran some steps again and caught up", "Nothing.")
    RETRIED = ("trial-errored", "info", "A trial failed and was run again", "Nothing.")
    RECOVERED = ("trial-recovered", "info", "A trial was recovered", "Nothing.")
    CHECKPOINT_MARKED_DAMAGED = (
        "checkpoint-set-aside", "info", "A bad checkpoint was set aside as damaged_checkpoint_*",
        "Nothing. Delete it by hand when you no longer want it.",
    )
    STOPPED_TRIAL_LOST_CHECKPOINT = (
        "checkpoint-missing", "info", "A stopped trial's checkpoint is gone", "Nothing.",
    )
    OTHER_VALUE_NOT_FINITE = (
        "metric-nan", "info", "A value was not a finite number", "Nothing, unless you rank by it.",
    )
    LOG_BEHIND = (
        "log-behind", "info", "A log ends before the snapshot's last result",
        "If the folder was copied during the run, copy it again.",
    )
    LOG_OUT_OF_ORDER = (
        "log-out-of-order", "info", "A log's rows are not in the order in which they were reported",
        "They were read in the order of their timestamps. Sort them so before you use other tools on it.",
    )
    SAVE_UNFINISHED = (
        "save-unfinished", "info", "A save or a deletion was interrupted",
        "Nothing was lost. `python -m tune_resume gc` frees the space.",
    )
# fmt: on


@dataclass(frozen=True, slots=True)
class Problem:
    """What a check yields. The report turns it into a `Finding`."""

    cause: Cause
    name: str  # of the file or folder, within the trial's or experiment's folder; "" for that folder itself
    message: str


def unreadable_problem(name: str, error: Exception) -> Problem:
    if isinstance(error, UnsupportedVersion):
        return Problem(Cause.TOO_NEW, name, str(error))
    return Problem(Cause.UNREADABLE, name, f"{name} could not be read: {describe_error(error)}")


@dataclass(frozen=True, slots=True)
class Finding:
    cause: Cause
    trial_id: str | None
    path: str  # relative to the audited folder
    message: str

    @property
    def label(self) -> str:
        """The trial's id, or "" if it has none that tells it from other trials."""
        return "" if self.trial_id in (None, ID_OUTSIDE_TUNE) else str(self.trial_id)
