"""An actor and two critics in Keras under BOHB, with no save code, or with three hand-written files."""

import os
import sys

os.environ.setdefault("KERAS_BACKEND", "torch")  # the actor's update below uses torch's gradients

import keras
import numpy as np
from ray import tune
from ray.tune.search.bohb import TuneBOHB

from tune_resume import ResumableTrainable, SafeBOHB


def network(lr, activation=None):
    model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1, activation)])
    model.compile(keras.optimizers.Adam(lr), "mse")
    return model


class ActorCritic(ResumableTrainable):
    """One-step episodes, in which the best action is half the state."""

    def setup(self, config):
        self.actor = network(config["lr"], "tanh")
        self.critics = [network(config["lr"]), network(config["lr"])]

    def step(self):
        states = keras.ops.convert_to_tensor(np.random.uniform(-1, 1, (64, 1)), "float32")
        actions = (self.actor(states) + keras.random.normal((64, 1), stddev=0.3)).detach()
        rewards = -((actions - states / 2) ** 2)
        for critic in self.critics:
            critic.train_on_batch(keras.ops.hstack([states, actions]), rewards)
        chosen, weights = keras.ops.hstack([states, self.actor(states)]), self.actor.trainable_weights
        self.actor.zero_grad()
        (-keras.ops.minimum(*(critic(chosen) for critic in self.critics))).mean().backward()
        self.actor.optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"reward": rewards.mean().item()}


class WithOwnFiles(ActorCritic):
    """Returns a prefix, which Ray itself would reject."""

    def models(self):
        return zip(("actor", "critic1", "critic2"), (self.actor, *self.critics), strict=True)

    def save_checkpoint(self, checkpoint_dir):
        for name, model in self.models():
            model.save_weights(f"{checkpoint_dir}/model_{name}.weights.h5")
        return checkpoint_dir + "/model"

    def load_checkpoint(self, prefix):
        for name, model in self.models():
            model.load_weights(f"{prefix}_{name}.weights.h5")


def search(trainable, max_t=9, num_samples=9, **options):
    return tune.run(
        trainable,
        config={"lr": tune.loguniform(1e-3, 1e-1)},
        metric="reward",
        mode="max",
        scheduler=SafeBOHB(max_t=max_t),
        search_alg=TuneBOHB(seed=0),
        num_samples=num_samples,
        max_failures=3,
        reuse_actors=True,
        **options,
    )


if __name__ == "__main__":
    print(search(WithOwnFiles if "--own-files" in sys.argv else ActorCritic).best_config)
