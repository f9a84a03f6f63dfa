"""Checks of the files that belong to the experiment rather than to one trial."""

from collections.abc import Iterator
from contextlib import suppress

from tune_resume.audit.checks.causes import Cause, Problem, unreadable_problem
from tune_resume.audit.checks.resume import check_verdict
from tune_resume.audit.read.driver_files import driver_file_kind, is_snapshot
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.files import Malformed
from tune_resume.audit.read.snapshots import parse_snapshot
from tune_resume.experiment.ray_files import SNAPSHOT_PREFIX, TUNER
from tune_resume.storage.layout import JOURNAL, PACKAGE_DIR


def check_driver(experiment: Experiment) -> Iterator[Problem]:
    for name, error in experiment.unreadable.items():
        yield unreadable_problem(name, error)
    for name in experiment.package_files.bad_links:
        path = f"{PACKAGE_DIR}/{name}"
        yield Problem(Cause.BAD_LINK, path, path)
    yield from check_verdict(experiment)
    if experiment.running_driver:
        # It rewrites its files in place, so one that is half written is not damaged.
        yield Problem(Cause.STILL_RUNNING, "", f"In use by {experiment.running_driver}")
        return
    for check in CHECKS:
        yield from check(experiment)


def _check_journal(experiment: Experiment) -> Iterator[Problem]:
    journal = experiment.journal
    used_safe_scheduler = bool(experiment.good_copies)
    if journal.damage:
        yield Problem(Cause.JOURNAL_DAMAGED, JOURNAL, journal.damage)
    elif used_safe_scheduler and not journal.events and JOURNAL not in experiment.unreadable:
        yield Problem(Cause.JOURNAL_DAMAGED, JOURNAL, f"{JOURNAL} is missing or empty")


def _check_state_files(experiment: Experiment) -> Iterator[Problem]:
    for name, damage in experiment.state_file_damage.items():
        yield Problem(Cause.DRIVER_FILE_DAMAGED, name, f"{name} {damage}")


def _check_ray_files(experiment: Experiment) -> Iterator[Problem]:
    blockers = resume_blockers(experiment)
    for name, problem in blockers.items():
        cause = Cause.SNAPSHOT_DAMAGED if is_snapshot(name) else Cause.DRIVER_FILE_DAMAGED
        yield Problem(cause, name, f"{name} {problem}")
    for name, damage in experiment.driver_files.damage.items():
        if is_snapshot(name) and name not in blockers:
            yield Problem(Cause.OLD_SNAPSHOT_DAMAGED, name, f"{name} {damage}")


CHECKS = (_check_journal, _check_state_files, _check_ray_files)


def resume_blockers(experiment: Experiment) -> dict[str, str]:
    """Ray's files that prevent a resume, each with what is wrong, such as "is missing"."""
    files, good_copies = experiment.driver_files, experiment.good_copies
    bad_links = experiment.listing.bad_links  # these are reported as links, not as missing files
    fresh_starts = _snapshots_of_fresh_starts(experiment)
    blockers = dict.fromkeys(
        fresh_starts, "is from a run that started from scratch, and hides the search's own snapshot"
    )
    fresh_start_dates = tuple(
        name.removeprefix(SNAPSHOT_PREFIX).removesuffix(".json") for name in fresh_starts
    )

    def is_from_fresh_start(name: str) -> bool:
        stem, _, _extension = name.rpartition(".")
        return stem.endswith(fresh_start_dates)

    for kind in sorted({driver_file_kind(name) or "" for name in (*files.names, *good_copies)}):
        newest = max((name for name in files.of_kind(kind) if not is_from_fresh_start(name)), default="")
        expected = max((name for name in good_copies if driver_file_kind(name) == kind), default="")
        if newest in files.damage:
            blockers[newest] = files.damage[newest]
        elif expected > newest and expected not in bad_links:
            blockers[expected] = "is missing"

    for name in _stale_snapshots_that_sort_last(experiment):
        blockers.setdefault(name, "is from an earlier run in another time zone, and hides a newer snapshot")

    knows_of_a_snapshot = any(map(is_snapshot, (*files.names, *blockers, *bad_links)))
    if _should_have_snapshot(experiment) and not knows_of_a_snapshot:
        blockers[f"{SNAPSHOT_PREFIX}.json"] = "is missing (Ray adds the run's start time to this name)"
    return blockers


def _stale_snapshots_that_sort_last(experiment: Experiment) -> list[str]:
    """Names are in local time, and drivers of earlier releases did not make their own sort last."""
    snapshots = experiment.driver_files.snapshots
    start_times = {name: snapshot.start_time for name, snapshot in snapshots.items() if snapshot.start_time}
    last_written = next((name for name in start_times if name in experiment.good_copies), None)
    if last_written is None:
        return []
    return [
        name for name, at in start_times.items() if name > last_written and at < start_times[last_written]
    ]


def _should_have_snapshot(experiment: Experiment) -> bool:
    """Trial folders alone prove nothing, since people copy them out of experiments."""
    if experiment.journal.search.trials:
        return True
    return bool(experiment.trials) and any(name != TUNER for name in experiment.driver_files.names)


def _snapshots_of_fresh_starts(experiment: Experiment) -> list[str]:
    """When Ray fails to resume, it starts again in the same folder, and its new snapshot hides the old."""
    search_ids = _trial_ids_of_search(experiment)
    if not search_ids:
        return []
    names = []
    for name, snapshot in reversed(experiment.driver_files.snapshots.items()):
        is_same_search = not search_ids.isdisjoint(snapshot.trials)
        has_results = any(trial.iteration for trial in snapshot.trials.values())
        if is_same_search or has_results:
            break
        names.append(name)
    return names


def _trial_ids_of_search(experiment: Experiment) -> set[str]:
    """The trials of the search that a Safe scheduler last ran in this folder."""
    if experiment.journal.search.trials:
        return set(experiment.journal.search.trials)
    ids: set[str] = set()
    for name, data in experiment.good_copies.items():
        if is_snapshot(name):
            with suppress(Malformed):
                ids.update(parse_snapshot(data).trials)
    return ids
