"""The table of Ray's private names against the source that uses them, and against the installed Ray."""

import ast
import functools
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.train._internal.storage import StorageContext
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, HyperBandForBOHB, PopulationBasedTraining
from ray.tune.search import bohb  # noqa: F401 - its name is checked only once it is imported

import tune_resume
from tests.compat.missing_names import hide
from tune_resume import SafeBOHB, SafeScheduler, UnsupportedVersion
from tune_resume.search.hyperband.shapes import bracket_specs
from tune_resume.tune.private import names
from tune_resume.tune.private.schedulers import arguments_of

PACKAGE = Path(tune_resume.__file__).parent
REQUIRED = [entry for entry in names.ALL_NAMES if entry.required]
OPTIONAL = [entry for entry in names.ALL_NAMES if not entry.required]


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(names, "_warned", set())


def is_private(name):
    return name.startswith("_") and name != "_" and (not name.endswith("__") or name.startswith("__ray"))


def foreign_names(path):
    """Private attributes that a file uses on objects that it does not define, and private imports."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "os", "sys"):
                used.add(node.attr)
            elif isinstance(node.ctx, ast.Store):
                own.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ray":
            used |= {a.name for a in node.names if is_private(a.name) or "._" in node.module}
    return used, own


def test_at_most_41_are_required_and_this_ray_has_them_all():
    assert len(REQUIRED) <= 41
    assert [str(entry) for entry in names.ALL_NAMES if not names.is_present(entry)] == []


def test_the_table_lists_exactly_the_names_in_use():
    listed, text = {entry.name for entry in names.ALL_NAMES}, ""
    for path in (PACKAGE / "tune/private").glob("*.py"):
        used, own = foreign_names(path)
        nodes = list(ast.walk(ast.parse(path.read_text())))
        on_self = {n.attr for n in nodes if isinstance(n, ast.Attribute) and is_private(n.attr)} - own
        assert (used | on_self) - listed == set(), path
        text += path.read_text() if path.name != "names.py" else ""
    assert [name for name in listed if name not in text] == []


def test_no_other_module_that_sees_ray_uses_a_private_name():
    for path in [*PACKAGE.glob("tune/**/*.py"), *PACKAGE.glob("testing/*.py")]:
        if path.parent.name != "private":
            used, own = foreign_names(path)
            assert used - own == set(), path


@pytest.mark.parametrize("entry", REQUIRED, ids=str)
def test_a_missing_required_name_is_an_error_that_names_it(entry, monkeypatch):
    monkeypatch.setattr(names, "names_of", hide([entry]))
    with pytest.raises(UnsupportedVersion, match=rf"{entry}\. Nothing was started"):
        names.check(names.ALL_NAMES)


@pytest.mark.parametrize("entry", OPTIONAL, ids=str)
def test_a_missing_optional_name_gives_one_warning(entry, monkeypatch, caplog):
    monkeypatch.setattr(names, "names_of", hide([entry]))
    for _ in range(2):
        names.check(names.ALL_NAMES)
    assert len(caplog.records) == 1 and f"lacks {entry}, which" in caplog.text


def test_a_name_is_found_in_the_code_of_its_owner_and_a_renamed_one_is_not():
    assert names.has(names.TRAINABLE, "_iteration") and not names.has(names.TRAINABLE, "_iterations")
    assert not names.has("ray.tune.moved:Trainable", "_iteration")


def test_a_wrapped_tune_run_raises_no_alarm(monkeypatch):
    monkeypatch.setattr(tune, "run", functools.partial(tune.run, verbose=0))
    monkeypatch.setattr(names, "names_of", names.names_of.__wrapped__)  # without its cache
    assert all(map(names.is_present, names.ALL_NAMES))


def test_a_wrapped_scheduler_gets_as_much_of_the_search_as_its_signature_takes():
    class Named(FIFOScheduler):
        def set_search_properties(self, metric, mode, num_samples=None):
            return num_samples == 7

    class Older(FIFOScheduler):
        def set_search_properties(self, metric, mode):
            return True

    for inner in (Named(), Older()):
        assert SafeScheduler(inner).set_search_properties("loss", "min", num_samples=7)


def test_the_check_runs_when_the_first_trial_is_added(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")  # or the controller starts a cluster
    controller = TuneController(storage=StorageContext(tmp_path, "exp"))
    monkeypatch.setattr(names, "names_of", hide([e for e in REQUIRED if e.name == "_resetting_trials"]))
    with pytest.raises(UnsupportedVersion, match=r"TuneController\._resetting_trials\. Nothing was started"):
        SafeBOHB(metric="loss", mode="min").on_trial_add(controller, Trial("", stub=True))


def test_an_untested_newer_ray_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(ray, "__version__", "9.0.0")
    for _ in range(2):
        names.warn_if_untested()
    assert caplog.text.count("Ray 9.0.0 is newer than the newest tested one") == 1


def test_the_arguments_of_rays_schedulers_can_be_told_apart():
    def pbt(upper):
        return PopulationBasedTraining(hyperparam_mutations={"lr": tune.uniform(0, upper), "f": lambda: 1})

    assert arguments_of(pbt(1)) == arguments_of(pbt(1)) != arguments_of(pbt(2))
    assert arguments_of(ASHAScheduler()) != arguments_of(ASHAScheduler(grace_period=2))


@pytest.mark.parametrize("factor", [2, 2.5, 3, 4])
def test_brackets_start_with_as_many_trials_as_rays_do(factor):
    for max_t in range(1, 300):
        rays = HyperBandForBOHB(max_t=max_t, reduction_factor=factor)
        for spec in bracket_specs(max_t, factor, widest_first=True):
            assert spec.sizes[0] == rays._get_n0(len(spec.sizes) - 1)
