"""torch programs. Each class with a docstring is one."""

import copy
import dataclasses
import os
import random

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split

from tune_resume import ResumableTrainable


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 4))


def data(count=24):
    return TensorDataset(torch.randn(count, 4), torch.randn(count, 4))


class Base(ResumableTrainable):
    def setup(self, config):
        self.model = self.make()
        self.opt = torch.optim.Adam(self.model.parameters(), 0.01)
        self.more()

    def make(self):
        return network()

    def more(self):
        pass

    def loss(self, x=None):
        x = torch.randn(8, 4) if x is None else x
        return (self.model(x) - x).pow(2).mean()

    def learn(self, x=None):
        self.opt.zero_grad()
        (loss := self.loss(x)).backward()
        self.opt.step()
        return loss.item()

    def step(self):
        return {"value": [self.learn(), self.learn()]}


class EvalSubmodule(Base):
    """Dropout and batch norm, with a submodule left in eval() and a changed dropout rate."""

    def step(self):
        if self.iteration == 1:
            self.model[1].eval()
            self.model[2].p = 0.1
        return super().step()


class Loaders(Base):
    """Shuffling loaders over a split that differs in every process, one with its own generator."""

    def more(self):
        first, second = random_split(data(), [16, 8], torch.Generator().manual_seed(os.getpid()))
        self.loaders = [
            DataLoader(first, 4, shuffle=True),
            DataLoader(second, 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
        ]

    def step(self):
        return {"value": [self.learn(x) for loader in self.loaders for x, _ in loader]}


class SeededSplit(Base):
    """A random split of random data, which the trial's seed makes again."""

    def more(self):
        self.data = random_split(data(), [16, 8])[1]

    def step(self):
        return {"value": self.learn(self.data[:][0])}


class Noisy(Dataset):
    def __init__(self):
        self.rows, self.rng, self.noise = [torch.randn(4) for _ in range(8)], np.random.default_rng(0), 0.1

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.noise * self.rng.random()


class ChangingData(Base):
    """A dataset with a generator, which training adds to, and a loader that is made again each step."""

    def more(self):
        self.data, self.loader = Noisy(), None

    def step(self):
        losses = [self.learn(x) for x in self.loader or ()]
        self.data.rows.append(torch.randn(4))
        self.data.noise *= 2
        self.loader = DataLoader(Subset(self.data, torch.randperm(len(self.data))[-8:].tolist()), 4, True)
        return {"value": losses}


class Schedulers(Base):
    """LambdaLR and ReduceLROnPlateau."""

    def more(self):
        self.other = torch.optim.SGD(self.model[0].parameters(), 0.1, momentum=0.9)
        self.by_step = lr_scheduler.LambdaLR(self.opt, lambda step: 0.8**step)
        self.by_loss = lr_scheduler.ReduceLROnPlateau(self.other, patience=1, threshold=0.9)

    def step(self):
        loss = self.learn()
        self.other.step()
        self.by_step.step()
        self.by_loss.step(loss)
        return {"value": (loss, self.opt.param_groups[0]["lr"], self.other.param_groups[0]["lr"])}


class Scaler(Base):
    """GradScaler."""

    def more(self):
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step(self):
        self.opt.zero_grad()
        self.scaler.scale(loss := self.loss()).backward()
        self.scaler.step(self.opt)
        self.scaler.update()
        return {"value": (loss.item(), self.scaler.get_scale())}


class Averaged(Base):
    """Averaged models, one from setup and one made later."""

    def more(self):
        self.ema = swa_utils.AveragedModel(self.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))

    def step(self):
        self.learn()
        if self.iteration == 1:
            self.swa = swa_utils.AveragedModel(self.model)
        models = [self.ema, getattr(self, "swa", self.ema)]
        for model in models:
            model.update_parameters(self.model)
        return {"value": [model(torch.randn(2, 4)).sum().item() for model in models]}


class TiedBfloat16(Base):
    """Tied bfloat16 weights."""

    def make(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).bfloat16()
        model[2].weight = model[0].weight
        return model

    def step(self):
        return {
            "value": (self.learn(torch.randn(8, 4).bfloat16()), self.model[0].weight is self.model[2].weight)
        }


class Parallel(Base):
    """DataParallel."""

    def make(self):
        return nn.DataParallel(network())


class Compiled(Base):
    """torch.compile."""

    def make(self):
        return torch.compile(network(), backend="eager")


class Scripted(Base):
    """TorchScript."""

    def make(self):
        return torch.jit.script(network())


class Unfreezing(Base):
    """A layer unfrozen, a group added, and an optimizer with a scheduler made mid-run."""

    def setup(self, config):
        self.model = network()
        self.model[0].requires_grad_(False)
        self.opt = torch.optim.Adam(self.model[4].parameters(), 0.01)

    def step(self):
        if self.iteration == 1:
            self.model[0].requires_grad_(True)
            self.opt.add_param_group({"params": self.model[0].parameters(), "lr": 0.1})
            self.late = torch.optim.RMSprop(self.model[1].parameters())
            self.decay = lr_scheduler.StepLR(self.late, 2)
        loss = self.learn()
        if self.iteration >= 1:
            self.late.step()
            self.late.zero_grad()
            self.decay.step()
        return {"value": loss}


class Growing(Base):
    """A layer, a buffer and a hook added mid-run, and a weight that grows in place."""

    def more(self):
        self.table = nn.Parameter(torch.zeros(1))

    def step(self):
        if self.iteration == 1:
            self.model.insert(1, layer := nn.Linear(8, 8))
            self.opt.add_param_group({"params": layer.parameters()})
            self.model.register_buffer("extra", torch.rand(1), persistent=False)
            layer.register_forward_hook(double)
        self.table.data = torch.cat([self.table.data, torch.rand(1)])
        return {"value": (self.learn(), self.table.tolist(), list(self.model.state_dict()))}


def double(module, inputs, output):
    return output * 2


class Accumulating(Base):
    """Gradients accumulated across steps."""

    def step(self):
        (loss := self.loss()).backward()
        if self.iteration % 2:
            self.opt.step()
            self.opt.zero_grad()
        return {"value": loss.item()}


class NeverZeroed(Base):
    """Gradients that an optimizer has used, and that are added to all the same."""

    def step(self):
        (loss := self.loss()).backward()
        self.opt.step()
        return {"value": loss.item()}


@dataclasses.dataclass
class Agent:
    model: nn.Module
    opt: torch.optim.Optimizer
    target: nn.Module
    updates: int = 0


class Helpers(ResumableTrainable):
    """A dataclass holds the model, a target that is replaced, and a state_dict that aliases the weights."""

    def setup(self, config):
        model = network()
        self.agent = Agent(model, torch.optim.AdamW(model.parameters()), copy.deepcopy(model))
        self.aliased = None

    def step(self):
        agent, x = self.agent, torch.randn(8, 4)
        agent.opt.zero_grad()
        (loss := (agent.model(x) - agent.target(x).detach() - 1).pow(2).mean()).backward()
        agent.opt.step()
        agent.updates += 1
        if agent.updates % 2 == 0:
            agent.target = copy.deepcopy(agent.model)
        self.aliased = self.aliased or agent.model.state_dict()
        return {"value": (loss.item(), self.aliased["0.weight"].sum().item())}


class Lazy(Base):
    """Lazy layers, weight norm and spectral norm."""

    def make(self):
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        return nn.Sequential(
            nn.LazyLinear(8), nn.LazyBatchNorm1d(), normed, nn.utils.spectral_norm(nn.Linear(8, 4))
        )


class Recurrent(Base):
    """An LSTM with its carried state, and a copy of it."""

    def make(self):
        self.carried = self.copy = None
        return nn.LSTM(4, 4)

    def loss(self, x=None):
        output, carried = self.model(x := torch.randn(5, 4), self.carried)
        self.carried, self.copy = tuple(h.detach() for h in carried), self.copy or copy.deepcopy(self.model)
        return (output - self.copy(x)[0] - x).pow(2).mean()


class ChannelsLast(Base):
    """Weights and moments that are not in row-major order."""

    def make(self):
        return nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)

    def step(self):
        loss = self.learn(torch.randn(2, 3, 5, 5))
        return {"value": (loss, self.opt.state[self.model.weight]["exp_avg"].stride())}


class Unaliased(Base):
    """A target that starts on the model's own memory and leaves it, and many small tensors."""

    def more(self):
        self.target, self.memory = copy.deepcopy(self.model), []
        self.target[0].weight.data = self.model[0].weight.data

    def step(self):
        loss, weight = self.learn(), self.target[0].weight
        weight.data = 0.5 * weight.data + 0.1
        self.memory += [(torch.rand(2), torch.tensor(i)) for i in range(100)]
        return {"value": (loss, weight.sum().item(), sum(a.sum() * b for a, b in self.memory).item())}


class Pruned(Base):
    """Pruning mid-run, which turns a weight into a plain attribute."""

    def step(self):
        if self.iteration in (1, 4):
            prune.l1_unstructured(self.model[0], "weight", 0.3)
        return super().step()


class Hooks(Base):
    """A mask on a gradient from mid-run, a hook that is removed, and the handle of one that is gone."""

    def more(self):
        self.handle = self.model[4].bias.register_hook(lambda gradient: -gradient)

    def step(self):
        if self.iteration == 1:
            mask = torch.rand(8, 4) > 0.5
            self.model[0].weight.register_hook(lambda gradient: gradient * mask)
            self.spent = self.model.register_forward_hook(double)
            self.spent.remove()
        if self.iteration == 4:
            self.handle.remove()
        return super().step()


class Clipping(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

    def step(self):
        nn.utils.clip_grad_value_(self.param_groups[0]["params"], 0.1)
        self.inner.step()


class WrappedOptimizer(Base):
    """An optimizer that only wraps another, and has no state of its own."""

    def more(self):
        self.opt = Clipping(torch.optim.NAdam(self.model.parameters()))


class RareExpert(Base):
    """Gradients zeroed in place, so that a layer used only once goes on with its momentum."""

    def step(self):
        self.opt.zero_grad(set_to_none=False)
        self.model[: 5 if self.iteration == 2 else 1](torch.randn(8, 4)).pow(2).mean().backward()
        self.opt.step()
        return {"value": self.model[4].weight.sum().item()}


class Slices(ResumableTrainable):
    """Slices that outlive their arrays. Their strides decide the order of a sum, and so its last bits."""

    def setup(self, config):
        self.tensors = self.arrays = ()

    def step(self):
        value = (
            [(t.sum().item(), t.stride()) for t in self.tensors],
            [(a @ a, a.strides) for a in self.arrays],
        )
        self.tensors = (
            torch.randn(300, 7, 50)[:, -1],
            torch.randn(3).expand(2, 3),
            torch.randn(9).unfold(0, 3, 2),
        )
        self.arrays = np.random.randn(3000, 7)[::-1, -1], np.broadcast_to(np.random.randn(), 3)
        return {"value": value}


class Traced(Base):
    """torch.fx, whose graph is code."""

    def make(self):
        return torch.fx.symbolic_trace(network())


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)


class Augmented(Noisy):
    def __init__(self):
        self.rows, self.transforms = [torch.randn(4) for _ in range(300)], [Jitter()]

    def __getitem__(self, index):
        return self.rows[index] + self.transforms[0].rng.random()


class NestedData(Base):
    """Datasets in a list, a generator in a transform, rows shuffled in place, and labels written to."""

    def more(self):
        self.data, self.labelled = Augmented() + Noisy(), data(2)

    def step(self):
        random.shuffle(self.data.datasets[0].rows)
        self.labelled.tensors[1][0, 0] += 1
        return {"value": self.learn(torch.stack([self.data[0], self.data[-1], self.labelled[0][1]]))}
