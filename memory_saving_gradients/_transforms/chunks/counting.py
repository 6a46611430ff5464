"""Holds a limit against XLA's own count of the loops that it compiles, in a step that it does not.

XLA merges and orders a turn's ops itself. Keras's steps are measured, but nothing else would see a
loop of the user's own step take more than was planned.
"""

import logging
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import tensorflow as tf

from ..._analysis.shapes import Shapes
from ..._analysis.step import Merged
from ..._report import progress
from ..._report.units import format_bytes
from ..._tensorflow import functions, runtime
from ..edits import original_of
from ..fallback import surviving
from ..pieces.counting import REFUSALS
from ..protocol import Building

logger = logging.getLogger("memory_saving_gradients")

_PASSED = "is passed in a loop over chunks that XLA compiles"


def warn_if_passed(step: Building, calls: Mapping[Merged, tf.Operation]) -> None:
    """`calls` has the op that runs each compiled loop."""
    options = step.options
    is_open = options.may_be_passed and not options.owner and _PASSED not in options.said
    if not is_open or step.limit is None or step.choice.schedule.peak > step.limit:
        return
    used = 0
    with surviving(step.extraction.step.graph):
        used = _most_in_loops(step, calls)
    if used > step.limit:
        options.said.add(_PASSED)
        warnings.warn(
            f"{step.asked} {_PASSED}: the step takes {format_bytes(used)} there, against "
            f"{format_bytes(step.limit)}. Pass a lower limit, or use enable, which corrects its "
            "plan.",
            stacklevel=2,
        )


def _most_in_loops(step: Building, calls: Mapping[Merged, tf.Operation]) -> int:
    """The most that the step holds while one of these loops runs."""
    ops = step.choice.change.extraction.ops
    trace, count, used = step.choice.schedule.trace, cache(_count), 0
    for tick, at in enumerate(trace.ticks.tolist()):
        if call := calls.get(ops[at]):
            planned = trace.problem.ops[at]
            own = planned.scratch + sum(trace.problem.sizes[t] for t in planned.outputs)
            specs = tuple(_spec(tensor, step.extraction.shapes) for tensor in call.inputs)
            found = count(functions.called_function(call), specs)
            used = max(used, int(trace.memory[planned.device, tick]) - own + found)
    return used


def _spec(tensor: tf.Tensor, shapes: Shapes) -> tf.TensorSpec:
    """A compiled loop's sizes are fixed, but TensorFlow may not have inferred them."""
    shape = tensor.shape if tensor.shape.is_fully_defined() else shapes.of(original_of(tensor))
    return tf.TensorSpec(shape, tensor.dtype)


def _count(function: Any, specs: tuple[tf.TensorSpec, ...]) -> int:
    progress.say("compiling a loop")
    try:
        return sum(runtime.compiled_blocks(function, list(specs), []))
    except REFUSALS:
        logger.info("XLA could not count a loop.", exc_info=True)
        return 0
