import os
from contextlib import ExitStack
from pathlib import Path

from examples.local_ray import loopback_only

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # Before any test module imports Ray, which reads some of these once.
    stack = ExitStack()
    stack.enter_context(loopback_only())
    config.add_cleanup(stack.close)
    os.environ["PYTHONPATH"] = str(ROOT)  # workers import the tests' trainables
    os.environ["KERAS_BACKEND"] = "torch"
