"""`resumable`: an RLlib algorithm whose own checkpoints are committed, hashed and verified."""

from typing import Any

from ray.rllib.algorithms import Algorithm
from ray.tune.registry import get_trainable_cls

from tune_resume.tune.private import worker
from tune_resume.tune.worker.trainable import ResumableTrainable

__all__ = ["resumable"]


class _AlgorithmTrainable(ResumableTrainable):
    """It holds the algorithm instead of deriving from it, so that a checkpoint names RLlib's own class."""

    algorithm_class: Any
    not_saved = ("algorithm",)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return cls.algorithm_class.default_resource_request(config)

    def setup(self, config: dict[str, Any]) -> None:
        self.algorithm = self.algorithm_class(config=config, storage=worker.storage_of(self))

    def step(self) -> dict[str, Any]:
        result: dict[str, Any] = self.algorithm.train()
        del result["training_iteration"]  # the checkpoint's manifest holds the count
        return result

    def save_checkpoint(self, checkpoint_dir: str) -> Any:
        return self.algorithm.save_checkpoint(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.algorithm.load_checkpoint(checkpoint)

    def cleanup(self) -> None:
        if algorithm := vars(self).get("algorithm"):  # not there if `setup` failed
            algorithm.stop()


def resumable(algorithm: str | type[Algorithm]) -> type[ResumableTrainable]:
    """Make a trainable that runs an RLlib algorithm. Give it to Tune in place of the algorithm.

    RLlib writes its checkpoint as usual, and `Algorithm.from_checkpoint` opens it. The checkpoint is
    committed in one step and verified before it is loaded, and a damaged one leads to the one before.
    RLlib does not save its environments or replay buffers, so a resumed trial's numbers differ.

    Args:
        algorithm: A subclass of `Algorithm`, such as `PPO`, or its registered name, such as `"PPO"`.

    Returns:
        A `ResumableTrainable` with the algorithm's name, config and resources.

    Raises:
        TypeError: `algorithm` is not one of RLlib's algorithm classes, or the name of one.
        ray.tune.TuneError: Nothing is registered under that name.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPO
        >>> resumable(PPO).__name__
        'PPO'
    """
    found = get_trainable_cls(algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise TypeError(
            f"resumable got {algorithm!r:.60}, which is not an RLlib algorithm's class or name. "
            "Pass one such as PPO, and give its config to Tune as param_space."
        )
    return type(found.__name__, (_AlgorithmTrainable,), {"algorithm_class": found})
