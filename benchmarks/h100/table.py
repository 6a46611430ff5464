"""The rows of the H100's table: ours, XLA's own rematerialisation, and `jax.checkpoint`."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import memory_saving_gradients as msg
from memory_saving_gradients._options import Budget, Checked, Options
from memory_saving_gradients._pipeline.compiler import check_with_compiler
from memory_saving_gradients._pipeline.stages import differentiate

from .. import models
from . import compiler, steps

MIB = 2**20
GPU = "/gpu:0"
SHARES = (0.5, 0.3)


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

    def checked(label: str, budget: int) -> dict[str, Any]:
        """As under `enable`, with this compiler in the place of TensorFlow's own."""
        options, results = Options(budget=Budget(budget, is_share=False), is_training=True), {}

        def trace(correction: Checked) -> tuple[msg.Plan | None, Callable[[], int]]:
            def gradients(loss: Any, weights: Any) -> Any:
                stock = partial(tf.gradients, loss, weights)
                return differentiate([loss], [None], stock, replace(options, checked=correction))[0]

            program = steps.program(work, gradients, GPU)
            result = results[correction.stretch] = compiler.compiled(program, cache)
            return msg.last_plan(), lambda: result.temporary

        chosen = check_with_compiler(options, trace)
        assert chosen
        return row(label, results[chosen.stretch])

    yield row("plain", plain)
    yield ours("default")
    if (plan := msg.last_plan()) and plan.chunked:
        yield ours("no chunks", chunking=False)
    for share in SHARES:
        yield ours(f"budget {share}", memory_budget=share)
        yield checked(f"{share} in bytes, checked", int(share * plain.temporary))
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
