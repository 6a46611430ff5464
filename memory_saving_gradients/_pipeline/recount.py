"""Has XLA count a compiled function of the user's own, and warns if that passes its limit.

The library does not run such a function, and so cannot trace it again with a leaner plan.
"""

import logging
import warnings
from collections.abc import Sequence

import tensorflow as tf

from .._analysis.shapes import Shapes
from .._options import Options
from .._report.plan import counted, details_of, remember
from .._report.units import format_bytes
from .._tensorflow import functions, runtime
from .compiler import fits_the_device, is_roomy, limit_of
from .planning import Outcome

logger = logging.getLogger("memory_saving_gradients")

PASSED_UNDER_XLA = "is passed under XLA"


def may_recount(graph: tf.Graph, every: Sequence[Options]) -> bool:
    """Whether a compiled graph has a limit that no one else checks, and can be compiled alone."""
    is_outermost = len(functions.graphs_around(graph)) == 1 and not graph.deferred_external_captures
    is_own = not any(options.owner or options.checked for options in every)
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

    def check(self, outcome: Outcome) -> None:
        """Compiles the rewritten function at the planned sizes, if those are known."""
        plan, options = outcome.plan, outcome.task.options
        budget, specs = options.budget, self._specs(outcome.task.shapes)
        share = budget.amount if budget and budget.is_share else 0
        is_open = options.may_be_passed and not details_of(plan).is_below_floor
        if specs is None or not (is_open and fits_the_device(plan)):
            return
        if not share and is_roomy(options, plan):
            return
        try:
            used = self._count(functions.define_function(self._graph), specs)
            limit = limit_of(options, plan, plan.plain_peak_bytes)
            if used > limit.bytes and limit.is_share and fits_the_device(plan, is_plain=True):
                limit = limit_of(options, plan, self._count(self._plain, specs))
        except (ValueError, tf.errors.OpError):
            # XLA may need an argument's value. Any other error comes again when the step is run.
            logger.info("XLA could not count the step.", exc_info=True)
            return
        remember(counted(plan, used))
        if used > limit.bytes:
            options.said.add(PASSED_UNDER_XLA)
            warnings.warn(
                f"{limit.asked} {PASSED_UNDER_XLA}, which orders and fuses ops itself: it gives "
                f"the step {format_bytes(used)}, against {format_bytes(limit.bytes)}. Pass a lower "
                "limit or jit_compile=False, or use enable, which corrects its plan.",
                stacklevel=2,
            )

    def _specs(self, shapes: Shapes) -> list[tf.TensorSpec] | None:
        """The arguments at their static or hinted shapes. None if any is only assumed."""
        graph, specs = self._graph, []
        for given in graph.inputs[: len(graph.inputs) - len(graph.external_captures)]:
            is_hinted = shapes.is_hinted(given.name) and given.op in shapes
            if given.dtype == tf.resource or not (is_hinted or given.shape.is_fully_defined()):
                return None
            specs.append(tf.TensorSpec(shapes.of(given) if is_hinted else given.shape, given.dtype))
        return specs

    def _count(self, function: object, specs: list[tf.TensorSpec]) -> int:
        return runtime.defined_bytes(function, specs, self._graph.external_captures)
