"""Self-play against a growing pool of rated opponents, and a new run that starts from an old one's policy."""

import copy
import dataclasses
import random
import tempfile

import torch
from torch import nn

from tune_resume import ResumableTrainable

PAYOFF = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]])  # rock, paper, scissors


@dataclasses.dataclass
class Opponent:
    policy: nn.Module
    rating: float


def moves(policy):
    return torch.distributions.Categorical(logits=policy(torch.randn(64, 4)))


class SelfPlay(ResumableTrainable):
    def setup(self, config):
        self.policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.05)
        self.pool, self.rating = [], 1000.0
        if "start" in config:
            self.initialize_from(config["start"], only=["policy"])

    def step(self):
        self.pool.append(Opponent(copy.deepcopy(self.policy), self.rating))
        opponent, mine = random.choice(self.pool), moves(self.policy)
        won = PAYOFF[played := mine.sample(), moves(opponent.policy).sample()]
        self.optimizer.zero_grad()
        (-won * mine.log_prob(played)).mean().backward()
        self.optimizer.step()
        expected = 1 / (1 + 10 ** ((opponent.rating - self.rating) / 400))
        gain = 32 * ((won.mean().item() + 1) / 2 - expected)
        self.rating, opponent.rating = self.rating + gain, opponent.rating - gain
        return {"rating": self.rating, "opponents": len(self.pool)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        first = SelfPlay({})
        for _ in range(10):
            first.train()
        first.save(folder)
        resumed, heir = SelfPlay({}), SelfPlay({"start": folder})
        resumed.restore(folder)
        for name, trial in (("Resumed", resumed), ("Started from its policy", heir)):
            print("{}: iteration {training_iteration}, {opponents} in the pool".format(name, **trial.train()))
