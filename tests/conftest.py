import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from examples.local_ray import loopback_only

# Ray reads some of these once, on import, and a folder's own conftest can load before `pytest_configure`.
ENVIRONMENT = ExitStack()
ENVIRONMENT.enter_context(loopback_only())
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)  # workers import the tests' trainables
os.environ["KERAS_BACKEND"] = "torch"


def pytest_configure(config):
    config.add_cleanup(ENVIRONMENT.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test that starts a cluster has `on_ray` in its name or its file's."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if "on_ray" in item.nodeid:
                item.add_marker(pytest.mark.xdist_group("ray"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection in a test would scan all of torch and Ray


@pytest.fixture(autouse=True)
def _forget_registrations():
    """What a test gave to `register` would otherwise be sent to the workers of every later test."""
    yield
    registered = sys.modules.get("tune_resume.state.handlers.registered")
    if registered and registered.REGISTERED.functions:
        registered.REGISTERED.functions.clear()
        sys.modules["tune_resume.state.registry"].REGISTRY._cached_lookup.cache_clear()
