"""The 40 programs, each with its label. Listing them imports none, since torch is slow to import."""

import importlib
from dataclasses import dataclass

from ray import tune

from benchmarks.resume_check.programs.common import classification

CONFIG = {"lr": 0.01}


@dataclass(frozen=True)
class Program:
    module: str
    name: str
    description: str

    def trainable(self):
        found = getattr(importlib.import_module(f"{__package__}.programs.{self.module}"), self.name)
        return tune.with_parameters(found, data=classification()) if self.name == "shared_data" else found


LOSE_STATE = [
    Program("lose_numpy", "ForgetsNormalizer", "A running normalizer is not saved"),
    Program("lose_numpy", "forgets_replay_buffer", "A replay buffer is not saved"),
    Program("lose_numpy", "never_reads_checkpoint", "Checkpoints are reported and never read"),
    Program("lose_numpy", "repeats_an_epoch", "The saved epoch is off by one"),
    Program("lose_numpy", "saves_half_precision", "Weights are saved as float16, beside timings"),
    Program("lose_numpy", "forgets_momentum_in_noise", "A momentum of 0.1 is not saved, under 1e-7 noise"),
    Program("lose_numpy", "ModuleGlobal", "A warm-up counts in a module's global"),
    Program("lose_numpy", "Closure", "Adagrad's sums are in a closure"),
    Program("lose_numpy", "ClassAttribute", "A temperature is a class attribute"),
    Program("lose_numpy", "CGenerator", "Batches come from C's `rand`"),
    Program("lose_numpy", "EnvironmentNotSaved", "`not_saved` names an environment in mid-episode"),
    Program("lose_numpy", "local_learning_rate", "A learning rate decays in a local variable"),
    Program("lose_torch", "forgets_adam", "Adam is not saved"),
    Program("lose_torch", "forgets_step_schedule", "`StepLR` is not saved, and first acts after epoch 5"),
    Program("lose_torch", "redraws_split", "An unseeded `random_split` is drawn at each start"),
    Program("lose_torch", "ForgetsCosineSchedule", "A cosine schedule is not saved"),
    Program("lose_torch", "ForgetsEma", "An average of the weights is not saved"),
    Program("lose_torch", "ForgetsGenerator", "torch's generator is seeded and not saved"),
    Program("lose_torch", "untracked_optimizer", "The optimizer is not tracked"),
    Program("with_lightning", "lightning_restarts", "Ray's Lightning callback, with no `ckpt_path`"),
]
KEEP_STATE = [
    Program("keep_numpy", "odd_timings", "Rounded timings under odd names; a slow first epoch"),
    Program("keep_numpy", "TimingsOnSelf", "Clocks, meters and lap times on `self`"),
    Program("keep_numpy", "ProcessIds", "Process and thread ids, and the host's name"),
    Program("keep_numpy", "memory_use", "Memory use"),
    Program("keep_numpy", "RunIdAndScratchFolder", "A run id and a temporary folder from `setup`"),
    Program("keep_numpy", "rounding_noise_in_loop", "1e-7 noise, which float32 often rounds away"),
    Program("keep_numpy", "coarse_accuracy", "Unseeded batches, and an accuracy on 20 rows"),
    Program("keep_numpy", "Diverges", "NaN, infinity and None"),
    Program("keep_numpy", "shared_data", "`tune.with_parameters`, and a pickled scikit-learn model"),
    Program("keep_numpy", "WarmCache", "Caches on `self` and in the module"),
    Program("keep_numpy", "checkpoints_every_third_epoch", "A checkpoint at every third epoch"),
    Program("keep_numpy", "ChildActor", "A child actor draws the batches"),
    Program("keep_numpy", "HistoryForPlots", "An unsaved list of losses that training never reads"),
    Program("keep_numpy", "GrowingForest", "A random forest that grows, on two threads"),
    Program("keep_torch", "FullRecipe", "A random split, batch norm, dropout and a schedule"),
    Program("keep_torch", "NoisyGradients", "1e-7 noise in Adam's gradients"),
    Program("keep_torch", "array_metrics", "A complete checkpoint with the generator; arrays as metrics"),
    Program("keep_torch", "TensorMetrics", "A tensor with its graph, as a metric and on `self`"),
    Program("keep_torch", "loop_with_throughput", "Throughput, time left and time since the start"),
    Program("with_lightning", "lightning_with_loop", "Lightning's checkpoint, committed through `Loop`"),
]
PROGRAMS = LOSE_STATE + KEEP_STATE
