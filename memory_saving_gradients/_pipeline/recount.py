"""Checks the limit of a step that the user runs, where the step cannot warn as it runs.

XLA counts a compiled function, and a count that passes the limit is a warning: the library cannot
trace such a function again with a leaner plan. A limit that nothing can check is a warning too.
"""

import logging
import warnings
from collections.abc import Sequence

import tensorflow as tf

from .._ops import traits
from .._options import Options
from .._report.plan import counted, details_of, remember
from .._report.units import format_bytes
from .._tensorflow import functions, runtime
from .._transforms.pieces.counting import REFUSALS, arguments_of, count_whole
from .._transforms.size_check import is_watched
from .compiler import fits_the_device, is_roomy, limit_of
from .planning import Outcome

logger = logging.getLogger("memory_saving_gradients")

PASSED_UNDER_XLA = "is passed under XLA"
UNCHECKED = "may not hold"
_SAID = (PASSED_UNDER_XLA, UNCHECKED)


def may_recount(graph: tf.Graph, every: Sequence[Options]) -> bool:
    """Whether a compiled graph has a limit that no one else checks, and can be compiled alone."""
    is_outermost = len(functions.graphs_around(graph)) == 1
    is_own = all(options.programs is None for options in every)
    is_limited = any(o.may_be_passed and PASSED_UNDER_XLA not in o.said for o in every)
    return (
        is_outermost
        and is_own
        and is_limited
        and tf.compat.v1.executing_eagerly_outside_functions()
    )


class Recount:
    def __init__(self, graph: tf.Graph) -> None:
        """Make it before the finished graph is rewritten. A share is one of that plain step."""
        self._graph, self._plain = graph, functions.define_function(graph)

    def check(self, outcome: Outcome) -> bool:
        """Compiles the rewritten function at the planned sizes, and says whether it could."""
        plan, options = outcome.plan, outcome.task.options
        budget, specs = options.budget, arguments_of(self._graph, [outcome.task.shapes])
        share = budget.amount if budget and budget.is_share else 0
        is_open = options.may_be_passed and not details_of(plan).is_below_floor
        if specs is None or not (is_open and fits_the_device(plan)):
            return False
        if not share and is_roomy(options, plan):
            return False
        try:
            used = count_whole(self._graph, specs)
            limit = limit_of(options, plan, plan.plain_peak_bytes)
            if used > limit.bytes and limit.is_share and fits_the_device(plan, is_plain=True):
                captured = functions.captured_values(self._graph)
                plain = sum(runtime.compiled_blocks(self._plain, specs, captured))
                limit = limit_of(options, plan, plain)
        except REFUSALS:
            logger.info("XLA could not count the step.", exc_info=True)
            return False
        remember(counted(plan, used, is_below_floor=False))
        if used > limit.bytes:
            options.said.add(PASSED_UNDER_XLA)
            warnings.warn(
                f"{limit.asked} {PASSED_UNDER_XLA}, which orders and fuses ops itself: it gives "
                f"the step {format_bytes(used)}, against {format_bytes(limit.bytes)}. Pass a lower "
                "limit or jit_compile=False, or use enable, which corrects its plan.",
                stacklevel=2,
            )
        return True


def warn_if_unchecked(outcome: Outcome) -> None:
    """Call it for a step that XLA has not counted. Keras's steps are measured instead."""
    limit, options = outcome.limit, outcome.task.options
    is_told = outcome.advice.is_below_floor or not options.said.isdisjoint(_SAID)
    is_own = not (options.owner or options.programs)
    if limit and options.may_be_passed and is_own and not is_told and (why := _doubt(outcome)):
        options.said.add(UNCHECKED)
        warnings.warn(f"{limit.asked} {UNCHECKED}, since {why}", stacklevel=2)


def _doubt(outcome: Outcome) -> str | None:
    """Why a step could pass its limit with no one to see it, and the way out."""
    step, guesses = outcome.task.step, outcome.guesses
    target, is_share = step.target, outcome.limit and outcome.limit.is_share
    if guesses.names and (target.may_be_compiled or (target.is_session and not is_share)):
        return (
            f"the size of {guesses.names[0]} is a guess, which "
            f"{'XLA' if target.may_be_compiled else 'a Session'} cannot check as it runs. Pass the "
            "largest shapes as shape_hints, and give loops maximum_iterations."
        )
    if target.may_be_compiled and (is_share or not is_roomy(outcome.task.options, outcome.plan)):
        return (
            "XLA orders and fuses ops itself, and could not count this step. Measure it with "
            "profile, or put jit_compile=True on the outermost function, where it is counted."
        )
    calls = (op for op in step.forward if op.type in traits.CALLS and target.on(op).is_gpu)
    if not target.is_compiled and (call := next(filter(functions.may_be_swapped, calls), None)):
        return (
            f"TensorFlow may swap {call.name} for a cuDNN kernel after planning. Use a cell, as in "
            "RNN(LSTMCell(...)), or enable, whose steps are measured."
        )
    hidden = [op for op in guesses.loops if not is_watched(op, outcome.task.shapes)]
    if hidden and not is_share:
        return (
            f"the length of a loop inside {hidden[0].name} is a guess, which cannot be checked "
            "there. Give it maximum_iterations, or use enable, whose steps are measured."
        )
    return None
