"""Runs the resume check on the cluster, from a thread, so that Ray's loop never waits for it.

The runs follow each other in one placement group of the trial's size, each in a new actor.
"""

import copy
import itertools
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.tune.experiment import Trial
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tune_resume.check.judge import Rules, judge
from tune_resume.check.values import Run
from tune_resume.check.verdict import ENVIRONMENT_VARIABLE, CannotVerify, Verdict, not_verified
from tune_resume.errors import StorageUnavailable
from tune_resume.log import logger
from tune_resume.search.tune_events import CheckEnded
from tune_resume.storage.layout import CHECK
from tune_resume.storage.path import StoragePath
from tune_resume.tune.driver.trials import describe_error
from tune_resume.tune.probe import CHDIR_VARIABLE, Probe, ProbeActor, ProbeTrial, as_tune_sends_it

POLL_S = 0.05
STOP_WITHIN_S = 2.0
LIMIT_VARIABLE = "TUNE_RESUME_CHECK_TIMEOUT_S"
# Tune passes these from the driver to its own workers.
_INHERITED_PREFIXES = ("AWS_", "TRAIN_", "RAY_TRAIN_", CHDIR_VARIABLE)
_ADVICE_ON_TIME = f"Set {LIMIT_VARIABLE} for more time, or run check_resume"


class _Stopped(Exception):
    pass


class CheckRunner:
    def __init__(self, experiment: StoragePath, metric: str | None) -> None:
        self._folder, self._rules = experiment / CHECK, Rules(metric)
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._verdict: Verdict | None = None
        self._run_started: float | None = None  # None while it waits for resources

    def start(self, trial: Trial) -> None:
        """Asks for the resources here and now, so that the request is ahead of any trial's."""
        try:
            probe = ray.put(_probe_of(trial))
            group = trial.placement_group_factory.to_placement_group()
        except Exception as error:  # whatever goes wrong with the check, the search goes on
            self._verdict = not_verified(f"the check could not start: {describe_error(error)}")
            return
        arguments = (probe, group, _actor_options(trial.placement_group_factory, group))
        self._thread = threading.Thread(target=self._work, args=arguments, name="resume-check", daemon=True)
        self._thread.start()

    def poll(self, limit_s: float) -> CheckEnded | None:
        if self._verdict:
            return CheckEnded(self._verdict)
        if self._run_started is not None and time.monotonic() - self._run_started > limit_s:
            reason = f"one of the check's runs took more than {limit_s:.0f} s. {_ADVICE_ON_TIME}"
            return CheckEnded(not_verified(reason))
        return None

    def wait(self, limit_s: float, is_preempted: Callable[[], bool]) -> CheckEnded:
        deadline = time.monotonic() + limit_s
        if self._verdict is None:
            logger.info("Waiting up to %.0f s for the resume check.", limit_s)
        with _catching_ctrl_c() as interrupted:
            while self._verdict is None and not is_preempted() and not interrupted.wait(POLL_S):
                if time.monotonic() > deadline:
                    reason = f"the check had not ended {limit_s:.0f} s after the search. {_ADVICE_ON_TIME}"
                    return CheckEnded(not_verified(reason))
        return CheckEnded(self._verdict)

    def wait_briefly(self) -> None:
        """Returns at once unless the check is running."""
        if self._thread:
            self._thread.join(POLL_S)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(STOP_WITHIN_S)
            self._thread = None

    # In the thread

    def _work(self, probe: Any, group: Any, options: dict[str, Any]) -> None:
        try:
            with ExitStack() as cleanup:
                cleanup.callback(self._remove_folder)
                cleanup.callback(ray.util.remove_placement_group, group)
                self._remove_folder()  # of a check that a killed driver left
                self._get(group.ready())
                verdict = self._judge(probe, options)
        except _Stopped:
            return
        except CannotVerify as reason:
            verdict = not_verified(str(reason))
        except Exception as error:  # as in `start`
            verdict = not_verified(f"the check failed: {describe_error(error)}")
        self._verdict = verdict

    def _judge(self, probe: Any, options: dict[str, Any]) -> Verdict:
        actor_class = ray.remote(ProbeActor).options(**options)
        run_numbers = itertools.count()

        def run(saved: Any) -> tuple[Run, Any]:
            self._run_started = time.monotonic()
            actor = actor_class.remote()
            which = "resumed" if saved else "straight"
            try:
                return self._get(actor.run.remote(probe, saved, next(run_numbers)))
            except ray.exceptions.RayActorError:
                raise CannotVerify(f"the process of the check's {which} run died") from None
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, CannotVerify):
                    raise error.cause from None
                raise CannotVerify(f"the check's {which} run raised {describe_error(error)}") from None
            finally:
                ray.kill(actor)

        straight, saved = run(None)
        return judge(straight, lambda: run(saved)[0], 1, self._rules)

    def _get(self, reference: Any) -> Any:
        while not self._stopping.is_set():
            if ray.wait([reference], timeout=POLL_S)[0]:
                return ray.get(reference)
        raise _Stopped

    def _remove_folder(self) -> None:
        with suppress(OSError, StorageUnavailable):  # a process that was just killed may still be writing
            self._folder.remove()


def _probe_of(trial: Trial) -> Probe:
    trial_id = f"check_{uuid.uuid4().hex[:8]}"
    storage = copy.copy(trial.storage)
    storage.trial_dir_name = f"{CHECK}/{trial_id}_0"  # a trial's number is its default seed
    probe_trial = ProbeTrial(trial_id, f"{trial.trainable_name}_{trial_id}", trial.placement_group_factory)
    return Probe(as_tune_sends_it(trial.get_trainable_cls()), trial.config, probe_trial, storage)


def _actor_options(request: Any, group: Any) -> dict[str, Any]:
    """As Tune places a trial: in the first bundle, with its child actors in the same group."""
    resources = {} if request.head_bundle_is_empty else request.bundles[0]
    variables = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED_PREFIXES)}
    variables |= {ENVIRONMENT_VARIABLE: "1", "PL_DISABLE_FORK": "1"}
    return {
        "num_cpus": resources.pop("CPU", 0),
        "num_gpus": resources.pop("GPU", 0),
        "memory": resources.pop("memory", 0),
        "resources": resources,
        "runtime_env": {"env_vars": variables},
        "scheduling_strategy": PlacementGroupSchedulingStrategy(
            group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
        ),
    }


@contextmanager
def _catching_ctrl_c() -> Iterator[threading.Event]:
    """Tune's own handler only tells its loop, which has ended."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    previous = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
