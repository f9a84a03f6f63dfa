"""`fit`, which runs a Ray Train trainer as a Tune trial that can be paused and resumed exactly."""

from typing import Any

from tune_resume.tune.worker.train_run import fit_in_trial


def fit(trainer: Any) -> None:
    """Call it in a Tune function, in place of `trainer.fit()` with a `TuneReportCallback`.

    In the trainer's workers, `DistributedLoop()` and `ResumeCallback()` then save in the trial's folder, and
    report rank 0's results to Tune. The workers wait for Tune's decision on each result, and are freed when
    the trial is paused or stopped.

    Args:
        trainer: A `TorchTrainer` of Ray Train V2, which is the default from Ray 2.51 on.

    Raises:
        UnsupportedVersion: The trainer is not one of Ray Train V2.
        CannotResume: This is not a Tune trial.
        ray.train.TrainingFailedError: As from `trainer.fit()`. Tune then retries the trial.

    Example:
        >>> def trial(config):
        ...     scaling = ray.train.ScalingConfig(num_workers=2)
        ...     fit(TorchTrainer(train, train_loop_config=config, scaling_config=scaling))
    """
    fit_in_trial(trainer)
