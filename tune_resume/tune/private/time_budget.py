"""Takes `time_budget_s` over from Ray, which would end every trial for good, without a save."""

from datetime import timedelta
from typing import Any

from ray.tune.stopper import CombinedStopper, NoopStopper, TimeoutStopper

from tune_resume.tune.private import names
from tune_resume.tune.private.run_arguments import run_variables


def take_over(tune_controller: Any) -> float | None:
    """Returns the budget in seconds. None if there is none, or if this Ray must be left to apply it."""
    budget = run_variables()["experiments"][0].public_spec.get("time_budget_s")
    needed = [entry for entry in names.DRIVER_NAMES if entry.why == names.PAUSE_AT_BUDGET]
    if not budget or not all(map(names.is_present, needed)):
        return None
    # Ray's is alone, or comes after the user's. After a resume it is the snapshot's, and may be gone.
    stopper = tune_controller._stopper
    if isinstance(stopper, TimeoutStopper):
        tune_controller._stopper = NoopStopper()
    elif isinstance(stopper, CombinedStopper) and isinstance(stopper._stoppers[-1], TimeoutStopper):
        tune_controller._stopper = CombinedStopper(*stopper._stoppers[:-1], NoopStopper())
    return budget.total_seconds() if isinstance(budget, timedelta) else float(budget)


def use_todays_stopper(tune_controller: Any) -> None:
    """In place of the one that Ray has restored from its snapshot."""
    tune_controller._stopper = run_variables()["experiments"][0].stopper or NoopStopper()
    take_over(tune_controller)


def end_loop() -> None:
    """As after Ctrl-C, `tune.run` then takes a snapshot, leaves the trials as they are, and returns."""
    run_variables()["experiment_interrupted_event"].set()
