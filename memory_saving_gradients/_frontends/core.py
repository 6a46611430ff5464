"""The path that every way in takes: stock gradients, a plan, and the rewrite."""

import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

import memory_saving_gradients as settings

from .. import policies
from .._graph import private
from .._graph.calls import opened_calls
from .._graph.checkpoints import Selection, select
from .._graph.describe import describe
from .._graph.extract import Extraction, extract
from .._graph.rewrite import rewrite
from .._graph.shapes import Shape, infer_shapes, resolve_hints
from .._graph.step import Step, find_step, tensors_in
from .._options import Budget, Options
from .._planner import ordering, search
from .._planner.ordering import Schedule
from .._planner.simulator import simulate
from .._report.plan import Plan, remember
from .._report.units import format_bytes

logger = logging.getLogger("memory_saving_gradients")

# Plans aim this far under a budget. The allocator rounds kept tensors up by a few percent, and the
# estimate of the plain peak, which a share is taken of, may be as much too high.
_SAFETY = 0.93


BELOW_FLOOR = "is below this step's floor"


class BelowFloorError(ValueError):
    pass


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
    extraction = extract(step, shapes, selection, options, settings.MIN_CHECKPOINT_NODE_SIZE)
    problem = extraction.problem
    plain = ordering.unordered(simulate(problem, 0 * problem.most))
    chosen, notes = _choose(extraction, selection, options, plain)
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


def _choose(
    extraction: Extraction, selection: Selection, options: Options, plain: Schedule
) -> tuple[Schedule, list[str]]:
    """The schedule to run, which is `plain` itself if the graph is best left alone, and why."""
    problem, budget = extraction.problem, options.budget
    forced = problem.least.any()
    if budget is not None:
        limit = budget.in_bytes(plain.peak)
        if plain.peak <= limit and not forced:
            return plain, ["Nothing is recomputed: the plain step fits the budget."]
        trace = search.within_budget(problem, limit * _SAFETY - problem.slack)
        chosen = ordering.schedule(trace, limit * _SAFETY)
        if chosen.peak > limit and budget.amount:
            _report_floor(budget, chosen.peak, plain.peak, selection, options)
    elif selection.is_automatic:
        chosen = ordering.schedule(search.lowest_peak(problem), 0)
    elif selection.tensors:
        chosen = ordering.schedule(search.between_checkpoints(problem), 0)
    else:
        chosen = plain
    if forced or (chosen.peak < plain.peak and (len(chosen.trace.copied) or budget)):
        return chosen, []
    reason = f"Nothing is recomputed: {_why_not(extraction, selection)}."
    logger.warning("%s See print(memory_saving_gradients.last_plan()).", reason)
    return plain, [reason]


def _why_not(extraction: Extraction, selection: Selection) -> str:
    problem = extraction.problem
    if not selection.is_automatic and not selection.tensors:
        return "the loss depends on none of the checkpoints"
    if not problem.saved:
        return "the backward pass reads no activations"
    owners = [extraction.tensors[tensor].op for tensor in sorted(problem.saved)]
    if all(op in extraction.obstacles for op in owners):
        op = owners[len(owners) // 2]
        return f"no activation may be, {op.name!r} for one, as {extraction.obstacles[op]}"
    if not selection.is_automatic:
        return 'these checkpoints do not lower the peak, though checkpoints="memory" may'
    return "the peak is held by gradients, scratch space or tensors that are needed together"


def _report_floor(
    budget: Budget, floor: int, plain: int, selection: Selection, options: Options
) -> None:
    binding = [f"the policy {policies._label(options.policy)}"] if options.policy else []
    if selection.strategy == "speed":
        binding.append('checkpoints="speed"')
    if selection.tensors:
        binding.append("the given checkpoints")
    asked = f"{budget.amount:g}" if budget.is_share else format_bytes(budget.amount)
    message = (
        f"memory_budget={asked} {BELOW_FLOOR}"
        f"{' under ' + ' and '.join(binding) if binding else ''}: {format_bytes(floor)} "
        f"({floor} bytes, {floor / plain:.0%} of the plain peak)."
    )
    ways = f"Raise the budget{', keep less' if binding else ''} or use a smaller batch."
    if not budget.is_share:
        raise BelowFloorError(f"{message} {ways}")
    warnings.warn(f"{message} The floor's plan is used. {ways}", stacklevel=2)


def _publish(plan: Plan) -> None:
    remember(plan)
    # Warnings are the one level that shows without any set-up, which is what the flag promises.
    logger.log(logging.WARNING if settings.DEBUG_LOGGING else logging.INFO, "%s", plan)
