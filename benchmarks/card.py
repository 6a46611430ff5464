"""The table for a real card: whole training steps, in TensorFlow and in PyTorch."""

import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from . import apart, sharing
from .sharing import Found, Job


class Model(NamedTuple):
    plain: int
    """The MiB that its plain step is given, or 0 if no card holds that."""
    ours: int
    """The MiB that the other steps are given."""
    limit: dict[str, Any] | None = None
    """Options for a further row of ours."""
    has_blocks: bool = True
    is_compiled: bool = True


MODELS = {
    "resnet-56x512": Model(3500, 2000),
    "resnet50-bfloat16": Model(4500, 3500, has_blocks=False),
    "gpt2-small": Model(10_000, 6000),
    "lm-4": Model(5500, 3500),
    "lm-4 without XLA": Model(5500, 3500, is_compiled=False),
    "lstm-256": Model(4500, 1500, has_blocks=False),
    "unet-2d-2048": Model(8000, 6500, {"memory_budget": 0.25}),
    "unet-3d-128": Model(7000, 5500),
    "unet-3d-256": Model(40_000, 30_000, {"device_memory": "12GiB"}),
    "llama-2048": Model(17_000, 8000),
    "llama-16384": Model(0, 9000),
}
_OTHER = Model(8000, 8000)

BY_HAND, PEER, LEAN_PEER = "tf.recompute_grad", "PyTorch, plain", "PyTorch, lean"
_COLUMNS = ("MiB", "planned MiB", "ms", "time", "first step s", "error", "median error", "failure")


def card(rounds: int) -> Iterator[Found]:
    """Keras's own step with Adam, under XLA unless the name says otherwise, and PyTorch's.

    MiB is the worst peak above what is held between steps. Time is over TensorFlow's plain step.
    The first step is in processor seconds, since the jobs compile side by side. Errors are of the
    first gradients, in the worst and the median tensor. With TF32 and half precision, two plain
    runs differ too. `tf.recompute_grad` wraps each block. Lean PyTorch has fused attention, a
    checkpoint round each block, and a language model's loss in chunks. The Llama is 3.2 1B with
    LoRA in bfloat16, and needs the `llm` extra.
    """
    size, is_real = apart.alone(_call, "card_steps", "facts")
    has_peer = is_real and importlib.util.find_spec("torch") and apart.alone(_has_cuda)
    names = apart.chosen(MODELS)
    jobs = {
        (name, way): Job(f"{name}, {way}", mebibytes, partial(run, rounds * is_real))
        for name in names
        for way, mebibytes, run in _ways(name, size, bool(has_peer))
    }
    # The largest go first, so that small ones fill the card at the end.
    order = sorted(jobs, key=lambda key: -jobs[key].mebibytes)
    found = dict(zip(order, sharing.run_all([jobs[key] for key in order], size), strict=True))
    for name, way in jobs:
        own, plain = found[name, way], found.get((name, "plain"), {})
        if "ms" in own and "ms" in plain:
            own["time"] = round(own["ms"] / plain["ms"], 2)
        if is_real and "gradients" in own and "gradients" in plain and own is not plain:
            own |= _call("card_steps", "errors", own["gradients"], plain["gradients"])
        yield {"model": name, "way": way} | {column: own.get(column) for column in _COLUMNS}


def _ways(name: str, size: int, has_peer: bool) -> Iterator[tuple[str, int, Any]]:
    model, built = MODELS.get(name, _OTHER), name.split()[0]
    steps: dict[str, tuple[int, Any]] = {"plain": (model.plain, None)}
    steps[BY_HAND] = model.plain * model.has_blocks, BY_HAND
    steps["ours"] = model.ours, {}
    for option, value in (model.limit or {}).items():
        steps[f"ours, {option}={value}"] = model.ours, model.limit
    if has_peer and name in MODELS and model.is_compiled:
        steps |= {PEER: (model.plain, False), LEAN_PEER: (model.ours * model.has_blocks, True)}
    for way, (mebibytes, how) in steps.items():
        if cap := min(mebibytes, size):
            ours = ("card_steps", "step", built, model.is_compiled, how, cap)
            args = ("card_peer", "step", built, how) if way in (PEER, LEAN_PEER) else ours
            yield way, cap, partial(_call, *args)


def _call(module: str, function: str, *args: Any) -> Any:
    """Each process imports only the framework that it runs."""
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*args)


def _has_cuda() -> bool:
    return bool(importlib.import_module("torch").cuda.is_available())
