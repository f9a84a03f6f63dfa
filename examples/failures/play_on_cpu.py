"""Train on a GPU with helper actors, then play on a CPU without Ray.

    python play_on_cpu.py            trains, and prints the checkpoint's path
    python play_on_cpu.py CHECKPOINT plays

The helpers end with their trial, so there is no `cleanup` to write and no traceback at exit.
"""

import sys

import torch
from torch import nn

import tune_resume


def make_policy():
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))


def train(**options):
    import ray
    from ray import tune

    @ray.remote
    class Simulator:
        def __init__(self):
            self.rng = torch.Generator().manual_seed(0)

        def positions(self):
            return torch.rand(64, 2, generator=self.rng)

    class Train(tune_resume.ResumableTrainable):
        def setup(self, config):
            self.device = "cuda" if torch.cuda.is_available() else "cpu"
            self.policy, self.simulator = make_policy().to(self.device), Simulator.remote()
            self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.05)

        def step(self):
            x = ray.get(self.simulator.positions.remote()).to(self.device)
            self.optimizer.zero_grad()
            (loss := (self.policy(x) - x.sum(1, keepdim=True)).pow(2).mean()).backward()
            self.optimizer.step()
            return {"loss": loss.item(), "move": self.policy(torch.ones(2, device=self.device)).item()}

    resources = {"cpu": 1, "gpu": int(torch.cuda.is_available())}
    stop = {"training_iteration": 30}
    return tune.run(
        Train, stop=stop, resources_per_trial=resources, checkpoint_at_end=True, **options
    ).trials[0]


def play(checkpoint):
    tune_resume.load(checkpoint, policy=(policy := make_policy()))
    return policy(torch.ones(2)).item()


if __name__ == "__main__":
    print(play(sys.argv[1]) if sys.argv[1:] else train().checkpoint.path)
