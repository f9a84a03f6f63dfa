"""`Loop`: the same state and contract for a function trainable or a plain script."""

import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tune_resume.checkpoint.manifest import Manifest
from tune_resume.errors import CannotResume, UnsavableState
from tune_resume.state.kinds import can_be_filled
from tune_resume.state.rng import end_step, seed_everything
from tune_resume.state.tracker import LiveState
from tune_resume.storage.layout import PACKAGE_DIR, POOL, RAY_METADATA
from tune_resume.storage.path import StoragePath
from tune_resume.trial.checkpointer import Progress, TrialCheckpointer
from tune_resume.trial.seeds import choose_seed
from tune_resume.tune.worker.child_actors import ChildActors

ACTOR_TIMEOUT_S = 60.0
UNREPORTED_SAVE_S = 300.0


class Loop:
    """Make it first, since it seeds the generators. Inside Tune the trial's own folder is used.

    Every step is saved. Outside Tune, `save_every_s` saves on a timer instead, in the background.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        seed: int | None = None,
        config: Mapping[str, Any] | None = None,
        not_saved: Iterable[str] = (),
        allow_missing: Iterable[str] = (),
        save_every_s: float | None = None,
        **objects: Any,
    ) -> None:
        self._tune = _current_trial()
        if self._tune:
            place, pool, trial_id = self._tune.folder, self._tune.pool, self._tune.trial_id
        elif folder is not None:
            place, pool, trial_id = StoragePath.at(folder), StoragePath.at(folder) / POOL, None
        else:
            raise ValueError('Outside Tune, Loop needs a folder for its checkpoints, as in Loop("runs/a").')
        self.state: dict[str, Any] = {}
        """Numbers and other plain values to keep. A restore fills it before the first step."""
        config = self._tune.config if self._tune else config or {}
        self._subject = subject = _Tracked(self, inspect.stack(0)[1], config, not_saved, allow_missing)
        self._keeper = TrialCheckpointer(subject, place, trial_id or "default", pool)
        self._pointer = self._tune.pointer if self._tune else None
        likely = self._keeper.ladder(self._pointer).likely_seed()
        subject.seed = choose_seed(config, seed, place, trial_id) if likely is None else likely
        seed_everything(subject.seed)
        self._save_every_s = save_every_s
        self._progress = Progress()
        self._restored = self._checked = self._in_step = False
        self._metrics: dict[str, Any] | None = None
        self.track(**objects)

    @property
    def iteration(self) -> int:
        """How many steps are done."""
        return self._progress.iteration

    def track(self, **objects: Any) -> None:
        """Name the objects to save. They are restored in place, so call this before `steps`."""
        for name, value in objects.items():
            if not can_be_filled(value):
                raise UnsavableState(
                    f"{name}={value!r:.60} is a plain value, which cannot be restored in place. "
                    f"Keep it in loop.state[{name!r}] instead."
                )
            if name == "state" or self._restored:
                why = "is the name of loop.state" if name == "state" else "comes after the restore"
                raise UnsavableState(
                    f"track({name}=...) {why}. Track every object before loop.steps(), under a name of "
                    "its own; keep objects that are made later in loop.state."
                )
        self._subject.objects.update(objects)

    def initialize_from(self, path: str | os.PathLike[str], only: Iterable[str] | None = None) -> None:
        """Call after `track` to start from an earlier run. Does nothing when this run resumes."""
        self._keeper.initialize_from(
            StoragePath.at(path), tuple(self._subject.objects) if only is None else only
        )

    def restore(self) -> Path | None:
        """Load the newest intact checkpoint; `steps` does so itself. Returns the folder that
        `report(folder=...)` committed with it, for a framework that owns the loop."""
        if not self._restored:
            keeper, subject = self._keeper, self._subject
            subject.state.note_setup(subject.roots())
            self._progress = keeper.resume(self._pointer) or Progress()
            if keeper.skipped_start:
                keeper.initialize_from(*keeper.skipped_start)
            self._restored = True
            if self._tune and keeper.undelivered:
                result, checkpoint = keeper.undelivered
                self._tune.report(keeper.stamp(result, redelivered=True), checkpoint)
        return self._subject.restored_folder

    def steps(self, count: int | None = None) -> Iterator[int]:
        """The step numbers from where the run stopped up to `count`. A step ends with the loop's body."""
        self.restore()
        while count is None or self.iteration < count:
            self._in_step = True
            try:
                yield self.iteration
            except GeneratorExit:
                # A `break` and an exception look the same from here, so the step is not saved.
                self._keeper.finish()
                if self._tune and self._metrics is not None:
                    self._tune.report_later(self._result(self.iteration + 1))
                raise
            finally:
                self._in_step = False
            self._end_step()
        self._keeper.wait()
        if self._keeper.is_behind(self._progress):
            self._keeper.save_next(self._progress, "automatic")

    def report(self, metrics: Mapping[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
        """The step's result. `folder` is a framework's own checkpoint, which is copied into this step's.

        Outside `steps`, each call ends a step.
        """
        if not self._restored:
            raise CannotResume(
                "loop.report() came before the restore, so a resumed run would start again. "
                "Train inside `for step in loop.steps(...)`, or call loop.restore() first."
            )
        if folder is not None and not os.path.isdir(folder):
            raise ValueError(f"report(folder={os.fspath(folder)!r}) is not a folder. Pass the one to save.")
        self._metrics = {**(self._metrics or {}), **metrics}
        self._subject.folder_to_commit = folder or self._subject.folder_to_commit
        if not self._in_step:
            self._end_step()

    def _result(self, iteration: int) -> dict[str, Any]:
        # A tensor would make the driver import torch, and hold on to the step's graph.
        metrics = {k: v.tolist() if hasattr(v, "detach") else v for k, v in (self._metrics or {}).items()}
        self._metrics = None
        return self._keeper.stamp({**metrics, "training_iteration": iteration})

    def _end_step(self) -> None:
        keeper, subject, iteration = self._keeper, self._subject, self.iteration + 1
        end_step()
        result = None if self._metrics is None else self._result(iteration)
        self._progress = Progress(iteration, {}, result)
        if not self._checked:
            subject.state.check(subject.roots())
            self._checked = True
        if self._tune and result is not None:
            # Ray pauses a function with its last reported checkpoint, so every result brings one.
            self._tune.report(result, keeper.save_next(self._progress, "asked", self._tune.highest_number))
        elif self._tune:
            keeper.save_if_due(self._progress, UNREPORTED_SAVE_S)
        elif self._save_every_s is not None and subject.folder_to_commit is None:
            keeper.save_if_due(self._progress, self._save_every_s)
        else:
            keeper.save_next(self._progress, "automatic")
        subject.folder_to_commit = None


def _current_trial() -> Any:
    if "ray.tune" not in sys.modules:
        return None
    from tune_resume.tune.private.worker import FunctionTrial

    return FunctionTrial.current()


class _Tracked:
    """The loop's objects as its `TrialCheckpointer` sees them."""

    def __init__(
        self,
        loop: Loop,
        caller: inspect.FrameInfo,
        config: Mapping[str, Any],
        not_saved: Iterable[str],
        allow_missing: Iterable[str],
    ) -> None:
        self._loop = loop
        self.name, self.source_file = "Loop", caller.filename
        self.config, self.allow_missing, self.seed = config, allow_missing, 0
        self.state = LiveState(not_saved, True, ChildActors(ACTOR_TIMEOUT_S), loop)
        self.objects: dict[str, Any] = {}
        self.folder_to_commit: str | os.PathLike[str] | None = None
        self.restored_folder: Path | None = None

    def roots(self) -> dict[str, Any]:
        return {**self.objects, "state": self._loop.state}

    def put(self, roots: dict[str, Any]) -> None:
        if stale := [name for name, value in self.objects.items() if roots.get(name) is not value]:
            raise UnsavableState(
                f"{', '.join(stale)} cannot be restored in place, so your variable would keep its old "
                f"value. Keep it in loop.state[{stale[0]!r}], and read it from there."
            )
        self._loop.state = roots["state"]

    def write_own(self, folder: Path) -> dict[str, str] | None:
        # The first checkpoint after taking over another trial's comes before any report.
        source = self.folder_to_commit or (self.restored_folder if not self._loop._restored else None)
        if source is None:
            return None
        _copy_users_files(source, folder)
        return {"kind": "folder"}

    def read_own(self, folder: Path, manifest: Manifest) -> None:
        if manifest.returned:
            # A copy, because frameworks write into the folder that they resume from.
            self._copy = tempfile.TemporaryDirectory(prefix="tune_resume-")
            self.restored_folder = Path(self._copy.name)
            _copy_users_files(folder, self.restored_folder)

    def read_unverified(self, checkpoint: StoragePath) -> Progress | None:
        raise CannotResume(
            f"{checkpoint} was not made by Loop, which cannot tell how to load it. Load it yourself "
            "before loop.steps(), in a new run."
        )

    def set_up_again(self, seed: int) -> None:
        raise CannotResume(
            f"The newest intact checkpoint was made under seed {seed}, and this run was set up under "
            f"{self.seed}. Run it again: the next start uses the right one."
        )


def _copy_users_files(source: str | os.PathLike[str], target: Path) -> None:
    shutil.copytree(
        source, target, ignore=shutil.ignore_patterns(PACKAGE_DIR, RAY_METADATA), dirs_exist_ok=True
    )
