"""One tensor of each kind, made by training. `main` resumes them where no GPU is visible."""

import collections
import sys
import warnings

import torch
from torch.utils._pytree import tree_map_only

from tune_resume import Loop


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as quantization libraries make them."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **(kwargs or {}))


class Opaque:
    """Only pickle can save it."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return Opaque, (self.tensor,)


def numbers(device):
    return torch.arange(12.0, device=device).reshape(3, 4)


def make(device):
    base = numbers(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that several of these are in beta
        return {
            "dense": base,
            "view": base[1:],
            "transposed": numbers(device).T,
            "bfloat16": numbers(device).bfloat16(),
            "sparse": numbers(device).to_sparse(),
            "compressed": numbers(device).to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(numbers(device), 0.5, 0, torch.qint8),
            "nested": torch.nested.nested_tensor([numbers(device), numbers(device)[:1]]),
            "wrapper": Wrapper(numbers(device)),
            "opaque": Opaque(numbers(device)),
            "rows": collections.deque(numbers(device) + row for row in range(1100)),
        }


def plain(value):
    """The type of its device, and its numbers."""
    if isinstance(value, collections.deque):
        return plain(torch.stack(list(value)))
    if isinstance(value, Opaque):
        return plain(value.tensor)
    if isinstance(value, Wrapper):
        return value.device.type, plain(value.inner)
    if value.is_nested:
        return [plain(part) for part in value.unbind()]
    return value.device.type, (value.dequantize() if value.is_quantized else value.to_dense()).tolist()


def train(folder, device, run_name):
    loop = Loop(folder)
    model = torch.nn.Linear(4, 4).to(device)
    loop.track(model=model)
    for _ in loop.steps(1):
        loop.state.update(make(device), made_by=run_name)
    return loop.state


def assert_all_on(device, state):
    for name, expected in make(device).items():
        assert plain(state[name]) == plain(expected), name
    state["dense"].zero_()
    assert not state["view"].any()


def main():
    assert not torch.cuda.is_available()
    restored = train(sys.argv[1], torch.device("cpu"), "second")
    assert_all_on(torch.device("cpu"), restored)
    print(restored["made_by"])
