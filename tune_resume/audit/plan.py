"""What `repair` and `gc` share: a list of steps that is printed first, and carried out only on request."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from tune_resume.audit.files import Refused
from tune_resume.audit.report import Report
from tune_resume.experiment.lease import Lease, live_driver
from tune_resume.storage.layout import PACKAGE_DIR


@dataclass(frozen=True)
class Step:
    description: str
    act: Callable[[], None]
    size: int = 0


@dataclass
class Plan:
    """Each step is safe to be killed in, and planning again afterwards yields the steps that remain."""

    report: Report
    steps: list[Step] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what it leaves undone, and why

    def __post_init__(self) -> None:
        for experiment in self.report.experiments:
            if links := ["."] if PACKAGE_DIR in experiment.present.links else experiment.own.links:
                raise Refused(
                    f"{experiment.place / PACKAGE_DIR / links[0]} is a link that loops or leads outside, so "
                    "the search may be running unseen. Nothing was changed. Replace the link with a copy."
                )
            above = experiment.is_lone_trial and live_driver(experiment.place.parent)
            if holder := experiment.live or above:
                raise Refused(f"{experiment.place} is in use by {holder}. Wait for the run, or end it first.")

    def apply(self) -> Iterator[Step]:
        """Yields each step once it is done."""
        with ExitStack() as held:
            for experiment in self.report.experiments if self.steps else ():
                if experiment.own.files:  # so that no resume starts meanwhile
                    held.enter_context(Lease(experiment.place))
            for step in self.steps:
                step.act()
                yield step
