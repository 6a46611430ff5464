"""The benchmarks of `enable`, `GradientTape` and `checkpoint`, all with dropout on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from . import measure  # isort: skip

import keras
import numpy as np
import tensorflow as tf

import memory_saving_gradients as msg

from . import candidates, models
from .candidates import Row


def fit(_: int) -> Iterator[Row]:
    """Batches of 8 and a last one of 4, so that Keras traces with an unknown batch."""
    tokens = np.random.default_rng(0).integers(256, size=(12, 256))
    for dtype, xla in (("float32", False), ("mixed_bfloat16", False), ("float32", True)):
        keras.config.set_dtype_policy(dtype)
        peaks, weights = [], []
        for switch in (msg.disable, msg.enable):
            keras.utils.set_random_seed(0)
            model = switch(models.gpt(8))
            model.compile("sgd", models.cross_entropy, jit_compile=xla)
            peaks.append(
                measure.working_memory(partial(model.fit, tokens, tokens, 8, verbose=0), 2)
            )
            weights.append(model.get_weights())
        keras.config.set_dtype_policy("float32")
        yield {
            "model": f"gpt-8x8, {dtype}{', XLA' if xla else ''}",
            "plain MiB": round(peaks[0] / measure.MIB, 1),
            "enable MiB": round(peaks[1] / measure.MIB, 1),
            "less by": round(peaks[0] / peaks[1], 2),
            "error in weights": float(f"{measure.gradient_error(weights[1], weights[0]):.0e}"),
        }


def tape(_: int) -> Iterator[Row]:
    """Twelve layers of width 128 from transformers, at batch 8 and length 256."""
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 4}
    builders = {
        "BERT": lambda: transformers.TFBertForMaskedLM(
            transformers.BertConfig(intermediate_size=512, **sizes)
        ),
        "GPT-2": lambda: transformers.TFGPT2LMHeadModel(transformers.GPT2Config(**sizes)),
    }
    tokens = tf.constant(np.random.default_rng(0).integers(256, size=(8, 256)), tf.int32)
    for name, build in builders.items():
        model = build()
        model(tokens[:1])
        field = [
            candidates.measured(label, _seeded_step(model, tape_class, tokens))
            for label, tape_class in (
                ("plain", tf.GradientTape),
                ("GradientTape", msg.GradientTape),
            )
        ]
        yield from candidates.compare(name, field, [], rounds=0)


def _seeded_step(model: Any, tape_class: Any, tokens: tf.Tensor) -> Callable[[], Any]:
    @tf.function
    def step(tokens: tf.Tensor) -> Any:
        with tape_class() as recorder:
            loss = models.cross_entropy(tokens, model(tokens, training=True).logits)
        return recorder.gradient(loss, model.trainable_variables)

    return partial(measure.reseeded, step, tokens)


def regions(rounds: int) -> Iterator[Row]:
    """A region round each block, under the stock tape."""
    work = models.by_name("gpt-8x8")

    def taped(wrap: candidates.Wrap) -> Callable[..., Any]:
        loss = candidates.segmented(work, 1, wrap)

        def step(inputs: tf.Tensor, labels: tf.Tensor) -> Any:
            with tf.GradientTape() as recorder:
                value = loss(inputs, labels)
            return recorder.gradient(value, work.model.trainable_variables)

        return step

    for mode, compile_step in (("eager", lambda step: step), ("tf.function", tf.function)):
        steps = {"plain": taped(lambda fn: fn), "checkpoint": taped(msg.checkpoint)}
        field = [
            candidates.measured(name, partial(compile_step(step), work.inputs, work.labels))
            for name, step in steps.items()
        ]
        yield from candidates.compare(f"gpt-8x8, {mode}", field, work.model.variables, rounds)
