"""Things that a step does to torch's objects, each compared with an unbroken run."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tune_resume import load
from tune_resume.state.format.listing import list_contents

STEPS = 4


@pytest.fixture
def compare(trial):
    """A program returns what to track, and a step that returns tensors. It is resumed after every step."""

    def start(program):
        steps = []

        def setup():
            roots, step = program()
            steps.append(step)
            return roots

        return trial(setup), steps[0]

    def numbers(step, index):
        return [tensor.tolist() for tensor in step(index)]

    def compare(program):
        run, step = start(program)
        unbroken = [(numbers(step, index), list(list_contents(run.save()))) for index in range(STEPS)]
        run, step = start(program)
        for index in range(STEPS):
            assert (numbers(step, index), list(list_contents(saved := run.save()))) == unbroken[index]
            run, step = start(program)
            assert run.restore(saved) == []

    return compare


def train(model, opt, inputs):
    opt.zero_grad()
    model(inputs).square().mean().backward()
    opt.step()


# Tensors that get other memory


@pytest.mark.parametrize("from_numpy", [False, True])
def test_a_rebound_parameter_leaves_the_data_it_started_in_alone(compare, from_numpy):
    def program():
        data = np.random.rand(8, 2) if from_numpy else torch.rand(8, 2)
        centres = nn.Parameter(torch.as_tensor(data[:3]))

        def step(_):
            for _ in range(2):  # the second tensor may get the id of the first storage
                centres.data = centres.data / 2 + float(data.mean())
            return [centres, data]

        return {"centres": centres}, step

    compare(program)


@pytest.mark.parametrize("change", [torch.t, lambda weight: torch.linalg.qr(weight)[0]], ids=["t", "qr"])
def test_a_layout_that_training_gave_a_weight_is_kept(compare, change):
    def program():
        model = nn.Linear(64, 64)
        opt = torch.optim.Adam(model.parameters())

        def step(index):
            if index == 0:
                model.weight.data = change(model.weight.data)
            train(model, opt, torch.rand(1, 64))
            return [model.weight, torch.tensor(model.weight.stride())]

        return {"model": model, "opt": opt}, step

    compare(program)


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_switch_to_channels_last_is_kept(compare, kernel):
    def program():
        model = nn.Sequential(nn.Conv2d(3, 8, kernel), nn.BatchNorm2d(8))
        opt = torch.optim.Adam(model.parameters())

        def step(index):
            if index == 0:
                model.to(memory_format=torch.channels_last)
            train(model, opt, torch.rand(4, 3, 8, 8))
            return [*model.parameters(), torch.tensor(model[0].weight.stride())]

        return {"model": model, "opt": opt}, step

    compare(program)


@pytest.mark.parametrize("how", ["in place", "same slices", "from_numpy", "swapped back", "shared", "tied"])
def test_memory_that_training_did_not_leave_stays_shared(compare, how):
    def program():
        flat = torch.rand(6)  # as a wrapper's buffer, which is not tracked
        other, weight = nn.Parameter(torch.rand(3)), nn.Parameter(flat[3:])

        def step(_):
            flat[3:] *= 0.9
            if how == "same slices":
                weight.data = flat[3:]
            elif how == "from_numpy":
                weight.data = torch.from_numpy(flat.numpy()[3:])
            elif how == "swapped back":
                kept, weight.data = weight.data, torch.zeros(3)
                weight.data = kept
            elif how == "shared":
                flat.share_memory_()
            elif how == "tied":
                other.data = weight.data
            return [flat, weight, other]

        return {"other": other, "weight": weight}, step

    compare(program)


def test_load_keeps_the_memory_and_layout_of_a_weight_that_was_rebound(trial):
    run, model = trial(lambda: {"model": nn.Linear(3, 3)}), nn.Linear(3, 3)
    run["model"].weight.data = torch.rand(3, 3).T
    before = model.weight.data
    load(run.save().path, model=model)
    assert model.weight.is_set_to(before) and torch.equal(before, run["model"].weight)


# Gradients that a step has used


def train_with_clipping(model, part, opt):
    opt.zero_grad()
    part(torch.rand(4, 2)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    opt.step()


@pytest.mark.parametrize("tracked", [True, False])
def test_gradients_that_another_optimizer_left_still_count_in_the_norm(compare, tracked):
    def program():
        model = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
        opts = [torch.optim.SGD(part.parameters(), 0.1) for part in model]

        def step(_):
            for part, opt in zip(model, opts, strict=True):
                train_with_clipping(model, part, opt)
            return model.parameters()

        return {"model": model, "opts": opts if tracked else None}, step

    compare(program)


def test_gradients_of_a_frozen_backbone_still_count_in_the_norm(compare):
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        whole, head = (torch.optim.SGD(part.parameters(), 0.1) for part in (model, model[1]))

        def step(index):
            model[0].requires_grad_(index < 2)
            train_with_clipping(model, model, whole if index < 2 else head)
            return model.parameters()

        return {"model": model, "whole": whole, "head": head}, step

    compare(program)


def test_optimizers_that_each_clear_every_gradient_store_none(trial):
    def setup():
        model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
        opt, later = torch.optim.Adam(model[1].parameters()), torch.optim.SGD(model.parameters())
        return {"model": model, "opt": opt, "later": later}

    run = trial(setup)
    train(run["model"], run["opt"], torch.rand(2))
    assert not [path for path in list_contents(run.save()) if path.endswith(".grad")]


def test_a_sparse_gradient_beside_a_second_optimizer_resumes_and_loads(compare, trial):
    def program():
        model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1))
        opts = [torch.optim.SparseAdam(model[0].parameters()), torch.optim.Adam(model[1].parameters())]

        def step(_):
            model.zero_grad()
            model(torch.randint(5, (3,))).sum().backward()
            for opt in opts:
                opt.step()
            return model.parameters()

        return {"model": model, "opts": opts}, step

    compare(program)
    (roots, step), model = program(), program()[0]["model"]
    run = trial(lambda: roots)
    step(0)
    load(run.save().path, model=model)  # without allow_pickle
    assert torch.equal(model[0].weight, run["model"][0].weight) and model[0].weight.grad is None


def test_a_used_gradient_that_no_longer_fits_its_weight_is_left_out(compare):
    def program():
        weights = [nn.Parameter(torch.rand(2)) for _ in range(2)]
        opts = [torch.optim.SGD([weight], 0.1) for weight in weights]

        def step(_):
            for weight, opt in zip(weights, opts, strict=True):
                train(weight.mul, opt, 2)
                weight.data = torch.cat([weight.data, torch.rand(1)])
            return weights

        return {"weights": weights, "opts": opts}, step

    compare(program)


# TorchScript


class Annealed(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.layer, self.unused = nn.Linear(2, 1), nn.GRU(2, 2)
        self.temperature, self.calls, self.mean = 1.0, [0], torch.zeros(1)
        self.scales, self.mask = [scale], torch.ones(1)

    def forward(self, inputs):
        self.calls.append(len(self.calls))
        self.mean.add_(inputs.mean())
        return self.scales[0] * self.mask * self.layer(inputs) / self.temperature + self.mean + self.calls[-1]


def test_attributes_of_a_scripted_module_are_restored(compare):
    def program():
        model = torch.jit.script(nn.Sequential(Annealed()))
        opt, (inner,) = torch.optim.SGD(model.parameters(), 0.01), model.children()

        def step(_):
            with torch.jit.optimized_execution(False):
                train(model, opt, torch.rand(2))
            inner.temperature *= 0.9
            model.steps = getattr(model, "steps", 0) + 1  # which only Python knows
            return [*model.parameters(), torch.tensor(model.steps)]

        return {"model": model, "opt": opt}, step

    compare(program)


def test_unchanged_attributes_of_a_scripted_module_follow_a_new_config(trial):
    def setup(config):
        return {"model": torch.jit.script(Annealed(config["scale"]))}

    first, second = trial(setup, {"scale": 1.0}), trial(setup, {"scale": 2.0})
    first["model"].temperature = 0.5
    second.restore(first.save())
    assert (second["model"].temperature, second["model"].scales) == (0.5, [2.0])


def scripted_network():
    class Network(nn.Sequential):  # a new class shares no compiled code, as in a new process
        pass

    return torch.jit.script(Network(nn.Linear(8, 16), nn.GELU(), nn.Tanh(), nn.Linear(16, 1)))


@pytest.mark.parametrize("calls", [1, 3])
def test_a_resume_warns_once_that_scripted_code_is_optimized_again(trial, calls):
    def setup():
        return {"actor": scripted_network(), "critic": scripted_network()}

    run = trial(setup)
    for name in ["actor", "critic"] * calls:
        run[name](torch.rand(4, 8))
    (warning,) = trial(setup).restore(saved := run.save())
    assert "torch.jit.optimized_execution(False)" in warning
    assert trial(setup).restore(saved, only=["actor"]) == []


def test_scripted_code_that_is_not_optimized_resumes_exactly_with_no_warning(compare):
    def program():
        model = scripted_network()
        opt = torch.optim.Adam(model.parameters(), 0.01)

        def step(_):
            with torch.jit.optimized_execution(False):
                train(model, opt, torch.rand(32, 8))
            return model.parameters()

        return {"model": model, "opt": opt}, step

    compare(program)


def test_a_frozen_scripted_module_can_be_tracked(compare):
    def program():
        teacher = torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval()))
        return {"teacher": teacher}, lambda _: [teacher(torch.randn(2))]

    with torch.jit.optimized_execution(False):
        compare(program)


def test_an_optimizer_that_a_step_replaced_is_freed(trial):
    run = trial(lambda: {"agent": SimpleNamespace(opt=torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1))})
    old = weakref.ref(run["agent"].opt.param_groups[0]["params"][0])
    run["agent"].opt = None
    run.save()
    gc.collect()
    assert old() is None
