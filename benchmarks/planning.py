"""What planning costs. Each run has a process of its own, and counts processor seconds."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from . import measure  # isort: skip

import numpy as np
import tensorflow as tf

import memory_saving_gradients as msg

from . import apart, models
from .candidates import Row


def planning(_: int) -> Iterator[Row]:
    """Processor seconds, the lower of two runs. The last two rows are one run each.

    The blocks are GPT's, at width 32 and length 1,024 over 4,096 words, and run in chunks.
    """
    for blocks in (16, 30):
        yield _row(f"`fit`'s first step, {blocks} blocks", first_step, blocks)
    yield _row("building the gradients, 16 blocks", building, 16)
    few, many = (apart.alone(attention_layers, count) for count in (12, 120))
    yield _cells("planning 120 attention layers, over 12", few, many)
    few, many = (apart.alone(nested_calls, count) for count in (30, 300))
    yield _cells("tracing 300 calls of a nested function under a tape, over 30", few, many)


def _row(work: str, seconds: Callable[[int, bool], float], blocks: int) -> Row:
    rounds = [[apart.alone(seconds, blocks, ours) for ours in (False, True)] for _ in range(2)]
    return _cells(work, *np.min(rounds, axis=0).tolist())


def _cells(work: str, base: float, ours: float) -> Row:
    ratio = round(ours / base, 2)
    return {"work": work, "baseline s": round(base, 1), "ours s": round(ours, 1), "ratio": ratio}


def _thin(blocks: int) -> models.Workload:
    """Its steps are quick, and its attention and logits are large enough to be chunked."""
    measure.device()
    return models.workload(models.gpt(blocks, length=1024, width=32, words=4096), 1)


def first_step(blocks: int, is_ours: bool) -> float:
    work = _thin(blocks)
    work.model.compile("adam", models.cross_entropy)
    model = msg.enable(work.model) if is_ours else work.model
    start = time.process_time()
    model.fit(np.asarray(work.inputs), np.asarray(work.labels), verbose=0)
    return time.process_time() - start


def building(blocks: int, is_ours: bool) -> float:
    """From the loss to the finished function."""
    work, starts = _thin(blocks), []

    @tf.function(autograph=False)
    def step(inputs: tf.Tensor, labels: tf.Tensor) -> Any:
        loss = work.loss(inputs, labels)
        starts.append(time.process_time())
        return (msg.gradients if is_ours else tf.gradients)(loss, work.model.trainable_variables)

    step.get_concrete_function(work.inputs, work.labels)
    return time.process_time() - starts[0]


def attention_layers(count: int) -> float:
    """From the stock gradients to the finished function."""
    starts = []

    @tf.function(autograph=False)
    def step(x: tf.Tensor, w: tf.Tensor) -> Any:
        h = x
        for _ in range(count):
            h += tf.nn.softmax(tf.matmul(h @ w, h, transpose_b=True)) @ h
        slopes = msg.gradients(tf.reduce_sum(h * h), w)
        starts.append(time.process_time())
        return slopes

    step.get_concrete_function(tf.TensorSpec((4096, 32)), tf.TensorSpec((32, 32)))
    return time.process_time() - starts[0]


def nested_calls(count: int) -> float:
    """The whole trace, after a short one that loads all that it needs."""
    w = tf.Variable(tf.zeros((64, 64)))
    block = tf.function(lambda h: h + tf.tanh(h @ w) * tf.sigmoid(h @ w), autograph=False)

    def step(h: tf.Tensor, calls: int) -> Any:
        with msg.GradientTape() as tape:
            for _ in range(calls):
                h = block(h)
            loss = tf.reduce_sum(h)
        return tape.gradient(loss, w)

    for calls in (2, count):
        start = time.process_time()
        tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec((2048, 64)), calls)
    return time.process_time() - start
