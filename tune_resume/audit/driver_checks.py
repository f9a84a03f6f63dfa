"""Facts -> findings, for the files that belong to the experiment as a whole."""

import posixpath
from collections.abc import Iterator

from tune_resume.audit.causes import Cause, Finding
from tune_resume.audit.driver import TUNER, kind_of
from tune_resume.audit.experiment import Experiment
from tune_resume.audit.snapshots import SNAPSHOT
from tune_resume.audit.trial_checks import Found, unreadable
from tune_resume.storage.layout import JOURNAL, PACKAGE_DIR


def driver_findings(experiment: Experiment) -> Iterator[Finding]:
    for cause, name, message in _check(experiment):
        yield Finding(cause, None, posixpath.normpath(f"{experiment.path}/{name}"), message)


def _check(experiment: Experiment) -> Found:
    yield from (unreadable(name, error) for name, error in experiment.unreadable.items())
    yield from (
        (Cause.LINK, f"{PACKAGE_DIR}/{name}", f"{PACKAGE_DIR}/{name}") for name in experiment.own.links
    )
    if experiment.live:  # its files are being rewritten in place, so a torn one means nothing
        yield Cause.LIVE, "", f"In use by {experiment.live}"
        return
    if experiment.journal.damage:
        yield Cause.JOURNAL, JOURNAL, experiment.journal.damage
    elif experiment.kept and not experiment.journal.records and JOURNAL not in experiment.unreadable:
        yield Cause.JOURNAL, JOURNAL, f"{JOURNAL} is missing or empty"
    for name, damage in experiment.bad_memories.items():
        yield Cause.DRIVER_FILE, name, f"{name} {damage}"
    blocking = resume_blockers(experiment)
    for name, found in blocking.items():
        yield Cause.SNAPSHOT if kind_of(name) == SNAPSHOT else Cause.DRIVER_FILE, name, f"{name} {found}"
    for name, damage in experiment.driver.damage.items():
        if name not in blocking and kind_of(name) == SNAPSHOT:
            yield Cause.OLD_FILE, name, f"{name} {damage}"


def resume_blockers(experiment: Experiment) -> dict[str, str]:
    """Ray's files that stand in the way of a resume, each with what completes "<name> ..."."""
    files, kept = experiment.driver, experiment.kept
    hiding = files.false_starts(experiment.search_ids)
    found = dict.fromkeys(hiding, "is from a run that started afresh, and hides the search's own snapshot")
    stamps = tuple(name.removeprefix(SNAPSHOT).removesuffix(".json") for name in hiding)
    for kind in sorted({kind_of(name) or "" for name in (*files.names, *kept)}):
        names = [name for name in files.of_kind(kind) if not name.rpartition(".")[0].endswith(stamps)]
        expected = max((name for name in kept if kind_of(name) == kind), default="")
        if names and names[-1] in files.damage:
            found[names[-1]] = files.damage[names[-1]]
        elif expected > max(names, default="") and expected not in experiment.present.links:
            found[expected] = "is missing"
    has_run = experiment.ledger.trials or (experiment.trials and set(files.names) - {TUNER})
    if (
        has_run
        and not files.of_kind(SNAPSHOT)
        and SNAPSHOT not in map(kind_of, (*found, *experiment.present.links))
    ):
        found[f"{SNAPSHOT}.json"] = "is missing: Ray names it after the start of the run"
    return found
