"""Picks the schedule that the options ask for, or says why the graph is best left alone."""

import logging
import warnings

from .. import policies
from .._graph.checkpoints import Selection
from .._graph.extract import Extraction
from .._options import Budget, Options
from .._planner import ordering, search
from .._planner.ordering import Schedule
from .._report.units import format_bytes

logger = logging.getLogger("memory_saving_gradients")

# Plans aim this far under a budget. The allocator rounds kept tensors up by a few percent, and the
# estimate of the plain peak, which a share is taken of, may be as much too high.
_SAFETY = 0.93

BELOW_FLOOR = "is below this step's floor"


class BelowFloorError(ValueError):
    pass


def choose(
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
            floor = chosen.peak if forced else min(chosen.peak, plain.peak)
            _report_floor(budget, floor, plain.peak, selection, options)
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
