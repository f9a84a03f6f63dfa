"""What `repair` and `gc` share: a list of steps that is printed first, and carried out only on request."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from tune_resume.audit.checks.report import Report
from tune_resume.audit.read.experiment import Experiment
from tune_resume.audit.read.files import CommandError
from tune_resume.errors import StorageUnavailable
from tune_resume.experiment.lease import Lease, live_driver
from tune_resume.storage.layout import PACKAGE_DIR
from tune_resume.storage.local import is_out_of_space
from tune_resume.storage.path import StoragePath


@dataclass(frozen=True)
class Step:
    description: str
    run: Callable[[], object]
    bytes_freed: int = 0


@dataclass
class Plan:
    """A kill during any step is safe, and a new plan then holds the steps that remain.

    Making a plan raises `CommandError` if a driver may be running one of the experiments.
    """

    report: Report
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the plan leaves undone, and why

    def __post_init__(self) -> None:
        for experiment in self.report.experiments:
            _refuse_if_running(experiment)

    def apply(self) -> Iterator[Step]:
        """Run the steps, and yield each one once it is done."""
        if not self.steps:
            return
        with ExitStack() as leases:
            # The leases keep a resume from starting meanwhile.
            unleased = [each.folder for each in self.report.experiments if each.package_files.files]
            for step in self.steps:
                unleased = [folder for folder in unleased if not _take_lease(folder, leases)]
                step.run()
                yield step


def _take_lease(folder: StoragePath, leases: ExitStack) -> bool:
    """False if no driver is running but the disk has no room for a lease, which deleting may change."""
    try:
        leases.enter_context(Lease(folder))
    except StorageUnavailable as error:
        if not is_out_of_space(error):
            raise
        return False
    return True


def _refuse_if_running(experiment: Experiment) -> None:
    package_dir = experiment.folder / PACKAGE_DIR
    links = [package_dir / name for name in experiment.package_files.bad_links]
    if PACKAGE_DIR in experiment.listing.bad_links:
        links.append(package_dir)
    if links:
        raise CommandError(
            f"{links[0]} is a link that loops or leads outside, so it is not known whether the search is "
            "running. Nothing was changed. Replace the link with a copy."
        )
    driver = experiment.running_driver
    if not driver and experiment.is_single_trial:
        driver = live_driver(experiment.folder.parent, wait=True)
    if driver:
        raise CommandError(f"{experiment.folder} is in use by {driver}. Wait for the run, or end it first.")
