"""The path that every planned way in takes: stock gradients, and then the stages in order."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import memory_saving_gradients as settings

from .._analysis.checkpoints import Selection, select
from .._analysis.extract import extract
from .._analysis.folding import folded
from .._analysis.shapes import Shapes, infer_shapes, resolve_hints
from .._analysis.step import GradientCall, Step, find_step, tensors_in
from .._options import Options
from .._planner import ordering
from .._planner.simulator import simulate
from .._report.plan import Plan, remember
from .._tensorflow import autograph, graphs
from .._transforms.calls import opened_calls
from .._transforms.edits import Edits
from .._transforms.rewrite import rewrite
from .choice import choose, warn_of_poor_marks
from .describe import describe

logger = logging.getLogger("memory_saving_gradients")

Transformation = Callable[[GradientCall], contextlib.AbstractContextManager[None]]

TRANSFORMATIONS: list[Transformation] = [opened_calls]
"""Each is entered before planning, and may change the graph and the call's tensors. Each is left
after the rewrite, or after a failure, and must then leave the graph computing what it did."""


class _Thread(threading.local):
    depth = 0


_thread = _Thread()


def is_differentiating() -> bool:
    return _thread.depth > 0


@autograph.unconverted
def differentiate(
    losses: Sequence[Any],
    given: Sequence[Any],
    stock: Callable[[list[Any]], Any],
    options: Options,
) -> tuple[Any, Plan | None]:
    """Builds the backward graph with `stock`, which takes the losses' gradients, and rewrites it.

    `given` holds the user's gradient for each loss, or None. Returns the gradients and the plan.
    """
    symbolic = [loss for loss in losses if tf.is_symbolic_tensor(loss)]
    if not symbolic or any(loss.graph is not symbolic[0].graph for loss in symbolic):
        logger.warning("Nothing was rewritten: the losses are not tensors of one graph.")
        return stock(list(given)), None
    graph = symbolic[0].graph
    selection = select(options, symbolic)
    hints = resolve_hints(graph, options.shape_hints)

    first_new = graphs.next_creation_index(graph)
    with graph.as_default(), tf.name_scope("gradients_seed"):
        seeds = [_seed(loss, gradient) for loss, gradient in zip(losses, given, strict=True)]
    _thread.depth += 1
    try:
        gradients = stock(seeds)
    finally:
        _thread.depth -= 1
    call = GradientCall(symbolic, tensors_in(seeds, graph), gradients, selection.tensors, first_new)

    with contextlib.ExitStack() as stack:
        for transformation in TRANSFORMATIONS:
            stack.enter_context(transformation(call))
        step = find_step(call)
        may_grow = options.budget is None or options.budget.is_share
        shapes = infer_shapes(step, hints, may_grow)
        plan = _plan_and_rewrite(step, shapes, selection.of(call.checkpoints), options)
    _publish(plan)
    return call.gradients, plan


def _plan_and_rewrite(step: Step, shapes: Shapes, selection: Selection, options: Options) -> Plan:
    least = settings.MIN_CHECKPOINT_NODE_SIZE
    extraction = extract(step, shapes, selection, options, least)
    plain = ordering.unordered(simulate(folded(extraction), 0 * extraction.problem.most))
    chosen, notes = choose(extraction, selection, options, plain)
    if options.checkpoints == "auto" and selection.tensors and options.budget is None:
        unmarked = extract(step, shapes, Selection("memory"), options, least)
        notes += warn_of_poor_marks(chosen, unmarked, selection)
    with Edits() as edits:
        if chosen is not plain:
            rewrite(extraction, chosen, edits)
        return describe(extraction, selection, plain, chosen, notes)


def _seed(loss: Any, gradient: Any) -> Any:
    """A tensor of our own for a loss's gradient, by which the backward pass can be found."""
    if gradient is not None:
        return tf.identity(gradient)
    if tf.is_symbolic_tensor(loss) and loss.dtype.is_floating:
        return tf.identity(tf.ones_like(loss))
    return None


def _publish(plan: Plan) -> None:
    remember(plan)
    # Warnings are the one level that shows without any set-up, which is what the flag promises.
    logger.log(logging.WARNING if settings.DEBUG_LOGGING else logging.INFO, "%s", plan)
