"""These tests need no Ray. On a machine with a GPU, `pytest tests/devices` also runs them there."""

import gc

import pytest
import torch

GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def no_collector():
    """Memory must come back with no cyclic collection, since a full GPU does not start one."""
    gc.disable()
    yield
    gc.enable()
