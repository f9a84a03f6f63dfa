"""Bytes on a local disk when nine trials tune a head on a frozen MiniLM and save every step.

Both searches run on real Ray. Each file counts once, however many links it has.
"""

import sys
import tempfile
from pathlib import Path

import ray
import torch
from ray import tune
from transformers import AutoModel, AutoTokenizer

from benchmarks import rows
from tune_resume import ResumableTrainable, load

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["a fine film", "a dull film", "I would see it again", "I left before the end"]
TRIALS, STEPS, LIMIT = 9, 3, 0.1


class Training:
    def setup(self, config):
        self.tokens = dict(
            AutoTokenizer.from_pretrained(config["model"])(TEXTS, padding=True, return_tensors="pt")
        )
        self.body = AutoModel.from_pretrained(config["model"]).requires_grad_(False)
        self.head = torch.nn.Linear(384, 2)
        self.opt = torch.optim.Adam(self.head.parameters(), config["lr"])

    def step(self):
        scores = self.head(self.body(**self.tokens).last_hidden_state.mean(1))
        self.opt.zero_grad()
        (loss := torch.nn.functional.cross_entropy(scores, torch.tensor([1, 0, 1, 0]))).backward()
        self.opt.step()
        return {"loss": loss.item()}


class Ours(Training, ResumableTrainable):
    pass


class Stock(Training, tune.Trainable):
    def save_checkpoint(self, folder):
        torch.save([part.state_dict() for part in (self.body, self.head, self.opt)], f"{folder}/state.pt")

    def reset_config(self, config):
        self.setup(config)
        return True


def search(cls, model, folder):
    config = {"model": model, "lr": tune.loguniform(1e-4, 1e-1)}
    saving = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1), "storage_path": folder}
    stop = {"training_iteration": STEPS}
    analysis = tune.run(
        cls, config=config, num_samples=TRIALS, stop=stop, reuse_actors=True, verbose=0, **saving
    )
    if (count := len(list(Path(folder).glob("*/*/checkpoint_*")))) != TRIALS * STEPS:
        sys.exit(f"{cls.__name__} left {count} checkpoints, not {TRIALS * STEPS}.")
    sizes = {stat.st_ino: stat.st_size for stat in (f.stat() for f in Path(folder).rglob("*") if f.is_file())}
    return sum(sizes.values()), analysis


def main():
    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as folder:
        (body := AutoModel.from_pretrained(MODEL)).save_pretrained(model)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
        stock, _ = search(Stock, model, f"{folder}/stock")
        ours, analysis = search(Ours, model, f"{folder}/ours")
        load(analysis.trials[-1].checkpoint.path, body=(blank := AutoModel.from_config(body.config)))
    ray.shutdown()
    if not all(map(torch.equal, blank.parameters(), body.parameters())):
        sys.exit("The last checkpoint does not hold the frozen model.")
    what = f"Bytes stored by {TRIALS} trials of {STEPS} steps, against stock Ray's"
    rows.at_most(what, ours / stock, LIMIT, f"{ours / 2**20:,.0f} MiB against {stock / 2**20:,.0f} MiB")


if __name__ == "__main__":
    main()
