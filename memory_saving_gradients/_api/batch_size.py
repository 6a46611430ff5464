"""`largest_batch`: the largest batch that fits, found from plans alone."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from .._analysis.contents import callees
from .._analysis.step import ancestry
from .._options import (
    Checkpoints,
    MemoryBudget,
    Options,
    ShapeHints,
    parse_device_memory,
    parse_options,
)
from .._pipeline.advice import BELOW_FLOOR, NEAR_FLOOR, SLOW, BelowFloorError
from .._pipeline.limits import Limit, device_total, working_room
from .._pipeline.planning import plans_of
from .._pipeline.recount import PASSED_UNDER_XLA
from .._pipeline.stages import differentiate
from .._report.plan import Plan, details_of, remember
from .._report.units import format_bytes
from .._target import device_name
from .._tensorflow import autograph, functions, programs
from .._tensorflow.keras_classes import is_keras
from .._tensorflow.keras_metrics import named_metrics
from ..policies import Policy
from . import switch
from .tape import stock_tape_gradient

# Where memory does not grow with the batch, the search stops here.
_LARGEST = 2**24
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")


@autograph.unconverted
def largest_batch(
    loss_fn: Any,
    batch: Any,
    *,
    device_memory: int | str,
    checkpoints: Checkpoints = "auto",
    memory_budget: MemoryBudget = None,
    policy: Policy | None = None,
    shape_hints: ShapeHints = None,
    chunking: bool | None = None,
    fused_attention: bool = True,
) -> int:
    """The largest batch whose step, with its weights and inputs, fits in `device_memory`.

    It traces and plans the step at several sizes, and runs nothing. For a model that uses XLA, the
    compiler has the last word.

    Args:
        loss_fn: A compiled Keras model, whose optimizer and metrics are counted. Or a function for
            which `loss_fn(*batch)` is a scalar: then take the optimizer's state off the memory.
        batch: Example arguments of any batch size, which is their first axis. Scalars and Python
            values are passed as they are.
        device_memory: Bytes, text such as "16GiB", or "auto".
        checkpoints, memory_budget, policy, shape_hints, chunking, fused_attention: As in
            `gradients`. A budget of 1 asks about the plain step.

    >>> msg.largest_batch(loss_fn, (x,), device_memory="1GiB") > 100_000
    True
    """
    device = device_name("")
    total = device_total(parse_device_memory(device_memory), device)
    options = parse_options(
        checkpoints, memory_budget, policy, shape_hints, None, chunking, fused_attention
    )
    is_model = is_keras(loss_fn, "Model") and getattr(loss_fn, "optimizer", None) is not None
    arguments = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
    leaves = tf.nest.flatten(arguments)
    batched = [i for i, leaf in enumerate(leaves) if len(getattr(leaf, "shape", ())) > 0]
    if not batched:
        raise ValueError(
            "batch holds no array with a batch axis. Pass one example batch of arrays."
        )

    is_compiled = is_model and loss_fn.jit_compile is True
    options.said.add(PASSED_UNDER_XLA)  # Or every size that is tried would be compiled.

    @autograph.unconverted
    def step(options: Options, *tensors: tf.Tensor) -> Any:
        fed = dict(zip(batched, tensors, strict=True))
        args = tf.nest.pack_sequence_as(arguments, [fed.get(i, x) for i, x in enumerate(leaves)])
        return (
            _train(loss_fn, args, options) if is_model else _differentiate(loss_fn, args, options)
        )

    plans: dict[int, Plan] = {}

    def needs(options: Options, size: int) -> float:
        function = tf.function(partial(step, options), jit_compile=is_compiled or None)
        specs = [tf.TensorSpec([size, *leaves[i].shape[1:]], leaves[i].dtype) for i in batched]
        options.said.difference_update([text for text in options.said if BELOW_FLOOR in text])
        with warnings.catch_warnings(record=True) as said, programs.owning:
            warnings.filterwarnings("ignore", f".*({SLOW}|{NEAR_FLOOR})")
            warnings.filterwarnings("always", f".*{BELOW_FLOOR}")
            try:
                traced = function.get_concrete_function(*specs)
            except BelowFloorError:
                return float("inf")
        for warning in said:
            if BELOW_FLOOR not in str(warning.message):
                warnings.warn(warning.message, stacklevel=4)
            elif not options.may_grow:
                return float("inf")
        if not plans_of(traced.graph):
            raise ValueError(
                "The model's train_step takes no gradients that can be planned. It must call "
                "tf.GradientTape or tf.gradients outside any loop or nested tf.function."
            )
        plan = plans[size] = max(plans_of(traced.graph), key=lambda plan: plan.peak_bytes)
        # The plan may have been made before the optimizer had any state.
        held = (*specs, *traced.variables)
        resident = sum(t.shape.num_elements() * tf.as_dtype(t.dtype).size for t in held)
        peak: float = plan.peak_bytes
        if not is_compiled:
            heap, details = Limit(total, "", str, has_holes=True), details_of(plan)
            peak = heap.need(plan.peak_bytes, details.spread, details.has_lists)
        # The share of what is left that can be used depends on how much is held.
        room = working_room(total, resident, device, is_compiled)
        return float(resident + peak * ((total - resident) / room if room else 1))

    size = _search(partial(needs, options), total, start=max(leaves[batched[0]].shape[0] or 1, 1))
    if is_compiled:
        counted = replace(options, programs={}, is_counted=True)
        size = _search(partial(needs, counted), total, start=max(size, 1))
    if not size:
        raise ValueError(
            f"Not even a batch of 1 fits in device_memory={format_bytes(total)} under these "
            "options. Try memory_budget=0, shorter inputs or a smaller model."
        )
    remember(plans[size])
    return size


def _train(model: Any, batch: tuple[Any, ...], options: Options) -> Any:
    """The class's own step, whatever `enable` has put on the model."""
    step = type(model).train_step
    if isinstance(step, tf.types.experimental.GenericFunction):
        step = autograph.python_function(step)
    with named_metrics, switch.in_this_thread(lambda: options):
        return autograph.converted(step)(model, batch if batch[1:] else batch[0])


def _differentiate(loss_fn: Callable[..., Any], args: tuple[Any, ...], options: Options) -> Any:
    with tf.GradientTape() as tape:
        loss = autograph.converted(loss_fn)(*args)
    if not tf.is_symbolic_tensor(loss) or loss.shape.rank not in (0, None):
        raise ValueError(f"loss_fn must return a scalar tensor, not {loss!r}.")
    if _takes_other_gradients(loss.graph, [loss]):
        raise ValueError(
            "loss_fn takes gradients that its loss does not depend on, as a whole training step "
            "does. Pass a function that only computes the loss, or a compiled Keras model."
        )
    stock = partial(stock_tape_gradient, tape, [loss], tape.watched_variables())
    return loss, differentiate([loss], [None], stock, options)


def _takes_other_gradients(graph: tf.Graph, results: list[tf.Tensor]) -> bool:
    ops, needed = graph.get_operations(), ancestry(results, controls=False)
    made = [op for op in ops if _GRADIENT_SCOPE.search(op.name)]
    bodies = (functions.function_graph(graph, name) for op in ops for name in callees(op))
    return (bool(made) and not any(op in needed for op in made)) or any(
        _takes_other_gradients(body, body.outputs[: _visible(body)]) for body in bodies
    )


def _visible(body: tf.Graph) -> int:
    """A tape adds a function's intermediate tensors to its outputs."""
    returned = tf.nest.flatten(body.structured_outputs, expand_composites=True)
    return sum(part is not None for part in returned)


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
