"""JAX programs, written as the tutorials of flax and optax write them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

from tests.frameworks.harness import mark_step
from tune_resume import Loop, ResumableTrainable, load


def make_batch():
    x = np.random.normal(size=(8, 3)).astype(np.float32)
    return x, x[:, :1] * x[:, 1:2]


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(4, param_dtype=jnp.bfloat16)(x))
        return nn.Dense(1)(nn.Dropout(0.2, deterministic=False)(x))


class KeyedTrainState(TrainState):
    key: jax.Array


def create_train_state(rate):
    model, key = LinenNet(), jax.random.key(0)
    params = jax.jit(model.init)(key, jnp.ones((1, 3)))["params"]
    return KeyedTrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(rate), key=key)


def linen_step(state, x, y):
    key, dropout_key = jax.random.split(state.key)

    def loss_fn(params):
        return jnp.mean((state.apply_fn({"params": params}, x, rngs={"dropout": dropout_key}) - y) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads, key=key), loss


def train_linen(config):
    train_step = jax.jit(linen_step, donate_argnums=0)
    loop = Loop(config["folder"], config=config)
    loop.state["train"] = create_train_state(config["lr"])
    for step in loop.steps(6):
        mark_step(config, step)
        loop.state["train"], loss = train_step(loop.state["train"], *make_batch())
        loop.report({"loss": loss})
    state = loop.state["train"]
    return {"params": state.params, "moments": state.opt_state, "key": jax.random.key_data(state.key)}


def load_linen(checkpoint):
    params = create_train_state(0.1).params
    load(checkpoint, **{"state.train.params": params})
    return params


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.activation = nnx.relu
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.activation(self.norm(self.hidden(x)))))


def nnx_step(model, optimizer, metrics, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    metrics.update(loss=loss)
    optimizer.update(model, grads)


def create_nnx_objects(rate):
    model = NnxNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.adamw)(rate), wrt=nnx.Param)
    return model, optimizer, nnx.MultiMetric(loss=nnx.metrics.Average("loss"))


def nnx_weights(model):
    return nnx.to_pure_dict(nnx.state(model, (nnx.Param, nnx.BatchStat, nnx.RngCount)))


def train_nnx(config):
    train_step = nnx.jit(nnx_step)
    model, optimizer, metrics = create_nnx_objects(config["lr"])
    loop = Loop(config["folder"], config=config, model=model, optimizer=optimizer, metrics=metrics)
    for step in loop.steps(6):
        mark_step(config, step)
        train_step(model, optimizer, metrics, *make_batch())
        loop.report(metrics.compute())
    return {"weights": nnx_weights(model), "metrics": metrics.compute()}


def load_nnx(checkpoint):
    model = NnxNet(nnx.Rngs(1))
    model.eval()
    load(checkpoint, model=model)
    return {"weights": nnx_weights(model), "is_in_eval_mode": model.dropout.deterministic}


class LinenAndNnx(ResumableTrainable):
    def setup(self, config):
        self.state = create_train_state(config["lr"])
        self.model, self.optimizer, self.metrics = create_nnx_objects(config["lr"])
        self.linen_step, self.nnx_step = jax.jit(linen_step), nnx.jit(nnx_step)

    def step(self):
        if "records" in self.config:
            mark_step(self.config, self.iteration)
        self.state, loss = self.linen_step(self.state, *make_batch())
        self.nnx_step(self.model, self.optimizer, self.metrics, *make_batch())
        return {"loss": loss + self.metrics.compute()["loss"]}
