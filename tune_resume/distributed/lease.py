"""Rank 0 holds the lease on the folder for all ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tune_resume.distributed.group import Group
from tune_resume.experiment.script_lease import ScriptLease
from tune_resume.storage.path import StoragePath


class GroupLease:
    """Both methods are collective. Leaving `hold` is not, so one rank may leave with an exception."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def refuse_if_held(self, folder: StoragePath) -> None:
        self._group.from_first_rank("checking the lease", lambda: ScriptLease().refuse_if_held(folder))

    @contextmanager
    def hold(self, folder: StoragePath) -> Iterator[None]:
        with ExitStack() as stack:
            self._group.from_first_rank(
                "taking the lease", lambda: stack.enter_context(ScriptLease().hold(folder))
            )
            yield
