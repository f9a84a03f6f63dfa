"""Where optimizers and schedulers keep a learning rate. Under a new config, the saved rate is rescaled."""

from typing import Any

from tune_resume.state.format.document import Node

KERAS_RATE = ":lr"


def is_learning_rate(node: Node, label: str) -> bool:
    is_torch_param_group = ".params" in node["parts"]
    return label == KERAS_RATE or (label == ".lr" and is_torch_param_group)


def is_optax_rate(path: str) -> bool:
    """In the state of `optax.inject_hyperparams`. `nnx.Optimizer` wraps each array in a variable."""
    return path.removesuffix("._raw_value").endswith(".learning_rate")


def starting_rate(setup_node: Node, label: str) -> Any:
    """The stored rate after `setup`. A warm-up starts at 0, so a scheduler's base rate is preferred."""
    return setup_node["parts"].get(".initial_lr", setup_node["parts"].get(label))


def is_copy_of_rate(path: str) -> bool:
    """A torch scheduler keeps one, only to report it."""
    return "_last_lr" in path
