"""The table of Ray's private names that the package uses, and the check that is derived from it."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType

import ray

from tune_resume.errors import UnsupportedVersion
from tune_resume.log import logger

OLDEST_TESTED, NEWEST_TESTED = (2, 44), (2, 61)


@dataclass(frozen=True)
class PrivateName:
    owner: str  # the module, class or function of Ray's that has it, as "module:name"
    name: str
    why: str
    required: bool = True  # otherwise only speed or a message depends on it, and the code works without

    def __str__(self) -> str:
        return f"{self.owner.rpartition(':')[2]}.{self.name}"


ACTOR_HANDLE = "ray.actor:ActorHandle"
ACTOR_MANAGER = "ray.air.execution._internal.actor_manager:RayActorManager"
ASHA = "ray.tune.schedulers:AsyncHyperBandScheduler"
ASHA_BRACKET = "ray.tune.schedulers.async_hyperband:_Bracket"
BOHB_SEARCHER = "ray.tune.search.bohb:TuneBOHB"
CONTROLLER = "ray.tune.execution.tune_controller:TuneController"
PBT = "ray.tune.schedulers:PopulationBasedTraining"
RUN = "ray.tune.tune:run"  # not `tune.run`, which a user may have wrapped
SESSION_MODULE = "ray.train._internal.session"
SNAPSHOT_MANAGER = "ray.tune.execution.experiment_state:_ExperimentCheckpointManager"
TRAINABLE = "ray.tune:Trainable"
TRIAL_CHECKPOINTS = "ray.train._internal.checkpoint_manager:_CheckpointManager"
TUNER = "ray.tune.impl.tuner_internal:TunerInternal"
VARIANT_GENERATOR = "ray.tune.search:BasicVariantGenerator"

_RESTORE_COUNTER = "restores a counter from the checkpoint, since Ray's records can be stale"
_RESET_COUNTER = "resets a `*_since_restore` result when a trainable that has trained is restored"
ESCAPE_FOLDER = "resumes a search whose name has brackets"
PAUSE_AT_BUDGET = "makes the end of time_budget_s a pause, instead of the end of the search"
KEEP_STARTING = "keeps a worker that is still starting"

# Needed in a trial's process, under any scheduler. The driver needs them too.
WORKER_NAMES = (
    PrivateName(SESSION_MODULE, "_TrainingResult", "is what `save` returns and `restore` is given"),
    PrivateName(SESSION_MODULE, "_FutureTrainingResult", "is a save under way, which PBT keeps"),
    PrivateName(SESSION_MODULE, "get_session", "finds the session of a function trainable"),
    PrivateName(f"{SESSION_MODULE}:_TrainSession", "_report_training_result", "reports without a copy"),
    PrivateName("ray.tune.trainable:FunctionTrainable", "_trainable_func", "finds a function's trial"),
    PrivateName(TRAINABLE, "_storage", "gives the trial's folder"),
    PrivateName(TRAINABLE, "_iteration", _RESTORE_COUNTER),
    PrivateName(TRAINABLE, "_time_total", _RESTORE_COUNTER),
    PrivateName(TRAINABLE, "_timesteps_total", _RESTORE_COUNTER),
    PrivateName(TRAINABLE, "_episodes_total", _RESTORE_COUNTER),
    PrivateName(TRAINABLE, "_last_result", "restores the result that goes with the checkpoint"),
    PrivateName(TRAINABLE, "_iterations_since_restore", _RESET_COUNTER, required=False),
    PrivateName(TRAINABLE, "_time_since_restore", _RESET_COUNTER, required=False),
    PrivateName(TRAINABLE, "_timesteps_since_restore", _RESET_COUNTER, required=False),
    PrivateName("ray.actor", "__ray_call__", "saves and restores an actor that a trial made"),
    PrivateName(ACTOR_HANDLE, "_ray_original_handle", "tells whether the trial made an actor"),
    PrivateName(ACTOR_HANDLE, "_actor_id", "looks an actor up"),
    PrivateName("ray._private.state", "actors", "tells whether an actor is detached"),
)

DRIVER_NAMES = (
    PrivateName(RUN, "resume", 'is the local variable that tells "AUTO" from True'),
    PrivateName(RUN, "resume_config", "is the local variable that says which trials resume"),
    PrivateName(RUN, "experiments", "is the local variable that holds today's num_samples"),
    PrivateName(RUN, "search_alg", "is the local variable whose first suggestion is seeded"),
    PrivateName(RUN, "placeholder_resolvers", "names a changed object in the space", required=False),
    PrivateName(TUNER, "_tune_config", 'tells search_alg="random" from no searcher', required=False),
    PrivateName(CONTROLLER, "_callbacks", "adds a callback, which hears more than a scheduler does"),
    PrivateName("ray.tune.callback:CallbackList", "_callbacks", "puts that callback after the loggers"),
    PrivateName(CONTROLLER, "_search_alg", "routes results to the searcher, once each"),
    PrivateName(CONTROLLER, "_checkpoint_manager", "writes Ray's snapshot"),
    PrivateName(SNAPSHOT_MANAGER, "_storage", "gives the experiment's folder, and takes an atomic syncer"),
    PrivateName(CONTROLLER, "_set_trial_status", "sets statuses, and reports every change of one"),
    PrivateName(CONTROLLER, "_mark_trial_to_checkpoint", "gets a new status into the snapshot"),
    PrivateName(CONTROLLER, "_schedule_trial_save", "saves a trial that is promoted or finished"),
    PrivateName(CONTROLLER, "_schedule_trial_pause", "lets a save end before PBT pauses its trial"),
    PrivateName(CONTROLLER, "_trial_task_failure", "reports each failure once, with its cause"),
    PrivateName(CONTROLLER, "_resetting_trials", "retries a worker that dies while it is reused"),
    PrivateName(CONTROLLER, "_unstage_trial_with_resources", "frees that worker's resources"),
    PrivateName(CONTROLLER, "_validate_result_metrics", "lets a result between rungs lack the metric"),
    PrivateName(CONTROLLER, "_fail_fast", "tells a stop by fail_fast from any other"),
    PrivateName(CONTROLLER, "_has_errored", "keeps an earlier driver's error from stopping this one"),
    PrivateName(CONTROLLER, "_queued_trial_decisions", "drops decisions that no longer hold"),
    PrivateName(CONTROLLER, "_cached_trial_decisions", "drops decisions that no longer hold"),
    PrivateName(TRIAL_CHECKPOINTS, "_checkpoint_results", "forgets checkpoints that are gone"),
    PrivateName(TRIAL_CHECKPOINTS, "_latest_checkpoint_result", "sets the checkpoint to restore"),
    PrivateName(BOHB_SEARCHER, "_max_concurrent", "applies its cap to running trials only"),
    PrivateName(BOHB_SEARCHER, "_space", "names a changed space on a resume", required=False),
    PrivateName(VARIANT_GENERATOR, "_iterators", "lets BOHB's model choose, and raises num_samples"),
    PrivateName(VARIANT_GENERATOR, "_finished", "lets a finished search suggest again"),
    PrivateName(VARIANT_GENERATOR, "_total_samples", "corrects the progress report", required=False),
    PrivateName(SNAPSHOT_MANAGER, "_sync_every_n_trial_checkpoints", "skips snapshots", required=False),
    PrivateName(CONTROLLER, "_reuse_actors", "tells whether idle workers can be kept", required=False),
    PrivateName(CONTROLLER, "_actor_cache", "keeps idle workers for later rungs", required=False),
    PrivateName(CONTROLLER, "_trial_to_actor", KEEP_STARTING, required=False),
    PrivateName(CONTROLLER, "_actor_manager", KEEP_STARTING, required=False),
    PrivateName(CONTROLLER, "_started_actors", KEEP_STARTING, required=False),
    PrivateName(CONTROLLER, "_pending_trials", KEEP_STARTING, required=False),
    PrivateName(CONTROLLER, "_max_pending_trials", KEEP_STARTING, required=False),
    PrivateName(CONTROLLER, "_maybe_reuse_cached_actor", KEEP_STARTING, required=False),
    PrivateName(CONTROLLER, "_maybe_update_trial_queue", KEEP_STARTING, required=False),
    PrivateName(
        CONTROLLER,
        "_process_trial_result",
        "keeps counting the iterations of a trial whose checkpoints are outside Tune",
        required=False,
    ),
    PrivateName(
        ACTOR_MANAGER, "_live_actors_to_ray_actors_resources", "watches a new worker's setup", required=False
    ),
    PrivateName(RUN, "experiment_interrupted_event", PAUSE_AT_BUDGET, required=False),
    PrivateName(CONTROLLER, "_stopper", PAUSE_AT_BUDGET, required=False),
    PrivateName("ray.tune.stopper:CombinedStopper", "_stoppers", PAUSE_AT_BUDGET, required=False),
    PrivateName(ASHA, "_brackets", "names changed ASHA arguments on a resume", required=False),
    PrivateName(ASHA_BRACKET, "_rungs", "names changed ASHA arguments on a resume", required=False),
    PrivateName(PBT, "_hyperparam_mutations", "names changed PBT arguments on a resume", required=False),
    PrivateName(PBT, "_next_perturbation_sync", "makes PBT wait for every trial's save", required=False),
    PrivateName("ray.tune.utils.util", "glob", ESCAPE_FOLDER, required=False),
    PrivateName("ray.tune.callback", "glob", ESCAPE_FOLDER, required=False),
)

ALL_NAMES = WORKER_NAMES + DRIVER_NAMES
_warned: set[str] = set()


def check(names: Iterable[PrivateName]) -> None:
    """Raise `UnsupportedVersion` if Ray lacks a required name. Warn once of each optional one."""
    missing = [entry for entry in names if _is_in_use(entry) and not is_present(entry)]
    if required := [str(entry) for entry in missing if entry.required]:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST_TESTED, NEWEST_TESTED))
        raise UnsupportedVersion(
            f"Ray {ray.__version__} lacks what tune_resume needs: {', '.join(required)}. Nothing was "
            f"started. Install a Ray from {oldest} to {newest}, or a newer tune_resume."
        )
    for entry in missing:
        _warn_once(
            f"Ray {ray.__version__} lacks {entry}, which {entry.why}. Checkpoints and promotions do not "
            "depend on it. A newer tune_resume may support this Ray fully."
        )


def warn_if_untested() -> None:
    if tuple(map(int, ray.__version__.split(".")[:2])) > NEWEST_TESTED:
        newest = ".".join(map(str, NEWEST_TESTED))
        _warn_once(f"Ray {ray.__version__} is newer than the newest tested one, {newest}.")


def has(owner: str, *names: str) -> bool:
    """Whether the installed Ray has all these names. Ask before using an optional one."""
    return all(name in names_of(owner) for name in names)


def is_present(entry: PrivateName) -> bool:
    return has(entry.owner, entry.name)


@functools.cache
def names_of(owner: str) -> frozenset[str]:
    """The names that the owner defines or that its code uses.

    Most are attributes of instances, some of which exist only inside a running trial. Reading the
    owner's compiled code finds them before any trial starts.
    """
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return frozenset()
    namespaces = [vars(base) for base in getattr(found, "__mro__", [found])]
    members = [found, *(member for namespace in namespaces for member in namespace.values())]
    unwrapped = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    functions = filter(inspect.isfunction, unwrapped)
    used = [name for function in functions for name in _names_in(function.__code__)]
    return frozenset(used).union(*namespaces)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names + code.co_varnames + code.co_cellvars
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_in_use(entry: PrivateName) -> bool:
    # Importing TuneBOHB takes a second, and a program that has not imported it cannot be using it.
    return entry.owner != BOHB_SEARCHER or BOHB_SEARCHER.partition(":")[0] in sys.modules


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("%s", message)
