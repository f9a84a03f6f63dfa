"""Small JAX trainables, each about one thing. The functions run in a new process for each call."""

import os
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from flax.core import freeze
from jax.sharding import NamedSharding, PartitionSpec

from tests.frameworks.outcomes import outcome
from tune_resume import Loop, ResumableTrainable, load
from tune_resume.state.tracker import LiveState
from tune_resume.trial.results import with_plain_numbers

jax.config.update("jax_num_cpu_devices", 2)


def everything_about(array):
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    data = jax.random.key_data(array) if is_key else array
    return [repr(jax.typeof(array)), data.weak_type, array.committed, repr(array.sharding), np.asarray(data)]


def make_arrays(seed):
    mesh = jax.make_mesh((2,), ("batch",))
    return {
        "weak": [jnp.asarray(seed + 0.5), jnp.full((2, 2), seed), jnp.asarray(seed * 1j)],
        "types": [
            jnp.asarray(np.full(3, seed, dtype))
            for dtype in (bool, jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.uint8, jnp.complex64)
        ],
        "odd": [jnp.asarray(np.zeros((0, seed), "f")), jnp.asarray(np.float32("nan")), jnp.asarray(-0.0)],
        "keys": [
            jax.random.key(seed),
            jax.random.PRNGKey(seed),
            jax.random.split(jax.random.key(seed, impl="rbg"), 3),
        ],
        "placed": [
            jax.device_put(jnp.asarray(seed + 0.5), jax.devices()[1]),
            jax.device_put(np.arange(4.0) * seed, NamedSharding(mesh, PartitionSpec("batch"))),
            jax.device_put(jax.random.key(seed), NamedSharding(mesh, PartitionSpec())),
        ],
        "frozen": freeze({"layer": {"w": jnp.asarray(np.full(2, seed))}}),
        "long": [jnp.asarray(n * seed) if n % 2 else jnp.asarray(n, jnp.bfloat16) for n in range(300)],
    }


class Arrays(ResumableTrainable):
    def setup(self, config):
        self.arrays = make_arrays(1) | {"odd": None}
        self.data = jnp.arange(100_000)
        self.sharding = NamedSharding(jax.make_mesh((2,), ("batch",)), PartitionSpec())

    def step(self):
        before = [everything_about(array) for array in jax.tree.leaves(self.arrays)]
        self.arrays = make_arrays(self.iteration + 2)
        return {"value": before}


@struct.dataclass
class Carry:
    total: jax.Array
    activation: object = struct.field(pytree_node=False)


class Functions(ResumableTrainable):
    """`SIGN` stands for an edit of the code."""

    def setup(self, config):
        sign = int(os.environ["SIGN"])
        self.jitted, self.nnx_jitted = jax.jit(lambda x: x + sign), nnx.jit(lambda x: x + sign)
        self.carry = Carry(jnp.zeros(()), jax.nn.relu)
        self.late = None

    def step(self):
        self.late = self.late or jax.jit(lambda x: 2 * x)
        self.carry = self.carry.replace(total=self.carry.activation(self.carry.total + 1))
        return {"value": [int(self.jitted(0)), int(self.nnx_jitted(0)), int(self.late(self.carry.total))]}


@struct.dataclass
class Settings:
    scale: jax.Array
    offsets: jax.Array
    clip: float = struct.field(pytree_node=False)


class Rates(ResumableTrainable):
    def setup(self, config):
        rate = config["lr"]
        inject = optax.inject_hyperparams(optax.sgd)
        self.optimizers = {"plain": optax.sgd(rate), "injected": inject(rate), "halved": inject(rate)}
        self.optimizers["scheduled"] = inject(optax.exponential_decay(rate, 1, 0.5))
        self.states = {name: tx.init(jnp.ones(())) for name, tx in self.optimizers.items()}
        self.model = nnx.Linear(1, 1, kernel_init=nnx.initializers.constant(rate), rngs=nnx.Rngs(0))
        self.optimizer = nnx.Optimizer(self.model, inject(rate), wrt=nnx.Param)
        self.settings = Settings(jnp.asarray(rate), jnp.full(2, rate), rate)

    def step(self):
        used = {}
        for name, tx in self.optimizers.items():
            update, self.states[name] = jax.jit(tx.update)(jnp.ones(()), self.states[name])
            used[name] = -float(update)
        self.states["halved"].hyperparams["learning_rate"] /= 2
        used["kernel"] = self.model.kernel[...].item()
        grads = jax.tree.map(jnp.ones_like, nnx.state(self.model))
        nnx.jit(nnx.Optimizer.update)(self.optimizer, self.model, grads)
        used["nnx"] = used["kernel"] - self.model.kernel[...].item()
        self.settings = jax.tree.map(lambda array: 2 * array, self.settings)
        return {"value": used}


class Wide(ResumableTrainable):
    def setup(self, config):
        self.total = None

    def step(self):
        self.total = jnp.asarray(np.float64(0.1))
        return {"value": 0}


CASES = {cls.__name__: cls for cls in (Arrays, Functions, Rates, Wide)}


def save(name, folder, config, sign=1):
    """Returns what the step after the save reports."""
    os.environ["SIGN"] = str(sign)
    jax.config.update("jax_enable_x64", name == "Wide")
    trial = CASES[name](config)
    trial.train()
    trial.save(folder)
    return trial.train()["value"]


def resume(name, folder, config, sign=1, devices=2):
    os.environ["SIGN"] = str(sign)
    jax.config.update("jax_num_cpu_devices", devices)

    def restore_and_step():
        trial = CASES[name](config)
        trial.restore(folder)
        return trial.train()["value"]

    return outcome(restore_and_step)


def sharded_run(folder, devices, steps):
    jax.config.update("jax_num_cpu_devices", devices)

    def run():
        loop = Loop(folder)
        for _ in loop.steps(steps):
            sharding = NamedSharding(jax.make_mesh((devices,), ("batch",)), PartitionSpec("batch"))
            loop.state["w"] = jax.device_put(np.arange(4), sharding)
        return loop.state["w"].tolist()

    return outcome(run)


def donate_during_background_save():
    roots = {"w": jnp.ones(1000) + 1}
    state, donated = LiveState(), roots["w"]
    state.note_setup({})
    capture = state.capture(roots, detached=True)
    jax.jit(lambda w: w + 1, donate_argnums=0)(donated).block_until_ready()
    saved = [array for arrays in capture.arrays.values() for array in arrays if array.shape == (1000,)]
    return {
        "was_donated": donated.is_deleted(),
        "saved": [set(np.asarray(array).tolist()) for array in saved],
    }


def plain_metrics():
    loss, each = jnp.asarray(0.5, jnp.bfloat16), {"class": jnp.arange(2)}
    metrics = {"loss": loss, "weak": jnp.asarray(2), "one": jnp.ones(1), "each": each}

    class Report(ResumableTrainable):
        def step(self):
            return metrics

    result = Report({}).train()
    return {"loop": repr(with_plain_numbers(metrics)), "class": repr({key: result[key] for key in metrics})}


def loop_mistakes(folder):
    def run(name, donate=False, in_place=False):
        update = jax.jit(partial(jax.tree.map, jnp.negative), donate_argnums=0 if donate else ())
        params = jnp.ones(2) if name == "bare" else {"w": jnp.ones(2)}
        for _ in Loop(Path(folder, name), params=params).steps(2):
            if in_place:
                params.update(update(params))
            else:
                params = update(params)

    return {
        "bare": outcome(run, "bare"),
        "rebound": outcome(run, "rebound"),
        "donated": outcome(run, "donated", True),
        "in_place": outcome(run, "in_place", True, True),
    }


def load_into_other_models(folder):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    for _ in Loop(folder, model=model).steps(1):
        model.layers[0].bias[...] += 1.5
    checkpoint = Path(folder, "checkpoint_000000")

    def load_into(*layers):
        load(checkpoint, model=nnx.Sequential(*layers))
        return [str(layers[0].bias.dtype), layers[0].bias[...].tolist()]

    linear = partial(nnx.Linear, rngs=nnx.Rngs(1))
    return {
        "half": outcome(load_into, linear(2, 2, param_dtype=jnp.bfloat16)),
        "wider": outcome(load_into, linear(2, 3)),
        "deeper": outcome(load_into, linear(2, 2), linear(2, 2)),
    }
