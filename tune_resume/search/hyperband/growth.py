"""Resuming a HyperBand search with other arguments: what the journal decides, and a higher `max_t`."""

from dataclasses import replace

from tune_resume.errors import CannotResume
from tune_resume.log import logger
from tune_resume.search.commands import RaiseStop
from tune_resume.search.context import SearchContext
from tune_resume.search.hyperband.state import HyperBandState, Settings
from tune_resume.search.journal_events import Extended


def settings_to_resume_with(asked: Settings, stored: Settings) -> Settings:
    """Today's arguments, with the stored value for each that may be left out or may differ."""
    matters = asked.parallelism is not None and stored.seed is not None
    # A stored search goes on with the model or without, as it began. Format 1 does not name its sampler.
    keeps_sampler = stored.sampler is None or {asked.sampler, stored.sampler} <= {"bohb", "random"}
    return replace(
        asked,
        max_t=stored.max_t,
        parallelism=asked.parallelism if matters else stored.parallelism,
        sampler=stored.sampler if keeps_sampler else asked.sampler,
        searcher_space=stored.searcher_space and (asked.searcher_space or stored.searcher_space),
    )


def follow_max_t(state: HyperBandState, search: SearchContext, max_t: int, stop_at: float | None) -> None:
    """`stop_at` is the value of `time_attr` in today's `stop=`."""
    experiment, time_attr = search.options.experiment, state.settings.time_attr
    if max_t in state.former_max_ts:  # as in `tuner.pkl`
        logger.info("max_t was raised from %d to %d, and stays so.", max_t, state.max_t)
    elif max_t != state.max_t:
        if problem := _why_not(state, max_t, stop_at):
            raise CannotResume(
                f"{experiment} has max_t={state.max_t}, which cannot become {max_t}: {problem}. Nothing was "
                "changed. Resume with one that works, or start a new search under another name."
            )
        logger.info("max_t is raised from %d to %d, so the finalists go on.", state.max_t, max_t)
        state.record(Extended(max_t))
    if state.former_max_ts:
        search.emit(RaiseStop(time_attr, state.max_t, takes_todays_stopper=max_t == state.max_t))


def _why_not(state: HyperBandState, max_t: int, stop_at: float | None) -> str | None:
    if not state.settings.stop_last_trials:
        return f"with stop_last_trials=False the finalists train on anyway, and only {state.max_t} works"
    if max_t < state.max_t:
        return f"it can only be raised, to any whole number above {state.max_t}"
    if stop_at is not None and stop_at < max_t:
        return f"stop= ends trials at {state.settings.time_attr}={stop_at:g}, so raise that to {max_t} too"
    return None
