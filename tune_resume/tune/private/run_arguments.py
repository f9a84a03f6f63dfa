"""What `tune.run` was asked for. Ray tells a scheduler none of it, so it is read from the call's frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tune_resume.errors import UnsupportedVersion
from tune_resume.tune.private.frames import ray_frames


@dataclass(frozen=True)
class RunArguments:
    resume: bool
    may_start_new: bool  # resume="AUTO"
    retries_errored: bool
    skips_unfinished: bool
    num_samples: int
    experiments: int
    by_tuner: bool
    space: dict[str, Any]
    stop: dict[str, Any]
    objects: dict[str, tuple[tuple[Any, ...], Any]]  # what `space` has placeholders for, and where


def run_variables() -> Mapping[str, Any]:
    """The local variables of the `tune.run` that is under way."""
    names = next((frame.f_locals for frame in ray_frames("run") if "resume_config" in frame.f_locals), None)
    if names is None:
        raise UnsupportedVersion(
            "The scheduler was not called from tune.run or Tuner.fit, so it cannot tell whether this is a "
            "resume. Nothing was started. Start the search with one of those."
        )
    return names


def current_arguments() -> RunArguments:
    names = run_variables()
    config, experiments = names["resume_config"], names["experiments"]
    return RunArguments(
        resume=config is not None,
        may_start_new=str(names["resume"]).startswith("AUTO"),
        retries_errored=config is not None and config.errored != config.ResumeType.SKIP,
        skips_unfinished=config is not None and config.unfinished == config.ResumeType.SKIP,
        num_samples=experiments[0].spec.get("num_samples", 1),
        experiments=len(experiments),
        by_tuner=next(ray_frames("fit"), None) is not None,
        space=experiments[0].spec.get("config") or {},
        stop=experiments[0].spec.get("stop") or {},
        objects=objects_in(names.get("placeholder_resolvers") or {}),
    )


def objects_in(resolvers: Mapping[tuple[Any, ...], list[Any]]) -> dict[str, tuple[tuple[Any, ...], Any]]:
    """By their placeholder's hash, which is that of their position in the space."""
    return {
        resolver.get_placeholder()[1]: (path, resolver.resolve())
        for path, at_path in resolvers.items()
        for resolver in at_path
        if resolver.get_placeholder()[0] == "__ref_ph"
    }


def search_algorithm_of_run() -> Any:
    """None if no `tune.run` is under way."""
    return next((frame.f_locals.get("search_alg") for frame in ray_frames("run")), None)


def was_given_a_searcher() -> bool:
    """`tune.run` replaces None by a random sampler, so there the user's own shows only by its cap."""
    tuner = next((frame.f_locals.get("self") for frame in ray_frames("fit")), None)
    if tune_config := getattr(tuner, "_tune_config", None):
        return bool(tune_config.search_alg)
    variables: Mapping[str, Any] = next((frame.f_locals for frame in ray_frames("run")), {})
    own_cap = getattr(variables.get("search_alg"), "max_concurrent", 0)
    return own_cap != (variables.get("max_concurrent_trials") or 0)


def is_loading_snapshot() -> bool:
    """Whether the caller is inside `TuneController.resume`."""
    return next(ray_frames("resume"), None) is not None
