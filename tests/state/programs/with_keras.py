"""Keras programs. Each class with a docstring is one."""

import keras
import numpy as np
from keras import layers

from tune_resume import ResumableTrainable


def batch():
    x = np.random.rand(8, 4).astype("float32")
    return x, x.sum(1, keepdims=True)


def body():
    return [layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]


class Functional(ResumableTrainable):
    """A functional model under `fit`, with a learning rate that is changed by hand."""

    def setup(self, config):
        x = inputs = keras.Input((4,))
        for layer in body():
            x = layer(x)
        self.model = keras.Model(inputs, x)
        self.model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])

    def step(self):
        self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate.numpy()) * 0.9
        noise = keras.ops.convert_to_numpy(keras.random.normal((1,)))
        return {"value": (self.model.fit(*batch(), batch_size=4, verbose=0).history, noise)}


class LazySequential(ResumableTrainable):
    """A model that its first batch builds, and that is compiled again with a layer unfrozen."""

    def setup(self, config):
        self.model = keras.Sequential(body())
        self.model.layers[0].trainable = False
        self.model.compile("rmsprop", "mse")

    def step(self):
        if self.iteration == 1:
            self.model.layers[0].trainable = True
            self.model.compile(keras.optimizers.SGD(0.01, 0.9), keras.losses.Huber())
        return {"value": self.model.train_on_batch(*batch())}


class Head(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.out, self.calls = layers.Dense(5, "tanh"), layers.Dense(1), 0

    def call(self, x):
        return self.out(self.hidden(x))


class OwnLoop(ResumableTrainable):
    """A lazily built subclass, a separate optimizer and metric, and copies made mid-run."""

    def setup(self, config):
        self.model, self.mean, self.copies = Head(), keras.metrics.Mean(), []
        self.opt = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5))

    def step(self):
        x, y = batch()
        loss = keras.ops.mean(keras.ops.square(self.model(x) - keras.ops.convert_to_tensor(y)))
        self.model.zero_grad()
        loss.backward()
        self.opt.apply([w.value.grad for w in self.model.trainable_weights], self.model.trainable_weights)
        self.mean.update_state(loss.detach())
        self.model.calls += 1
        self.copies.append(copy := Head())
        copy(x)
        copy.set_weights(self.model.get_weights())
        played = [model(x).sum().item() for model in self.copies]
        return {"value": (self.mean.result().item(), self.model.calls, played)}


class MixedPrecision(ResumableTrainable):
    """Nadam, which under float16 `compile` wraps in an optimizer that scales the loss."""

    def setup(self, config):
        self.model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        self.model.dtype_policy = "mixed_float16"
        self.model.compile(keras.optimizers.Nadam(0.1), "mse")

    def step(self):
        return {"value": (self.model.train_on_batch(*batch()), self.model.optimizer.dynamic_scale.numpy())}


class Annealed(layers.Layer):
    def __init__(self):
        super().__init__()
        self._temperature = 1.0

    def call(self, x):
        return x / self._temperature


class Stateful(ResumableTrainable):
    """Stateful recurrent layers, one of them built lazily, and a private number on a layer."""

    def setup(self, config):
        self.annealed, self.lazy = Annealed(), layers.GRU(1, stateful=True)
        self.model = keras.Sequential([keras.Input((4, 1), 8), layers.LSTM(2, stateful=True), self.annealed])

    def step(self):
        self.annealed._temperature *= 0.9
        return {"value": self.lazy(self.model(batch()[0][..., None])[..., None]).tolist()}
