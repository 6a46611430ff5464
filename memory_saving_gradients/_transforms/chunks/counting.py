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

from ..._analysis.step import Merged
from ..._report import progress
from ..._report.units import format_bytes
from ..._tensorflow import functions, runtime
from ..pieces.counting import REFUSALS
from ..protocol import Building

logger = logging.getLogger("memory_saving_gradients")

_PASSED = "is passed in a loop over chunks that XLA compiles"


def warn_if_passed(step: Building, calls: Mapping[Merged, tf.Operation]) -> None:
    """`calls` has the op that runs each compiled loop."""
    schedule, ops, options = step.choice.schedule, step.choice.change.extraction.ops, step.options
    is_open = options.may_be_passed and not options.owner and _PASSED not in options.said
    if not is_open or step.limit is None or schedule.peak > step.limit:
        return
    trace, count, used = schedule.trace, cache(_count), 0
    for tick, at in enumerate(trace.ticks.tolist()):
        if call := calls.get(ops[at]):
            planned = trace.problem.ops[at]
            own = planned.scratch + sum(trace.problem.sizes[t] for t in planned.outputs)
            specs = tuple(tf.TensorSpec(t.shape, t.dtype) for t in call.inputs)
            found = count(functions.called_function(call), specs)
            used = max(used, int(trace.memory[planned.device, tick]) - own + found)
    if used > step.limit:
        options.said.add(_PASSED)
        warnings.warn(
            f"{step.asked} {_PASSED}: the step takes {format_bytes(used)} there, against "
            f"{format_bytes(step.limit)}. Pass a lower limit, or use enable, which corrects its "
            "plan.",
            stacklevel=2,
        )


def _count(function: Any, specs: tuple[tf.TensorSpec, ...]) -> int:
    progress.say("compiling a loop")
    try:
        return sum(runtime.compiled_blocks(function, list(specs), []))
    except REFUSALS:
        logger.info("XLA could not count a loop.", exc_info=True)
        return 0
