"""`largest_batch`: the largest batch that fits, found from plans alone."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from .._options import Checkpoints, MemoryBudget, ShapeHints, parse_bytes, parse_options
from .._pipeline.choice import BELOW_FLOOR, BelowFloorError
from .._pipeline.stages import differentiate
from .._report.plan import Plan, remember
from .._report.units import format_bytes
from .._tensorflow import autograph
from ..policies import Policy
from .tape import stock_tape_gradient

# A heap that is nearly full has no free block left that is large enough. This share trains under a
# real cap on the CPU allocator, in the `largest-batch` benchmark. A GPU has the same allocator.
_USABLE = 0.85
# Where memory does not grow with the batch, the search stops here.
_LARGEST = 2**24


@autograph.unconverted
def largest_batch(
    loss_fn: Callable[..., Any],
    batch: Any,
    *,
    device_memory: int | str,
    checkpoints: Checkpoints = "auto",
    memory_budget: MemoryBudget = None,
    policy: Policy | None = None,
    shape_hints: ShapeHints = None,
) -> int:
    """The largest batch whose step, with its weights and inputs, fits in `device_memory`.

    It traces and plans `loss_fn` at several sizes, and runs nothing. The optimizer's state is not
    seen, so take it off `device_memory`.

    Args:
        loss_fn: `loss_fn(*batch)` is a scalar.
        batch: Example arguments of any batch size, which is their first axis. Scalars and Python
            values are passed as they are.
        device_memory: Bytes, or text such as "16GiB".
        checkpoints, memory_budget, policy, shape_hints: As in `gradients`. A budget of 1 asks
            about the plain step.

    >>> msg.largest_batch(loss_fn, (x,), device_memory="1GiB") > 100_000
    True
    """
    total = parse_bytes("device_memory", device_memory)
    options = parse_options(checkpoints, memory_budget, policy, shape_hints)
    arguments = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    leaves = tf.nest.flatten(arguments)
    batched = [i for i, leaf in enumerate(leaves) if len(getattr(leaf, "shape", ())) > 0]
    if not batched:
        raise ValueError(
            "batch holds no array with a batch axis. Pass one example batch of arrays."
        )

    plans: dict[int, Plan | None] = {}

    @tf.function
    @autograph.unconverted
    def step(tensors: list[tf.Tensor]) -> Any:
        fed = dict(zip(batched, tensors, strict=True))
        args = tf.nest.pack_sequence_as(arguments, [fed.get(i, x) for i, x in enumerate(leaves)])
        with tf.GradientTape() as tape:
            loss = autograph.converted(loss_fn)(*args)
        if not tf.is_symbolic_tensor(loss) or loss.shape.rank not in (0, None):
            raise ValueError(f"loss_fn must return a scalar tensor, not {loss!r}.")
        stock = partial(stock_tape_gradient, tape, [loss], tape.watched_variables())
        gradients, plans[tensors[0].shape[0]] = differentiate([loss], [None], stock, options)
        return loss, gradients

    def needs(size: int) -> float:
        specs = [tf.TensorSpec([size, *leaves[i].shape[1:]], leaves[i].dtype) for i in batched]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", f".*{BELOW_FLOOR}")
            try:
                held = [*specs, *step.get_concrete_function(specs).variables]
            except BelowFloorError:
                return float("inf")
        plan = plans[size]
        resident = sum(t.shape.num_elements() * tf.as_dtype(t.dtype).size for t in held)
        return float(resident + (plan.peak_bytes if plan else 0) / _USABLE)

    size = _search(needs, total, start=max(leaves[batched[0]].shape[0] or 1, 1))
    if not size:
        raise ValueError(
            f"Not even a batch of 1 fits in device_memory={format_bytes(total)} under these "
            "options. Try memory_budget=0, shorter inputs or a smaller model."
        )
    if plan := plans[size]:
        remember(plan)
    return size


def _search(needs: Callable[[int], float], total: int, start: int) -> int:
    """The largest size that fits, to 2%. Memory is nearly linear in it, so secants are quick."""
    fits, fails = 0, _LARGEST + 1
    size, previous = start, (0, 0.0)
    while fails - fits > max(1, fits // 50):
        need = needs(size)
        fits, fails = (size, fails) if need <= total else (fits, size)
        slope = (need - previous[1]) / (size - previous[0])
        guess = size + (total - need) / slope if 0 < slope < float("inf") else float("inf")
        if not fits - 1 < guess < fails + 1:
            guess = min((fits + fails) / 2, 8 * size)
        step = max(1, fits // 50)
        previous, size = (size, need), int(min(max(guess, fits + step), fails - 1))
    return fits
