import json
from pathlib import Path

import ray
from ray import tune
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.ppo import PPO, PPOConfig

from tests.frameworks.harness import mark_step
from tune_resume import CheckpointDamaged, SafeBOHB
from tune_resume.integrations.rllib import resumable

METRIC = "env_runners/episode_return_mean"
STEPS_PER_ITERATION = 128
WEIGHTS = "learner_group/learner/rl_module/default_policy/module_state.pkl"


def ppo_config(env_runners=0):
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=env_runners)
        .training(train_batch_size_per_learner=STEPS_PER_ITERATION, minibatch_size=64, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=0)
    )


def weights_of(algorithm):
    return algorithm.learner_group.get_weights()["default_policy"]


def damage(checkpoint):
    path = Path(checkpoint, WEIGHTS)
    path.write_bytes(path.read_bytes()[:-100])


def by_hand(address, folder):
    """Save, restore, open with RLlib alone, and refuse a damaged checkpoint."""
    ray.init(address=address)  # or RLlib would start a cluster of its own
    first, second = resumable(PPO)(ppo_config().to_dict()), resumable("PPO")(ppo_config().to_dict())
    first.train()
    first.save(folder)
    second.restore(folder)
    opened = Algorithm.from_checkpoint(folder)
    found = {"weights": [weights_of(each) for each in (first.algorithm, second.algorithm, opened)]}
    found["weights"] = [{name: array.copy() for name, array in each.items()} for each in found["weights"]]
    found["opened as"] = type(opened) is PPO
    result = second.train()
    found["next"] = result["training_iteration"], result["num_env_steps_sampled_lifetime"]
    damage(folder)
    try:
        second.restore(folder)
    except CheckpointDamaged as error:
        found["damaged"] = str(error)
    try:
        resumable(ppo_config())
    except TypeError as error:
        found["bad argument"] = str(error)
    ray.shutdown()
    return found


def search(address, config, env_runners):
    """The worker dies in iterations 3 and 4. Before the second death, the newest checkpoint is cut short."""

    def on_train_result(*, algorithm, **_):
        step = algorithm.iteration
        if step == 4 and not Path(config["records"], "killed-4").exists():
            trial = Path(config["records"], "search", Path(algorithm.logdir).name)
            damage(max(trial.glob("checkpoint_*")))
        mark_step(config, step)

    ray.init(address=address)
    try:
        results = tune.Tuner(
            resumable(PPO),
            param_space=ppo_config(env_runners)
            .training(lr=tune.grid_search([0.01]))
            .callbacks(on_train_result=on_train_result),
            tune_config=tune.TuneConfig(metric=METRIC, mode="max", scheduler=SafeBOHB(max_t=5)),
            run_config=tune.RunConfig(
                name="search",
                storage_path=config["records"],
                failure_config=tune.FailureConfig(max_failures=2),
                checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
                verbose=0,
            ),
        ).fit()
    finally:
        ray.shutdown()
    assert not results.errors
    best = results.get_best_result()
    rows = map(json.loads, Path(best.path, "result.json").read_text().splitlines())
    keys = ("training_iteration", "num_env_steps_sampled_lifetime", "trial_id")
    return [{key: row[key] for key in keys} for row in rows]
