"""Everything that an audit can find: its code, how bad it is, and what to do. Root causes come first."""

from dataclasses import dataclass
from enum import Enum

SEVERITIES = ("error", "warning", "info")
_ADOPT = "or let tune_resume.ResumableTrainable do the saving."
_REPAIR = "Run `tune-resume repair` on the experiment"


# fmt: off
class Cause(Enum):
    def __init__(self, code: str, severity: str, title: str, fix: str) -> None:
        self.code, self.severity, self.title, self.fix = code, severity, title, fix

    SAVE_FAILED = (
        "save-failed", "error", "Saving on pause failed, so there was nothing to resume from",
        "Make `_save` return the path of a file that it wrote, such as folder + \"/actor.h5\", and find the "
        f"other files beside it in `_restore`; {_ADOPT}",
    )
    NO_METADATA = (
        "metadata-missing", "error", "Ray cannot restore without .tune_metadata",
        "If the folder was copied, copy it again with its hidden files. Otherwise make `_save` return the "
        f"path of a file that it wrote, not the folder; {_ADOPT}",
    )
    DAMAGED = (
        "checkpoint-damaged", "error", "A checkpoint is damaged",
        f"{_REPAIR} to set it aside. A trial that is resumed passes over it in any case.",
    )
    STOCK_DAMAGED = (
        "checkpoint-damaged", "error", "A checkpoint lacks its data",
        "Bring it back from a copy, or start a new trial from an earlier checkpoint.",
    )
    FOREIGN = (
        "checkpoint-foreign", "error", "A checkpoint belongs to another trial",
        f"{_REPAIR} to set it aside, and find out what copied it there.",
    )
    MISSING = (
        "checkpoint-missing", "error", "A checkpoint that was saved is gone",
        "Bring it back from a copy, or train that configuration again. On a cluster, storage_path must be "
        "shared by all nodes.",
    )
    RESTORE_FAILED = (
        "restore-failed", "error", "Loading a checkpoint failed",
        "See error.txt. Either the files are damaged, or the code that loads them no longer fits them.",
    )
    SNAPSHOT = (
        "snapshot-damaged", "error", "Ray cannot resume from the experiment's snapshot",
        f"{_REPAIR}, before any resume. It brings back the last good copy, if a Safe scheduler kept one.",
    )
    DRIVER_FILE = (
        "driver-file-damaged", "error", "A file that the driver resumes from is damaged or missing",
        f"{_REPAIR}, before any resume. It says what it can mend.",
    )
    RESTARTED = (
        "iteration-regressed", "error", "A trial lost its progress and began again",
        "Distrust its results and each ranking that it took part in. It must save a checkpoint before a "
        f"pause and load it on start: mend that, {_ADOPT}",
    )
    FELL_BEHIND = (
        "iteration-regressed", "error", "A trial went back to a checkpoint and ended before it caught up",
        "Its last result is older than one that it was ranked on. Train that configuration again.",
    )
    NEW_ID = (
        "experiment-id-changed", "error", "A trial's log mixes separate lines of training",
        "Treat the results under each experiment_id as a run of its own. The state was not carried over.",
    )
    QUARANTINED = (
        "trial-quarantined", "error", "A trial was quarantined",
        "It was stopped and ranked last; the others are unaffected. Make it save and load its state, then "
        "train that configuration again.",
    )
    ERRORED = (
        "trial-errored", "error", "A trial ended in an error",
        "Mend the cause in its error.txt, then resume with Tuner.restore(..., resume_errored=True). "
        "max_failures lets a trial outlive a dead worker.",
    )
    STRANDED = (
        "trial-stranded", "error", "The driver stopped before these trials ended",
        "Their results are not final. Unless the run is still going on another machine, resume it with "
        "Tuner.restore or tune.run(resume=True). Ray's own schedulers forget their rankings on a resume; "
        "tune_resume's do not.",
    )
    NO_RESULTS = (
        "log-damaged", "error", "A log has no result that can be read",
        "Bring the file back from a copy, as Ray wrote it.",
    )
    UNREADABLE = (
        "file-unreadable", "error", "Something could not be read, so it was not checked",
        "Check the permissions and the connection, then audit again. This says nothing of its contents.",
    )
    TOO_NEW = (
        "format-unsupported", "error", "A newer tune_resume wrote this",
        "Upgrade tune_resume, then audit again.",
    )

    INTERRUPTED = (
        "trial-stranded", "warning", "The driver stopped before these trials ended",
        "Resume the search with Tuner.restore or tune.run(resume=True). It goes on where it stopped.",
    )
    WILL_REDO = (
        "checkpoint-missing", "warning", "An unfinished trial's newest checkpoint is gone",
        "Resume as usual. The trial runs the steps since its newest intact checkpoint again.",
    )
    LAST_SET_ASIDE = (
        "checkpoint-missing", "warning", "A finished trial's last checkpoint was bad, and has been set aside",
        "Its results stand. For its final weights, bring back a copy or train on from an earlier checkpoint.",
    )
    REBUILDABLE = (
        "checkpoint-damaged", "warning", "A file that `setup` built is damaged",
        "A resume builds it again in `setup`. To load the checkpoint elsewhere, bring it back from a copy.",
    )
    CATCHING_UP = (
        "iteration-regressed", "warning", "A trial went back and has not caught up",
        "Go by the results that it reported before, until it has passed them.",
    )
    REPLAY_DIFFERS = (
        "iteration-regressed", "warning", "A trial ran again from the start, with other numbers",
        f"It was ranked on the first numbers, but its checkpoints hold the second. Seed it, {_ADOPT}",
    )
    NAN = (
        "metric-nan", "warning", "A trial's last score is not a finite number",
        "It diverged, or the value was not reported as a number. Leave it out of any ranking. Ray's own "
        "schedulers may have promoted it over better trials.",
    )
    FAILED_ONCE = (
        "trial-errored", "warning", "A trial failed and went on, and no snapshot says how it ended",
        "Read its error.txt, and check that its last iteration is the one that you expect.",
    )
    BAD_LINES = (
        "log-damaged", "warning", "Part of a log cannot be read",
        "The whole rows were used. Remove the bad lines before you load the file with other tools.",
    )
    NO_FOLDER = (
        "trial-missing", "warning", "A trial that reported results has no folder",
        "Bring its folder back from a copy. It is left out of the ranking here.",
    )
    JOURNAL = (
        "journal-damaged", "warning", "The journal is damaged or missing",
        "Resume as usual: it is rebuilt from the trials' logs.",
    )
    OLD_FILE = (
        "snapshot-damaged", "warning", "An earlier run's snapshot is damaged",
        "A resume does not read it. Trials that only it lists have no known status.",
    )
    LINK = (
        "link-not-followed", "warning", "A link loops, is broken or leads outside the folder",
        "It was not checked. Audit a folder that also holds its target, or replace it with a copy.",
    )

    LIVE = ("run-in-progress", "info", "The run is still going", "Audit again when it has ended.")
    CAUGHT_UP = ("iteration-regressed", "info", "A trial ran some steps again and caught up", "Nothing.")
    RETRIED = ("trial-errored", "info", "A trial failed and was run again", "Nothing.")
    RECOVERED = ("trial-recovered", "info", "A trial was recovered", "Nothing.")
    SET_ASIDE = (
        "checkpoint-set-aside", "info", "A bad checkpoint was set aside",
        "Nothing. Delete it by hand when you no longer want it.",
    )
    FREED = ("checkpoint-missing", "info", "A stopped trial's checkpoint is gone", "Nothing.")
    PASSING_NAN = ("metric-nan", "info", "A value was not a finite number", "Nothing, unless you rank by it.")
    LOG_BEHIND = (
        "log-behind", "info", "A log ends before the snapshot's last result",
        "If the folder was copied during the run, copy it again.",
    )
    LEFTOVER = (
        "save-unfinished", "info", "A save or a deletion was cut short",
        "Nothing was lost. `tune-resume gc` frees the space.",
    )
# fmt: on


@dataclass(frozen=True, slots=True)
class Finding:
    cause: Cause
    trial_id: str | None
    path: str  # relative to the audited folder
    message: str

    @property
    def label(self) -> str:
        """Empty if no id tells the trial from others: outside Tune, all have the same."""
        return "" if self.trial_id in (None, "default") else str(self.trial_id)
