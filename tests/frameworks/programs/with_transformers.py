"""A transformers program whose features the config turns on. A step is one optimizer step."""

import json
import os
import tempfile
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, which would take seconds in each forked process
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import IterableDataset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

import tune_resume
from tests.frameworks.harness import mark_step
from tune_resume.integrations.transformers import ResumeCallback

ROWS = [{"input_ids": [n % 9, n % 5, n % 2, n % 7], "labels": n % 2} for n in range(28)]  # 4 steps an epoch
transformers.BertForSequenceClassification  # noqa: B018 - imported on first use, so do that before the fork
SCORES = {2: 3.0, 4: 1.0}  # by step: the fourth is the best


class Stream(IterableDataset):
    def __iter__(self):
        for index in torch.randperm(len(ROWS)).tolist():
            yield ROWS[index]


def mask_at_random(rows):
    """As the collator for masked language models does."""
    batch = transformers.default_data_collator(rows)
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = 0
    return batch


def new_model(vocabulary=9):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=vocabulary, **sizes))


class MarkSteps(TrainerCallback):
    def __init__(self, config):
        self.config = config

    def on_epoch_begin(self, args, state, control, **kwargs):
        torch.rand(())

    def on_step_begin(self, args, state, control, **kwargs):
        mark_step(self.config, state.global_step)

    def on_train_end(self, args, state, control, **kwargs):
        mark_step(self.config, -1)


def new_arguments(config):
    options = {
        "output_dir": tempfile.mkdtemp(dir=config["records"]),  # a new one at each start
        "num_train_epochs": 3,
        "learning_rate": config.get("lr", 0.02),
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return TrainingArguments(**options | config.get("arguments", {}))


def train(config):
    model = new_model(20_000) if config.get("base_first") else None
    resume = ResumeCallback(config["folder"])
    if config.get("lora"):
        lora = LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1)
        model = get_peft_model(model or new_model(20_000), lora)
    callbacks = [resume, MarkSteps(config)]
    if config.get("patience"):
        callbacks.append(EarlyStoppingCallback(config["patience"]))
    trainer = Trainer(
        model or new_model(),
        new_arguments(config),
        data_collator=mask_at_random,
        train_dataset=Stream() if config.get("stream") else ROWS,
        eval_dataset=ROWS[:8],
        compute_metrics=lambda _: {"score": SCORES.get(trainer.state.global_step, 2.0)},
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=resume.checkpoint)
    best = trainer.state.best_model_checkpoint
    return {
        "weights": trainer.model.state_dict(),
        "eval_losses": [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry],
        "steps": trainer.state.global_step,
        "best": best and os.path.isdir(best) and os.path.relpath(best, trainer.args.output_dir),
    }


def search_trainer(config, resume):
    return Trainer(
        model_init=lambda: new_model(),
        args=new_arguments(config),
        data_collator=mask_at_random,
        train_dataset=ROWS,
        eval_dataset=ROWS[:8],
        callbacks=[resume, MarkSteps(config)],
    )


def losses_without_tune(config):
    trainer = search_trainer(config, ResumeCallback(config["folder"]))
    trainer.train()
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def hyperparameter_search(config, address, rates):
    import ray
    from ray import tune

    ray.init(address=address)
    try:
        best = search_trainer(config, ResumeCallback()).hyperparameter_search(
            lambda _: {"learning_rate": tune.grid_search(rates)},
            n_trials=1,
            backend="ray",
            scheduler=tune_resume.SafeBOHB(max_t=3, metric="objective", mode="min"),
            storage_path=config["records"],
            name="search",
            max_concurrent_trials=1,
            reuse_actors=True,
            max_failures=1,
            verbose=0,
        )
    finally:
        ray.shutdown()
    objectives = {}
    for trial in best.run_summary.trials:
        results = map(json.loads, Path(trial.path, "result.json").read_text().splitlines())
        by_iteration = {result["training_iteration"]: result["objective"] for result in results}
        objectives[trial.config["learning_rate"]] = list(by_iteration.values())
    return objectives


def add_callback_late(config):
    trainer = Trainer(new_model(), new_arguments(config), train_dataset=ROWS, eval_dataset=ROWS)
    trainer.add_callback(ResumeCallback(config["folder"]))
    trainer.train()


def trainable(config):
    train(config)


def load(checkpoint):
    tune_resume.load(checkpoint, model=new_model())
