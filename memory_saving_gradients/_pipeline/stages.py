"""The path that every planned way in takes: stock gradients, and then the stages in order."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .._analysis.checkpoints import select
from .._analysis.shapes import infer_shapes, resolve_hints
from .._analysis.step import GradientCall, find_step, tensors_in
from .._options import Options
from .._report.plan import Plan
from .._tensorflow import autograph, graphs
from .._transforms.calls import opened_calls
from .._transforms.fallback import surviving
from .._transforms.loops.hook import noting_pairs
from .openings import keeping
from .planning import plan_or_simplify, publish
from .whole_step import PlannedCall, finish_later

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
        with noting_pairs(graph, None if options.is_plain else keeping(options)):
            gradients = stock(seeds)
    finally:
        _thread.depth -= 1
    call = GradientCall(symbolic, tensors_in(seeds, graph), gradients, selection.tensors, first_new)

    outcome = None
    # A transformation that cannot be left may have broken the graph, so that failure is raised.
    with contextlib.ExitStack() as stack, surviving(graph):
        for transformation in TRANSFORMATIONS:
            stack.enter_context(transformation(call))
        step = find_step(call)
        shapes = infer_shapes(step, hints, options.may_grow)
        selection = selection.of(call.checkpoints)
        outcome = plan_or_simplify(step, shapes, selection, options, [options])
    if outcome is None:
        return call.gradients, None
    finish_later(PlannedCall(call, selection, hints, options, outcome))
    publish(outcome.plan)
    return call.gradients, outcome.plan


def _seed(loss: Any, gradient: Any) -> Any:
    """A tensor of our own for a loss's gradient, by which the backward pass can be found."""
    if gradient is not None:
        return tf.identity(gradient)
    if tf.is_symbolic_tensor(loss) and loss.dtype.is_floating:
        return tf.identity(tf.ones_like(loss))
    return None
