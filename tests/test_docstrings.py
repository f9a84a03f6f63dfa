"""Every public name explains itself, and its examples work."""

import doctest
import inspect
import sys
import types

import pytest

import tune_resume

METHODS = {
    "Loop": "initialize_from report restore steps track",
    "ResumableTrainable": "initialize_from load_checkpoint reset restore save save_checkpoint stop train",
}
NAMES = [*tune_resume.__all__, *(f"{cls}.{method}" for cls in METHODS for method in METHODS[cls].split())]
# These examples may need a cluster, or files that only the reader has.
ONLY_COMPILED = {"SafeBOHB", "SafeHyperBand", "SafeScheduler", "load"}


def find(name):
    found = tune_resume
    for part in name.split("."):
        found = getattr(found, part)
    return found


def examples_of(name, namespace):
    return doctest.DocTestParser().get_doctest(find(name).__doc__, namespace, name, None, 0)


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_has_arguments_errors_and_an_example(name):
    found = find(name)
    text = inspect.cleandoc(found.__doc__)
    if inspect.isclass(found) and issubclass(found, Exception):
        assert "\nArgs:\n" in text
    else:
        assert "\nRaises:\n" in text
        # Ray adds `_ray_trace_ctx` to the methods of any class that it has run as an actor.
        for argument in inspect.signature(found).parameters.keys() - {
            "self",
            "args",
            "kwargs",
            "_ray_trace_ctx",
        }:
            assert f"{argument}:" in text.partition("\nArgs:\n")[2]
    example = text.partition("\nExample:\n")[2]
    sources = [part.source for part in doctest.DocTestParser().get_examples(example)]
    code = "".join(sources) or inspect.cleandoc("\n" + example)
    assert code
    compile(code, name, "exec")


def test_every_setting_is_described():
    for setting in tune_resume.ResumableTrainable.__annotations__:
        assert f"{setting}:" in tune_resume.ResumableTrainable.__doc__


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name == "check_resume" else [])
        for name in NAMES
        if name not in ONLY_COMPILED
    ],
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    script = types.ModuleType("example_script")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner(verbose=False).run(examples_of(name, vars(script))).failed == 0
