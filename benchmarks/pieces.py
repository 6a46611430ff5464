"""Keras's compiled step, plain and in pieces: its peak, the wait for it, and its work."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from . import measure  # isort: skip


import memory_saving_gradients as msg
from memory_saving_gradients._tensorflow import runtime
from memory_saving_gradients._transforms.pieces import counting, entry

from . import apart, compiled, models
from .candidates import Row


def _wide_gpt(blocks: int) -> models.Workload:
    return models.workload(models.gpt(blocks, length=1024, width=256, words=8000), 4)


# Each model, and its budget.
MODELS: dict[str, tuple[Callable[[], models.Workload], float | None]] = {
    "ResNet50 in bfloat16": (lambda: models.by_name("resnet50-bfloat16"), None),
    "U-Net-3D at 128": (lambda: models.by_name("unet-3d-128"), None),
    "U-Net-2D at 2048": (lambda: models.by_name("unet-2d-2048"), 0.25),
    "Wide GPT-12": (lambda: _wide_gpt(12), 0.3),
    "Wide GPT-48": (lambda: _wide_gpt(48), 0.3),
}


def pieces(_: int) -> Iterator[Row]:
    """Keras's own step with Adam, under XLA. Each side runs in a process of its own.

    A wait is the processor seconds to the end of the second step. The mock tries out no kernels,
    which takes a card most of its wait.
    """
    for name in apart.chosen(MODELS):
        plain, ours = (apart.alone(_step, name, is_ours) for is_ours in (False, True))
        yield {
            "model": name,
            "budget": MODELS[name][1] or "default",
            "plain MiB": plain["MiB"],
            "plain wait": plain["wait"],
            **ours,
        }


def _step(name: str, is_ours: bool) -> Row:
    build, budget = MODELS[name]
    work = build()
    work.model.compile("adam", models.cross_entropy, jit_compile=True)
    if is_ours:
        msg.enable(work.model, memory_budget=budget)
    return stepped(work.model, (work.inputs, work.labels))


def stepped(model: Any, batch: Any) -> Row:
    """The peak of a compiled model's training step, the wait for it, and its pieces' work."""
    model.optimizer.build(model.trainable_variables)
    model.make_train_function()
    warnings.filterwarnings("ignore", ".*more than doubles")

    def step() -> Any:
        return model.train_function([batch])

    start = time.process_time()
    with mock.patch.object(entry, "run_in_turn", wraps=entry.run_in_turn) as built:
        step()
        step()
    wait = time.process_time() - start
    row: Row = {"MiB": round(measure.working_memory(step) / measure.MIB), "wait": round(wait)}
    return row | work_of_pieces(*built.call_args.args[:3]) if built.called else row


def work_of_pieces(layout: Any, parts: Any, programs: Any) -> Row:
    works = {
        own: compiled.work_in(runtime.compiled(own.function, *counting.arguments(layout, part)))
        for own, part in dict(zip(programs, parts, strict=True)).items()
    }
    return {
        "pieces": len(parts),
        "that differ": len(works),
        "GiB moved": round(sum(works[own].moved for own in programs) / 2**30, 1),
        "GFLOPs": round(sum(works[own].flops for own in programs) / 1e9),
    }
