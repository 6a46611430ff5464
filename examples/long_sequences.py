"""Trains a gated recurrent model on long sequences, whose backward pass `scan` keeps small.

The task is to report the value that the marked steps of a noisy sequence repeat.
"""

import argparse
from typing import Any

import counting  # isort: skip

import keras
import tensorflow as tf

import memory_saving_gradients as msg

BATCH, WIDTH = 64, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--length", type=int, default=1000)
parser.add_argument("--steps", type=int, default=40)
options = parser.parse_args()

counting.reserve()
keras.utils.set_random_seed(0)
cell, head = keras.layers.GRUCell(WIDTH), keras.layers.Dense(1)
cell.build((BATCH, 2))
head.build((BATCH, WIDTH))
variables = [*cell.trainable_variables, *head.trainable_variables]
optimizer = keras.optimizers.Adam(0.02)


@tf.function
def loss_and_gradients(use_scan: bool) -> Any:
    level = tf.random.normal((BATCH, 1))
    marks = tf.round(tf.random.uniform((options.length, BATCH, 1)))
    xs = tf.concat([marks * level + (1 - marks) * tf.random.normal(marks.shape), marks], axis=-1)
    init = tf.zeros((BATCH, WIDTH))
    with tf.GradientTape() as tape:
        if use_scan:
            last, _ = msg.scan(lambda state, x: (cell(x, [state])[0], None), init, xs)
        else:
            last = tf.foldl(lambda state, x: cell(x, [state])[0], xs, init)
        loss = tf.reduce_mean((head(last) - level) ** 2)
    return loss, tape.gradient(loss, variables)


for step in range(options.steps):
    loss, gradients = loss_and_gradients(True)
    optimizer.apply(gradients, variables)
    if step % 10 == 0 or step == options.steps - 1:
        print(f"step {step}: loss {loss:.3f}")
for name, use_scan in (("tf.foldl", False), ("scan", True)):
    print(f"{name}: {msg.profile(loss_and_gradients, use_scan).peak_bytes / 2**20:.1f} MiB")
