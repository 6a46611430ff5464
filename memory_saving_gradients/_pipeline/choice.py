"""Picks the schedule that the options ask for, or says why the graph is best left alone."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median_low

from .._analysis import recomputable
from .._analysis.checkpoints import Selection
from .._analysis.extract import Extraction, spared_bytes
from .._mistakes import UsageError
from .._options import Options
from .._planner import ordering, search
from .._planner.ordering import Schedule
from .._planner.problem import Problem
from .._report.units import format_bytes
from .._tensorflow import op_types
from ..policies import _label
from .closed import why_closed
from .limits import Limit

# Plans aim this far under a budget. On the benchmark models on a CPU, the allocator rounds kept
# tensors up by a few percent, and the plain peak that a share is taken of is as much too high.
_SAFETY = 0.93
# In the audit, the many small tensors that loops keep took up to a sixth more than their bytes.
_SAFETY_WITH_LOOPS = 0.83
# A small tensor cut from a free block leaves the rest to be handed whole to one of half its size.
# Beyond the margin above, that has cost a step this many of its largest tensors.
_ROUNDED_BLOCKS = 2
# In the audit, rounding took at most this much more of a budget in bytes.
_MOST_ROUNDING = 0.11
# Among like tensors that happens most. On a busy CPU, a rare step of a stack of them was counted
# up to this many over its plan, which a budget of a few dozen feels.
_LIKE_BLOCKS = 5
_MOST_FOR_LIKE_BLOCKS = 0.25
# Tensors under this share of the largest, such as statistics and shapes, are not typical.
_SMALL = 1 / 16
# A plan that leaves more than this share of the peak says why. Peaks vary by a tenth anyway.
_DISAPPOINTING = 0.9
# A reason to keep tensors is named as the cause if they make up this share of the peak.
_MAIN_CAUSE = 1 / 3
# Marks placed evenly by hand come within 1.2x of the planner on the benchmark models.
_POOR_MARKS = 1.5

_V1 = "Nothing inside v1 control flow is recomputed: use its v2 form, with checkpoint or scan"
_NEAR_FLOOR = "The limit is so near the floor that the allocator's rounding may pass it."

BELOW_FLOOR = "is below this step's floor"


class BelowFloorError(UsageError):
    pass


@dataclass
class Choice:
    schedule: Schedule
    notes: list[str] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)
    """Notes that are also logged as warnings."""
    warning: str | None = None
    error: str | None = None
    """Raised once it is known that planning the whole step cannot help."""
    is_hopeless: bool = False
    """Whether that is known already."""
    is_tight: bool = False
    """Whether it fits only without the margin for loops, so that opening more is worth a try."""

    @property
    def is_below_floor(self) -> bool:
        return bool(self.warning or self.error)


def choose(
    extraction: Extraction,
    selection: Selection,
    options: Options,
    plain: Schedule,
    limit: Limit | None,
    stock_peak: int,
) -> Choice:
    """Its schedule is `plain` itself if nothing is recomputed, beyond the loops that are open."""
    stock_peak += spared_bytes(extraction)
    problem = extraction.problem
    forced = problem.least.any()
    if limit is not None:
        has_lists = any(op.type in op_types.LOOPS and n for op, n in extraction.hidden.items())
        safety = _SAFETY_WITH_LOOPS if has_lists and not limit.is_share else _SAFETY
        if (plain.peak if limit.is_share else plain.worst / safety) <= limit.bytes and not forced:
            note = "Nothing is recomputed: the plain step fits the budget."
            return Choice(plain, [note] if plain.peak >= stock_peak else [])
        aim = _aim(problem, limit, safety)
        choice = Choice(ordering.schedule(search.within_budget(problem, aim - problem.slack), aim))
        floor = choice.schedule.peak if forced else min(choice.schedule.peak, plain.peak)
        choice.is_tight = safety < _SAFETY and floor > limit.bytes * safety
        if floor > limit.bytes and not (limit.is_share and not limit.bytes):
            _report_floor(choice, limit, floor, stock_peak, extraction, selection, options)
        elif aim < floor <= limit.bytes and problem.is_rounded and not problem.is_serial:
            choice.notes.append(_NEAR_FLOOR)
    elif selection.is_automatic:
        choice = Choice(ordering.schedule(search.lowest_peak(problem), 0))
    elif selection.tensors:
        choice = Choice(ordering.schedule(search.between_checkpoints(problem), 0))
    else:
        choice = Choice(plain)
    peak = choice.schedule.peak
    # Under a limit, order alone is worth having: it takes the luck out of the peak.
    if forced or (limit and (peak <= limit.bytes or choice.schedule.trace.peak < plain.worst)):
        return choice
    # Order alone is worth having where it frees gradients early, which takes a whole step.
    is_ordered = extraction.step.surroundings is not None and peak <= _DISAPPOINTING * plain.peak
    is_idle = not len(choice.schedule.trace.copied) and not is_ordered
    if peak >= plain.peak or is_idle:
        choice.schedule, outcome = plain, "Nothing is recomputed"
    elif peak > _DISAPPOINTING * plain.peak:
        outcome = "Little is saved"
    else:
        return choice
    is_poor = choice.schedule.peak > _DISAPPOINTING * stock_peak
    if is_poor and (limit is None or plain.peak > limit.bytes):
        choice.complaints.append(f"{outcome}: {_why_not(extraction, selection, choice.schedule)}.")
    return choice


def note_poor_marks(choice: Choice, unmarked: Extraction, selection: Selection) -> None:
    """Any mark in the model, even a library's stray one, turns the default's own choice off."""
    chosen = choice.schedule
    lowest = ordering.schedule(search.rough_lowest_peak(unmarked.problem), 0).peak
    if chosen.peak <= _POOR_MARKS * lowest:
        return
    choice.complaints.append(
        f"The default follows the marks, such as {selection.tensors[0].name!r}, which leave a peak "
        f'of {format_bytes(chosen.peak)}. checkpoints="memory" ignores them, and needs about '
        f'{format_bytes(lowest)}. Pass that, or checkpoints="collection" if the marks are meant.'
    )


def _aim(problem: Problem, limit: Limit, safety: float) -> float:
    """The planned peak that leaves the allocator room to round."""
    aim, largest = limit.bytes * safety, max(problem.sizes, default=0)
    if problem.is_serial or not problem.is_rounded or not largest:
        return aim
    if not limit.is_share:
        aim -= min(_ROUNDED_BLOCKS * largest, _MOST_ROUNDING * limit.bytes)
    typical = median_low(size for size in problem.sizes if size >= _SMALL * largest)
    return min(aim, limit.bytes - min(_LIKE_BLOCKS * typical, _MOST_FOR_LIKE_BLOCKS * limit.bytes))


def _why_not(extraction: Extraction, selection: Selection, chosen: Schedule) -> str:
    problem, trace = extraction.problem, chosen.trace
    if not selection.is_automatic and not selection.tensors:
        return "the loss depends on none of the checkpoints"
    hidden = Counter(extraction.hidden)
    if 2 * hidden.total() > chosen.peak:
        ((op, _),) = hidden.most_common(1)
        return f"loops or conds hold most of the peak, and {op.name!r} {why_closed(extraction, op)}"
    step = extraction.step
    captured = (op.outputs[0] for op in step.early if op.type == "Placeholder")
    if sum(map(extraction.shapes.bytes, captured)) > _MAIN_CAUSE * chosen.peak:
        return (
            "the forward pass is in another function, branch or loop than its gradient, as under "
            "an eager jacobian. Take the gradient beside it if you can"
        )
    if loop := step.v1_loop:
        return f"a v1 while_loop keeps what all its steps need, for {loop.name!r} for one. {_V1}"
    if not problem.saved:
        return "the backward pass reads no activations"

    held: dict[str | None, list[int]] = defaultdict(list)
    for tensor in trace.kept.tolist():
        held[extraction.why_kept(tensor)].append(tensor)
    sizes = {why: sum(problem.sizes[t] for t in tensors) for why, tensors in held.items() if why}
    if sizes and (None not in held or _MAIN_CAUSE * chosen.peak < max(sizes.values())):
        why = max(sizes, key=sizes.__getitem__)
        op = extraction.tensors[held[why][len(held[why]) // 2]].op
        way_out = f". {_V1}" if why == recomputable.CONTROL_FLOW else ""
        return f"activations are kept, {op.name!r} for one, as {why}{way_out}"
    if not selection.is_automatic:
        return 'these checkpoints leave the peak high, though checkpoints="memory" may lower it'
    return "the peak is held by gradients, scratch space or tensors that are needed together"


def _report_floor(
    choice: Choice,
    limit: Limit,
    floor: int,
    plain: int,
    extraction: Extraction,
    selection: Selection,
    options: Options,
) -> None:
    binding = [f"the policy {_label(options.policy)}"] if options.policy else []
    if selection.strategy == "speed":
        binding.append('checkpoints="speed"')
    if selection.tensors:
        binding.append("the given checkpoints")
    message = (
        f"{limit.asked} {BELOW_FLOOR}"
        f"{' under ' + ' and '.join(binding) if binding else ''}: {format_bytes(floor)} "
        f"({floor} bytes, {floor / plain:.0%} of the plain peak)."
    )
    ways = f"Raise the budget{', keep less' if binding else ''} or use a smaller batch."
    if fused := next(
        (op for op in extraction.step.forward if op.type.startswith("CudnnRNN")), None
    ):
        ways += f" Or give the layer of {fused.name!r} use_cudnn=False, so that it can save."
    # An estimate of a kernel's own memory is too rough to refuse a step by.
    certain = floor - max((op.workspace for op in extraction.problem.ops), default=0)
    if not limit.is_strict or limit.bytes >= certain:
        choice.warning = f"{message} The floor's plan is used. {ways}"
        return
    choice.error = f"{message} {ways}"
    # Updates may yet free the gradients early. Nothing else about the whole step lowers a floor.
    freed = sum(extraction.problem.sizes[tensor] for tensor in extraction.problem.results)
    choice.is_hopeless = limit.bytes < certain - freed
