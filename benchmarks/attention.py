"""Fused attention on the mock GPU or a card, and attention that stays in chunks on a CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from . import measure  # isort: skip

import keras
import tensorflow as tf

import memory_saving_gradients as msg
from memory_saving_gradients._report.plan import details_of

from . import apart, candidates, gpu, models, pieces
from .candidates import Row
from .families import FAMILIES

_LENGTH = 1024
# Each length of the Llama, with its budgets.
_LLAMAS = {2048: (None, "1200MiB"), 16384: (None, "2500MiB"), 65536: ("8000MiB",)}


def families(_: int) -> Iterator[Row]:
    """Two blocks of width 64 in bfloat16, on two examples of 1,024 tokens, of which one is padded.

    The step takes gradients with a tape, under XLA. "Unfused" has `fused_attention=False`. The
    models of KerasHub need the `llm` extra.
    """
    return apart.each(_family, FAMILIES, 0)


def _family(name: str, _: int) -> Iterator[Row]:
    gpu.card()
    built, row = FAMILIES[name](_LENGTH), dict[str, Any](model=name)
    unfused = partial(msg.GradientTape, fused_attention=False)
    for label, tape in (
        ("plain", tf.GradientTape),
        ("unfused", unfused),
        ("fused", msg.GradientTape),
    ):
        step = built.step(tape, jit_compile=True)
        row[f"{label} MiB"] = round(measure.working_memory(step) / measure.MIB)
    yield row | {"the plan says": _routes()}


def _routes() -> str:
    plan = msg.last_plan()
    assert plan
    notes = (n for n in details_of(plan).notes if n.startswith(("Fused attention", "Not fused")))
    return "; ".join(note.split(", ")[1].rstrip(".") for note in notes)


def llama(_: int) -> Iterator[Row]:
    """Llama 3.2 1B from KerasHub, with LoRA in bfloat16: Keras's own step with Adam, under XLA.

    A peak is above the weights. The bytes and FLOPs are those on the side of each
    run-time test that takes the kernel's own mask.
    """
    for length in map(int, apart.chosen(map(str, _LLAMAS))):
        for budget in _LLAMAS[length]:
            yield {"tokens": length, "budget": budget or "default"} | apart.alone(
                _llama, length, budget
            )


def _llama(length: int, budget: str | None) -> Row:
    model, batch = gpu.llama_of(length)
    model.compile(optimizer=keras.optimizers.Adam(1e-5), jit_compile=True)
    return pieces.stepped(msg.enable(model, memory_budget=budget), batch)


def causal(rounds: int) -> Iterator[Row]:
    """The reference GPT with two blocks, and with its dropout, at 8,192 tokens and batch 1."""
    work = models.workload(models.gpt(2, length=8192), 1)
    both = [candidates.plain(work), candidates.ours("default", work)]
    yield from candidates.compare("gpt-2x1, 8,192 tokens", both, work.model.variables, rounds)
