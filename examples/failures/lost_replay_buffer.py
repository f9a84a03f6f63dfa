"""Reinforcement learning whose optimizer and replay buffer live in other Ray actors.

Actors held on `self` are saved and restored with the trial, on a timer, so a crash costs minutes.
"""

import random
from collections import deque

import numpy as np
import ray
from ray import tune

from tune_resume import ResumableTrainable

LENGTH = 8  # of a corridor with a reward at its right end


@ray.remote
class Buffer:
    def __init__(self):
        self.transitions, self.rng = deque(maxlen=10_000), random.Random(0)

    def add_and_sample(self, transitions):
        self.transitions.extend(transitions)
        return self.rng.choices(self.transitions, k=256)


@ray.remote
class Learner:
    """Q-learning with Adam."""

    def __init__(self, lr):
        self.lr, self.steps = lr, 0
        self.q, self.mean, self.square = np.zeros((3, LENGTH, 2))

    def learn(self, batch):
        state, action, reward, after = map(np.array, zip(*batch, strict=True))
        error = self.q[state, action] - reward - 0.9 * (1 - reward) * self.q[after].max(1)
        np.add.at(gradient := np.zeros_like(self.q), (state, action), error)
        self.steps += 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += 0.001 * (gradient**2 - self.square)
        scale = np.sqrt(self.square / (1 - 0.999**self.steps)) + 1e-8
        self.q -= self.lr * self.mean / (1 - 0.9**self.steps) / scale
        return self.q, float(np.mean(error**2))


class Agent(ResumableTrainable):
    save_every_s = 60  # five minutes by default

    def setup(self, config):
        self.buffer, self.learner = Buffer.remote(), Learner.remote(config["lr"])
        self.q, self.state = np.zeros((LENGTH, 2)), 0

    def step(self):
        played = []
        for _ in range(200):
            action = random.randrange(2) if random.random() < 0.9 else int(self.q[self.state].argmax())
            after = max(0, self.state + 2 * action - 1)
            played.append((self.state, action, float(after == LENGTH - 1), after))
            self.state = after % (LENGTH - 1)
        self.q, error = ray.get(self.learner.learn.remote(self.buffer.add_and_sample.remote(played)))
        return {"error": error, "value": float(self.q[0].max())}


if __name__ == "__main__":
    analysis = tune.run(Agent, config={"lr": 0.05}, stop={"training_iteration": 50}, max_failures=3)
    print("The start is worth", analysis.trials[0].last_result["value"])
