"""The transformers program on several ranks. As a script, it takes its config as JSON."""

import json
import os
import sys

import torch
from torch.distributed.launcher import LaunchConfig, elastic_launch
from transformers import Trainer, TrainerCallback

from tests.frameworks.programs.ranks import keep_value, mark_ranks_step
from tests.frameworks.programs.with_transformers import (
    ROWS,
    SCORES,
    Stream,
    mask_at_random,
    new_arguments,
    new_model,
)
from tune_resume.integrations.transformers import ResumeCallback


class MarkSteps(TrainerCallback):
    def __init__(self, config):
        self.config = config

    def on_step_begin(self, args, state, control, **kwargs):
        mark_ranks_step(self.config, args.process_index, state.global_step)
        torch.rand(args.process_index + 1)  # so that the ranks' generators differ


def on_each_rank(config):
    resume = ResumeCallback(config["folder"])
    options = {
        "output_dir": os.path.join(config["records"], "output"),
        "per_device_train_batch_size": 2,  # 4 steps an epoch, on two ranks
        "per_device_eval_batch_size": 2,
        "ddp_backend": "gloo",
        **config.get("arguments", {}),
    }

    def metrics(predictions):
        return {"score": SCORES.get(trainer.state.global_step, 2.0), "rows": len(predictions.label_ids)}

    trainer = Trainer(
        new_model(),
        new_arguments({**config, "arguments": options}),
        data_collator=mask_at_random,
        train_dataset=Stream() if config.get("stream") else ROWS,
        eval_dataset=ROWS[:7],
        compute_metrics=metrics,
        callbacks=[resume, MarkSteps(config)],
    )
    trainer.train(resume_from_checkpoint=resume.checkpoint)
    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry]
    value = {
        "weights": trainer.model.state_dict(),
        "evaluations": [(entry["eval_loss"], entry["eval_rows"]) for entry in evaluations],
        "next_random_number": torch.rand(()),
    }
    keep_value(config, trainer.args.process_index, value)


def train(config):
    """What `torchrun` does, but with forked ranks, which need not import transformers again."""
    launch = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=config["ranks"],
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        run_id="test",
        max_restarts=0,
        start_method="fork",
    )
    elastic_launch(launch, on_each_rank)(config)


if __name__ == "__main__":
    on_each_rank(json.loads(sys.argv[1]))
