"""What the driver says about recoveries and failures, as they happen and at the end."""

from tune_resume.log import logger
from tune_resume.search.journal_events import (
    Checked,
    Ended,
    JournalEvent,
    Recovered,
    ReplayDiffered,
    Restarted,
)
from tune_resume.search.state import SearchState

LISTED_TRIALS = 20
UNKNOWN_FAILURE = "see its error.txt"
_LOST = {"failed": "failed", "quarantined": "was quarantined"}


def log_event(event: JournalEvent, on_restart: str) -> None:
    match event:
        case Restarted() if on_restart == "restore":
            logger.warning(
                "Trial %s %s. It is replayed up to there, and nothing is ranked twice.",
                event.trial,
                event.message,
            )
        case Restarted():
            logger.warning("Trial %s %s.", event.trial, event.message)
        case Checked() if event.outcome in ("verified", "noisy"):
            logger.info("%s", event.message)
        case Checked():
            logger.warning("%s", event.message)
        case Recovered() | ReplayDiffered():
            logger.warning("Trial %s: %s", event.trial, event.message)
        case Ended() if event.outcome in _LOST:
            logger.warning("Trial %s %s: %s", event.trial, _LOST[event.outcome], event.reason)


def log_grace_expired(running: list[str], grace_s: float) -> None:
    logger.warning(
        "%d trials, %s among them, did not end their step and save within %g s. A resume runs their steps "
        "since the last checkpoint again. Set TUNE_RESUME_GRACE_S to wait longer.",
        len(running),
        running[0],
        grace_s,
    )


def log_summary(state: SearchState) -> None:
    lost, recovered = [], []
    for trial, record in state.trials.items():
        if record.outcome in _LOST:
            lost.append(f"{trial} {_LOST[record.outcome]}: {record.reason}")
        elif messages := [*record.recoveries, *record.differing_replays]:
            notes = "; ".join(note.rstrip(".") for note in messages[-3:])
            recovered.append(f"{trial} recovered: {notes}")
    quarantined = sum(record.outcome == "quarantined" for record in state.trials.values())
    noun = "trial" if len(state.trials) == 1 else "trials"
    counts = (
        f"{len(state.trials)} {noun}: {len(recovered)} recovered, {quarantined} quarantined, "
        f"{len(lost) - quarantined} failed, {len(state.unfinished)} unfinished."
    )
    lines = [*lost, *recovered]
    if len(lines) > LISTED_TRIALS:
        lines[LISTED_TRIALS:] = ["`python -m tune_resume audit` lists the rest."]
    if state.verdict and state.verdict.outcome == "differs":
        lines += state.verdict.message.splitlines()
        lines.append("`python -m tune_resume audit` lists the resumed trials, which cannot be trusted.")
    if lines:
        logger.warning("%s", "\n  ".join([counts, *lines]))
    else:
        logger.info("%s", counts)
