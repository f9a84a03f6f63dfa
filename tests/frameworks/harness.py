"""Kills a training program for real, resumes it in new processes, and compares it with an unbroken run.

A program is a function `train(config)` in `programs/`, named as "tests.frameworks.programs.x:train", so that
pytest's own process imports no framework. It keeps its checkpoints in `config["folder"]`, calls
`mark_step(config, step)` in each step, and returns what must be equal, such as its weights. For a search it
may also be a trainable class.
"""

import json
import os
import signal
from collections import Counter
from pathlib import Path

from tests.frameworks.processes import call, find, run
from tune_resume.search.journal import read_journal
from tune_resume.storage.path import StoragePath


def mark_step(config, step):
    """Count the step, and die by SIGKILL if the test asked for that here. Each kill fires once."""
    if os.environ.get("TUNE_RESUME_CHECK"):
        return
    records = Path(config["records"])
    with (records / "steps").open("a") as file:
        file.write(f"{config.get('trial', 0)} {step}\n")
    if step in json.loads((records / "kill_at").read_text()) and not (records / f"killed-{step}").exists():
        (records / f"killed-{step}").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def new_config(folder, kill_at=(), **settings):
    """The config of one run, whose files all go under `folder`."""
    folder.mkdir(parents=True)
    (folder / "steps").touch()
    (folder / "kill_at").write_text(json.dumps(list(kill_at)))
    return {"folder": str(folder / "run"), "records": str(folder), "seed": 0, **settings}


def steps_taken(config):
    """How often each (trial, step) was begun."""
    lines = Path(config["records"], "steps").read_text().splitlines()
    return Counter(tuple(map(int, line.split())) for line in lines)


def assert_script_resumes_exactly(program, tmp_path, *, kill_at, repeated, **settings):
    """Run it unbroken, then with a kill at each step of `kill_at`. Returns the killed run's config and value.

    `repeated` lists the steps that must run twice. `settings` go into the config.
    """
    unbroken = new_config(tmp_path / "unbroken", **settings)
    expected = call(program, unbroken)
    assert expected, "The program must return something to compare."

    killed = new_config(tmp_path / "killed", kill_at, **settings)
    for step in kill_at:
        outcome = run(program, killed)
        assert outcome.exit_code == -signal.SIGKILL, outcome.output[-6000:]
        assert Path(killed["records"], f"killed-{step}").exists()
    value = call(program, killed)

    assert value == expected
    assert steps_taken(killed) == steps_taken(unbroken) + Counter((0, step) for step in repeated)
    return killed, value


def assert_search_resumes_exactly(
    program, tmp_path, cluster, *, kill_at, repeated, metric="loss", rates=(0.1, 0.03, 0.01), **settings
):
    """Search three values of `config["lr"]` under `SafeBOHB(max_t=3)`, with a worker killed at `kill_at`.

    Choose a step of the second or third iteration, which only the winner reaches. Every `metric` that a
    trial reports must equal that of an undisturbed run, and the search's own resume check must pass.
    Returns the winner's last checkpoint.
    """
    module = program.partition(":")[0]
    unbroken = new_config(tmp_path / "unbroken", **settings)
    killed = new_config(tmp_path / "killed", [kill_at], **settings)
    arguments = (program, cluster.address, metric, list(rates))
    expected = call(f"{__name__}:_search", *arguments, unbroken, False, preload=module)
    trials = call(f"{__name__}:_search", *arguments, killed, True, preload=module)

    assert Path(killed["records"], f"killed-{kill_at}").exists()
    assert sorted(len(trial["values"]) for trial in trials) == [1, 1, 3]
    for trial, undisturbed in zip(trials, expected, strict=True):
        assert trial["values"] == undisturbed["values"][: len(trial["values"])]
    taken = steps_taken(killed)
    assert sorted(step for _, step in (taken - Counter(set(taken))).elements()) == sorted(repeated)
    journal = read_journal(StoragePath.at(Path(killed["records"], "search")))
    [verdict] = [record for record in journal.records if record["kind"] == "checked"]
    assert verdict["outcome"] == "verified", verdict["message"]
    return max(trials, key=lambda trial: len(trial["values"]))["checkpoint"]


def verdict_of(experiment):
    """The journal's record of what the search's own check found."""
    records = read_journal(StoragePath.at(experiment)).records
    [verdict] = [record for record in records if record["kind"] == "checked"]
    return verdict


def _search(program, address, metric, rates, config, is_scheduled):
    """The driver. Without the scheduler, each trial runs its three iterations with no pause."""
    import ray
    from ray import tune

    from tune_resume import SafeBOHB

    ray.init(address=address)
    try:
        analysis = tune.run(
            find(program),
            config={
                **config,
                "trial": tune.grid_search(list(range(len(rates)))),
                "lr": tune.sample_from(lambda config: rates[config["trial"]]),
            },
            metric=metric,
            mode="min",
            scheduler=SafeBOHB(max_t=3) if is_scheduled else None,
            stop=None if is_scheduled else {"training_iteration": 3},
            storage_path=config["records"],
            name="search",
            max_concurrent_trials=1,  # each further worker would import the framework again
            reuse_actors=True,
            max_failures=1 if is_scheduled else 0,
            verbose=0,
        )
    finally:
        ray.shutdown()
    trials = sorted(analysis.trials, key=lambda trial: trial.config["trial"])
    return [
        {"values": _reported_values(trial, metric), "checkpoint": trial.checkpoint and trial.checkpoint.path}
        for trial in trials
    ]


def _reported_values(trial, metric):
    by_iteration = {}
    for line in Path(trial.path, "result.json").read_text().splitlines():
        result = json.loads(line)
        first = by_iteration.setdefault(result["training_iteration"], result[metric])
        assert first == result[metric], "An iteration was reported twice, with different values."
    return [by_iteration[iteration] for iteration in sorted(by_iteration)]
