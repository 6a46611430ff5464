"""Picks the schedule that the options ask for, or says why the graph is best left alone."""

import logging
import warnings
from collections import Counter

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
# A plan that leaves more than this share of the peak says why.
_DISAPPOINTING = 0.9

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
    if forced or (budget and chosen.peak < plain.peak):
        return chosen, []
    if chosen.peak >= plain.peak or not len(chosen.trace.copied):
        chosen, outcome = plain, "Nothing is recomputed"
    elif chosen.peak > _DISAPPOINTING * plain.peak:
        outcome = "Little is saved"
    else:
        return chosen, []
    reason = f"{outcome}: {_why_not(extraction, selection, plain.peak)}."
    logger.warning("%s See print(memory_saving_gradients.last_plan()).", reason)
    return chosen, [reason]


def _why_not(extraction: Extraction, selection: Selection, peak: int) -> str:
    problem = extraction.problem
    if not selection.is_automatic and not selection.tensors:
        return "the loss depends on none of the checkpoints"
    hidden = Counter({op: inside.hidden_bytes for op, inside in extraction.contents.items()})
    if 2 * hidden.total() > peak:
        ((op, _),) = hidden.most_common(1)
        return f"loops or conds hold most of the peak, {op.name!r} for one, and they are opaque"
    if not problem.saved:
        return "the backward pass reads no activations"
    owners = [extraction.tensors[tensor].op for tensor in sorted(problem.saved)]
    if all(op in extraction.obstacles for op in owners):
        op = owners[len(owners) // 2]
        return f"no activation may be, {op.name!r} for one, as {extraction.obstacles[op]}"
    if not selection.is_automatic:
        return 'these checkpoints leave the peak high, though checkpoints="memory" may lower it'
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
