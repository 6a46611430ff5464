"""What the mock GPU cannot give: the bytes moved, by us, by XLA itself and by `jax.checkpoint`."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import memory_saving_gradients as msg

from .. import models
from . import compiler, steps

MIB = 2**20
GPU = "/gpu:0"


def rows(name: str, dtype: str, cache: Path) -> Iterator[dict[str, Any]]:
    keras.config.set_dtype_policy(dtype)
    work = models.by_name(name)
    stock = steps.program(work, tf.gradients, GPU)
    plain = compiler.compiled(stock, cache)

    def row(label: str, result: compiler.Compiled, planned: int | None = None) -> dict[str, Any]:
        moved = result.moved / plain.moved
        figures = {
            "model": name,
            "dtype": dtype,
            "gradients": label,
            "MiB": round(result.temporary / MIB),
            "planned MiB": planned and round(planned / MIB),
            "share": round(result.temporary / plain.temporary, 3),
            "bytes moved": None if np.isnan(moved) else round(moved, 2),
        }
        print(" ", *figures.values(), file=sys.stderr, flush=True)
        return figures

    def ours(label: str, **options: Any) -> dict[str, Any]:
        program = steps.program(work, partial(msg.gradients, **options), GPU)
        plan = msg.last_plan()
        return row(label, compiler.compiled(program, cache), plan.peak_bytes if plan else None)

    yield row("plain", plain)
    yield ours("default")
    yield ours("budget 0.5", memory_budget=0.5)
    held = sum(np.asarray(part).nbytes for part in tf.nest.flatten(steps.arguments(work)))
    small_card = 2 * held + plain.temporary // 4
    yield row("XLA's rematerialisation", compiler.compiled(stock, cache, small_card))
    with tempfile.TemporaryDirectory() as folder:
        steps.save_peer(name, dtype, Path(folder))
        peers = [
            (compiler.compiled(path.read_text(encoding="utf-8"), cache), path.stem)
            for path in Path(folder).glob("jax.checkpoint*")
        ]
    if peers:
        best, label = min(peers)
        yield row(label, best)
