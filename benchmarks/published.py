"""The benchmark of fine-tuning a published model."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

from . import measure  # isort: skip

import keras
import numpy as np

import memory_saving_gradients as msg
from examples.gpt2 import load

from .candidates import Row


def gpt2(rounds: int) -> Iterator[Row]:
    """Adam steps at batch 2 and length 1,024. Both models see the same tokens and dropout."""
    measure.device()
    tokens = np.random.default_rng(0).integers(50257, size=(2, 1025), dtype=np.int32)
    switches = {"plain": msg.disable, "enable": msg.enable}
    losses: dict[str, list[float]] = {label: [] for label in switches}

    def train(model: Any, seen: list[float]) -> None:
        model.reset_metrics()
        seen.append(float(model.train_on_batch(tokens[:, :-1], tokens[:, 1:])))

    steps = []
    for label, switch in switches.items():
        keras.utils.set_random_seed(0)
        model = switch(load("openai-community/gpt2"))
        model.compile(
            keras.optimizers.Adam(5e-5),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
        steps.append(partial(train, model, losses[label]))
    peaks = [measure.working_memory(step) for step in steps]
    times = measure.step_seconds(steps, rounds)
    for label, peak, seconds in zip(switches, peaks, times, strict=True):
        difference = np.abs(np.subtract(losses[label], losses["plain"])).max()
        yield {
            "model": "openai-community/gpt2",
            "gradients": label,
            "MiB": round(peak / measure.MIB),
            "less by": round(peaks[0] / peak, 2),
            "step s": round(median(seconds), 1),
            "time": round(measure.time_ratio(seconds, times[0]), 2),
            "first loss": round(losses[label][0], 4),
            "last loss": round(losses[label][-1], 4),
            "error in losses": float(f"{difference:.0e}"),
        }
