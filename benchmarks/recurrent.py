"""The benchmarks of stock loops and conditionals, with no change to the model."""

from collections.abc import Callable, Iterator
from typing import Any

from . import measure  # isort: skip

import keras
import tensorflow as tf
from keras import layers

from . import apart, candidates, models
from .candidates import Row


class Skippable(layers.Layer):
    """A residual MLP block under a `cond`, as in stochastic depth. The branch is always taken."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.block = keras.Sequential(
            [layers.Dense(4 * shape[-1], "gelu"), layers.Dense(shape[-1])]
        )
        self.block.build(shape)

    def call(self, x: Any) -> Any:
        return tf.cond(tf.reduce_max(x) > 0, lambda: x + self.block(x), lambda: x)


class Solver(layers.Layer):
    """Euler steps of a learned field, until a time that is reached only at run time."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.step = 1 / steps

    def build(self, shape: tuple[int, ...]) -> None:
        self.field = keras.Sequential([layers.Dense(64, "tanh"), layers.Dense(shape[-1])])
        self.field.build(shape)

    def call(self, x: Any) -> Any:
        def advance(time: Any, x: Any) -> Any:
            return time + self.step, x + self.step * self.field(x)

        return tf.while_loop(lambda time, _: time < 1, advance, (tf.zeros([], tf.float64), x))[1]


def classifier(shape: tuple[int, ...], batch: int, *body: Any) -> models.Workload:
    return models.workload(keras.Sequential([keras.Input(shape), *body, layers.Dense(10)]), batch)


def _sequences(*body: Any) -> models.Workload:
    return classifier((1000, 16), 64, *body)


_WORK: dict[str, Callable[[], models.Workload]] = {
    "LSTM(128)": lambda: _sequences(layers.LSTM(128)),
    "two LSTMs": lambda: _sequences(layers.LSTM(128, return_sequences=True), layers.LSTM(128)),
    "bidirectional GRU with masks and dropout": lambda: _sequences(
        layers.Masking(), layers.Bidirectional(layers.GRU(128, dropout=0.1, recurrent_dropout=0.1))
    ),
    "ConvLSTM2D over 200 frames": lambda: classifier(
        (200, 16, 16, 4), 8, layers.ConvLSTM2D(16, 3, padding="same"), layers.Flatten()
    ),
    "eight blocks under conds": lambda: classifier((128,), 4096, *(Skippable() for _ in range(8))),
    "a solver of 10000 steps": lambda: classifier((16,), 64, Solver(10_000)),
}


def stock_loops(rounds: int) -> Iterator[Row]:
    """The sequences have 1,000 steps of 16 features, at batch 64."""
    return apart.each(_stock_loop, _WORK, rounds)


def _stock_loop(name: str, rounds: int) -> list[Row]:
    measure.device()
    keras.utils.set_random_seed(0)
    work = _WORK[name]()
    field = [candidates.plain(work), candidates.ours("default", work)]
    return candidates.compare(name, field, work.model.variables, rounds)
