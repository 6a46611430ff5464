"""SmolLM2 under stock `fit`, and memory against the length of the sequence."""

import time
from collections.abc import Iterator
from typing import Any

from . import measure  # isort: skip

import keras
import numpy as np
import tensorflow as tf

import memory_saving_gradients as msg

from . import candidates, models
from .candidates import Row, ours, plain

LLAMA, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048


def llama(rounds: int) -> Iterator[Row]:
    """All weights, with Adam and KerasHub's accuracy metric. The plain step needs 16 GiB."""
    import keras_hub

    measure.device()
    ids = np.random.default_rng(0).integers(49152, size=(1, LENGTH), dtype="i4")
    inputs = {"token_ids": ids, "padding_mask": np.ones_like(ids, bool)}
    batch = tf.data.Dataset.from_tensors((inputs, np.roll(ids, -1), np.ones_like(ids, "f4")))

    def step(model: Any) -> tuple[float, int, float]:
        # After its last epoch, fit may idle for as long again, until tf.data's tuner next wakes.
        marks = []
        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
            on_epoch_end=lambda *_: marks.append(time.perf_counter()),
        )
        peak = measure.peak_of(
            lambda: model.fit(batch, verbose=0, shuffle=False, callbacks=[clock])
        )
        return model.history.history["loss"][0], peak, marks[1] - marks[0]

    pair = []
    for switch in (msg.disable, msg.enable):
        model = keras_hub.models.CausalLM.from_preset(
            f"hf://{LLAMA}", preprocessor=None, dtype="float32"
        )
        model.compile(keras.optimizers.Adam(5e-5))
        pair.append(switch(model))
    # By step, side and figure. The first step traces, and makes Adam's state.
    steps = np.array([list(map(step, pair)) for _ in range(1 + rounds)])
    losses, peaks, seconds = steps[..., 0], steps[1:, :, 1].max(0), steps[1:, :, 2]
    for side, label in enumerate(("plain", "enable")):
        yield {
            "model": LLAMA,
            "gradients": label,
            "MiB": round(peaks[side] / measure.MIB),
            "less by": round(peaks[0] / peaks[side], 2),
            "step s": round(np.median(seconds[:, side]), 1),
            "time": round(np.median(seconds[:, side] / seconds[:, 0]), 2),
            "first loss": round(losses[0, side], 4),
            "last loss": round(losses[-1, side], 4),
            "error in losses": float(f"{np.abs(losses[:, side] / losses[:, 0] - 1).max():.0e}"),
        }


def length(_: int) -> Iterator[Row]:
    """Memory alone, for two of LM-4's blocks."""
    for tokens in (512, 1024, 2048, 4096):
        work = models.workload(models.gpt(2, length=tokens, words=32768), 1)
        field = [plain(work), ours("no chunks", work, chunking=False), ours("default", work)]
        for row in candidates.compare("lm-2", field, work.model.variables, rounds=0):
            yield {"length": tokens, **row}
