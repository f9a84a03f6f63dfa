import os
from contextlib import ExitStack
from pathlib import Path

from examples.local_ray import loopback_only

# Ray reads some of these once, on import, and a folder's own conftest can load before `pytest_configure`.
ENVIRONMENT = ExitStack()
ENVIRONMENT.enter_context(loopback_only())
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)  # workers import the tests' trainables
os.environ["KERAS_BACKEND"] = "torch"


def pytest_configure(config):
    config.add_cleanup(ENVIRONMENT.close)
