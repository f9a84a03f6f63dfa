"""A trainable for the first release to save, which pickled JAX's arrays and jitted functions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xgboost
from flax import nnx, struct
from flax.core import freeze

from tune_resume import ResumableTrainable, load

SIGN = 1


@struct.dataclass
class Carry:
    total: jax.Array
    activation: object = struct.field(pytree_node=False)


def boost(booster):
    x = np.arange(8.0).reshape(4, 2)
    return xgboost.train({"nthread": 1}, xgboost.DMatrix(x, x[:, 0]), 1, xgb_model=booster)


class Train(ResumableTrainable):
    def setup(self, config):
        self.params = freeze({"w": jnp.ones(2, jnp.bfloat16)})
        self.tx = optax.inject_hyperparams(optax.sgd)(config["lr"])
        self.opt_state = self.tx.init(self.params)
        self.key, self.data = jax.random.key(0), jnp.arange(2.0)
        self.carry = Carry(jnp.zeros(()), jax.nn.relu)
        self.model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        sign = SIGN
        self.signed = jax.jit(lambda x: sign * x)
        self.booster = None

    def step(self):
        self.key, key = jax.random.split(self.key)
        grads = freeze({"w": (self.data + jax.random.normal(key)).astype(jnp.bfloat16)})
        updates, self.opt_state = self.tx.update(grads, self.opt_state)
        self.params = optax.apply_updates(self.params, updates)
        self.carry = self.carry.replace(total=self.carry.activation(self.carry.total + 1))
        self.model.bias[...] += 1
        self.booster = boost(self.booster)
        numbers = [*self.params["w"], self.carry.total, self.model.bias[0], self.booster.num_boosted_rounds()]
        return {"numbers": [float(number) for number in numbers], "sign": int(self.signed(1))}


def save(checkpoint):
    trial = Train({"lr": 0.5})
    trial.train()
    trial.train()
    trial.save(checkpoint)


def resume(checkpoint, folder):
    """Resume under other code, save, and resume from that too."""
    global SIGN
    SIGN = -1
    unbroken, resumed, again = (Train({"lr": 0.5}) for _ in range(3))
    expected = [unbroken.train()["numbers"] for _ in range(4)]
    resumed.restore(checkpoint)
    third = resumed.train()
    resumed.save(folder)
    again.restore(folder)
    model, booster = nnx.Linear(1, 1, rngs=nnx.Rngs(1)), boost(None)
    load(checkpoint, model=model, booster=booster, allow_pickle=True)
    return {
        "expected": expected[2:],
        "numbers": [third["numbers"], again.train()["numbers"]],
        "sign": third["sign"],
        "loaded": [model.bias[...].item(), booster.num_boosted_rounds()],
    }
