"""The path that every way in takes: stock gradients, a plan, and the rewrite."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

import memory_saving_gradients as settings

from .._graph import private
from .._graph.calls import opened_calls
from .._graph.checkpoints import Selection, select
from .._graph.describe import describe
from .._graph.extract import extract
from .._graph.folding import folded
from .._graph.rewrite import rewrite
from .._graph.shapes import Shape, infer_shapes, resolve_hints
from .._graph.step import Step, find_step, tensors_in
from .._options import Options
from .._planner import ordering
from .._planner.simulator import simulate
from .._report.plan import Plan, remember
from .choice import choose, warn_of_poor_marks

logger = logging.getLogger("memory_saving_gradients")


class _Thread(threading.local):
    depth = 0


_thread = _Thread()


def is_differentiating() -> bool:
    return _thread.depth > 0


def differentiate(
    losses: Sequence[Any],
    given: Sequence[Any],
    stock: Callable[[list[Any]], Any],
    options: Options,
) -> Any:
    """Builds the backward graph with `stock`, which takes the losses' gradients, and rewrites it.

    `given` holds the user's gradient for each loss, or None.
    """
    symbolic = [loss for loss in losses if tf.is_symbolic_tensor(loss)]
    if not symbolic or any(loss.graph is not symbolic[0].graph for loss in symbolic):
        logger.warning("Nothing was rewritten: the losses are not tensors of one graph.")
        return stock(list(given))
    graph = symbolic[0].graph
    selection = select(options, symbolic)
    hints = resolve_hints(graph, options.shape_hints)

    first_new = private.next_creation_index(graph)
    with graph.as_default(), tf.name_scope("gradients_seed"):
        seeds = [_seed(loss, gradient) for loss, gradient in zip(losses, given, strict=True)]
    _thread.depth += 1
    try:
        gradients = stock(seeds)
    finally:
        _thread.depth -= 1

    with opened_calls(symbolic, gradients, first_new) as opened:
        results = tensors_in(opened.gradients, graph)
        step = find_step(
            opened.swapped(symbolic), tensors_in(seeds, graph), results, first_new, opened.shadows
        )
        _plan_and_rewrite(
            step, replace(selection, tensors=opened.swapped(selection.tensors)), hints, options
        )
    return opened.gradients


def _plan_and_rewrite(
    step: Step, selection: Selection, hints: dict[str, Shape], options: Options
) -> None:
    shapes = infer_shapes(step, hints, may_grow=options.budget is None or options.budget.is_share)
    least = settings.MIN_CHECKPOINT_NODE_SIZE
    extraction = extract(step, shapes, selection, options, least)
    plain = ordering.unordered(simulate(folded(extraction), 0 * extraction.problem.most))
    chosen, notes = choose(extraction, selection, options, plain)
    if options.checkpoints == "auto" and selection.tensors and options.budget is None:
        unmarked = extract(step, shapes, Selection("memory"), options, least)
        notes += warn_of_poor_marks(chosen, unmarked, selection)
    plan = describe(extraction, selection, plain, chosen, notes)
    if chosen is not plain:
        rewrite(extraction, chosen)
    _publish(plan)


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
