"""What a program may rely on. Add to it; never take away or change."""

import inspect
import pickle
import re
import subprocess
import sys

import cloudpickle
import pytest

import tune_resume
from tune_resume.cli import main

HALVING = (
    "time_attr='training_iteration', metric=None, mode=None, max_t=81, reduction_factor=3, "
    "stop_last_trials=True, on_restart='restore', *, min_t=None, seed=None, parallelism=None, "
    "verify_resume=True, step_timeout_s=None"
)
SIGNATURES = {
    "SafeBOHB": f"{HALVING}, sampler='bohb'",
    "SafeHyperBand": HALVING,
    "SafeScheduler": "inner, on_restart='restore', *, verify_resume=True, step_timeout_s=None",
    "Loop": (
        "folder=None, *, seed=None, config=None, not_saved=(), allow_missing=(), save_every_s=None, **objects"
    ),
    "DistributedLoop": (
        "folder=None, *, seed=None, config=None, not_saved=(), allow_missing=(), save_every_s=None, **objects"
    ),
    "Loop.track": "self, **objects",
    "Loop.steps": "self, count=None",
    "Loop.report": "self, metrics, folder=None",
    "Loop.restore": "self",
    "Loop.initialize_from": "self, path, only=None",
    "ResumableTrainable.initialize_from": "self, path, only=None",
    "ResumableTrainable.save": "self, checkpoint_dir=None",
    "ResumableTrainable.restore": "self, checkpoint_path",
    "load": "path, *, allow_pickle=False, **objects",
    "batches": "loader",
    "register": "cls, get_state, set_state",
    "check_resume": "cls, config=None, *, steps=3, tolerance=0.0, ignore=()",
}
ERRORS = (
    "CannotResume CheckpointDamaged ResumeDiffers SaveFailed StateMismatch StorageUnavailable "
    "TrialRestarted TuneResumeError UnsavableState UnsupportedVersion"
)
# Where pickles from release 0.1.0 look for each name.
OLD_MODULES = {
    "Loop": "adapters.loop",
    "ResumableTrainable": "adapters.trainable",
    "SafeBOHB": "adapters.hyperband",
    "SafeHyperBand": "adapters.hyperband",
    "SafeScheduler": "adapters.wrapper",
    "check_resume": "adapters.check",
    "load": "state.load",
    **dict.fromkeys(ERRORS.split(), "errors"),
}
OPTIONS = {"not_saved": (), "allow_missing": (), "seed": None, "save_every_s": 300, "actor_timeout_s": 60}
FLAGS = {
    "status": "--json --watch",
    "": "--version",
    "audit": "--metric --mode --quick --json --html",
    "repair": "--apply",
    "gc": "--metric --mode --keep-best --apply",
    "inspect": "",
    "check": "--steps",
}


def test_names():
    assert set(tune_resume.__all__) == {*ERRORS.split(), *(name.partition(".")[0] for name in SIGNATURES)}
    assert {name: getattr(tune_resume.ResumableTrainable, name) for name in OPTIONS} == OPTIONS


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    found = tune_resume
    for part in name.split("."):
        found = getattr(found, part)
    parameters = inspect.signature(found).parameters.values()
    # Ray adds this one to the methods of any class that it has run as an actor.
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "_ray_trace_ctx"]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) == {"--help", *FLAGS[command].split()}


def test_importing_the_package_imports_neither_ray_nor_torch():
    code = "import sys, tune_resume as t; t.Loop, t.batches([1]), t.load, t.register; "
    code += " sys.exit(bool({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.call([sys.executable, "-c", code]) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune_resume.SafeBOHB(max_t=0), "max_t=0; it must be a whole number"),
        (lambda: tune_resume.SafeBOHB(max_t=float("inf")), "max_t=inf"),
        (lambda: tune_resume.SafeBOHB(reduction_factor=1), "reduction_factor=1"),
        (lambda: tune_resume.SafeHyperBand(mode="minimum"), "mode='minimum'"),
        (lambda: tune_resume.SafeBOHB(on_restart="retry"), "on_restart='retry'"),
        (lambda: tune_resume.SafeBOHB(verify_resume="no"), "verify_resume='no'"),
        (lambda: tune_resume.SafeBOHB(step_timeout_s=0), "step_timeout_s=0; it must be seconds above 0"),
        (lambda: tune_resume.SafeBOHB(step_timeout_s="60"), "step_timeout_s='60'"),
        (lambda: tune_resume.SafeScheduler("asha"), "a Tune scheduler"),
        (lambda: tune_resume.SafeScheduler(tune_resume.SafeBOHB()), "alone"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_tab_completion_shows_every_public_name():
    assert set(tune_resume.__all__) <= set(dir(tune_resume))


@pytest.mark.parametrize("name", tune_resume.__all__)
def test_a_new_pickle_names_the_public_path(name):
    for library in (pickle, cloudpickle):
        assert library.dumps(getattr(tune_resume, name), protocol=0).startswith(
            f"ctune_resume\n{name}\n".encode()
        )


@pytest.mark.parametrize(("name", "module"), OLD_MODULES.items())
def test_an_old_pickle_still_finds_its_name(name, module):
    assert pickle.loads(f"ctune_resume.{module}\n{name}\n.".encode()) is getattr(tune_resume, name)
