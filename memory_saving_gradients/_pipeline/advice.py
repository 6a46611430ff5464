"""What a plan could not do, why, and what the user can change."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from .._analysis import effects, recomputable
from .._analysis.checkpoints import Selection
from .._analysis.extract import Extraction, Reading
from .._analysis.step import descendants
from .._mistakes import UsageError
from .._ops import traits
from .._planner import search
from .._report.plan import Plan, details_of
from .._report.units import format_bytes
from .._transforms.protocol import Account, Choice
from ..policies import _label
from .choice import DISAPPOINTING, Chooser
from .limits import Limit

# A reason to keep tensors is named as the cause if they make up this share of the peak.
_MAIN_CAUSE = 1 / 3
# Marks placed evenly by hand come within 1.2x of the planner on the benchmark models.
_POOR_MARKS = 1.5

_V1 = "Nothing inside v1 control flow is recomputed: use its v2 form, with checkpoint or scan"
NEAR_FLOOR = "is so near the floor that the allocator's rounding may pass it."

BELOW_FLOOR = "is below this step's floor"
LESS_WEIGHT = (
    "Use an optimizer with less state, train fewer weights (as with LoRA), or keep frozen ones in "
    "half precision."
)
SLOW = "more than doubles the step's work"


class BelowFloorError(UsageError):
    pass


@dataclass
class Advice:
    notes: list[str] = field(default_factory=list)
    """For the plan's text."""
    complaints: list[str] = field(default_factory=list)
    """Notes that are also logged as warnings."""
    warnings: list[str] = field(default_factory=list)
    is_below_floor: bool = False
    error: str | None = None
    is_hopeless: bool = False
    """Whether the error stands even if updates come to free the gradients early."""
    about_host: str = ""
    by_weights: int = 0
    """The part of the peak that no batch changes."""


def advise(
    chooser: Chooser,
    choice: Choice,
    accounts: Sequence[Account],
    limit: Limit | None,
    about_host: str,
) -> Advice:
    reading = chooser.context.reading
    advice, peak = Advice([*choice.notes], warnings=[*reading.warnings]), choice.schedule.peak
    advice.about_host, advice.by_weights = about_host, _by_weights(choice)
    # A share is meant for training. Other steps keep to it where they can.
    is_forward = reading.step.is_forward_only
    limit = None if is_forward and limit and limit.is_share else limit
    slow = _slowness(chooser, choice, limit) if limit else ""
    if limit and peak > limit.bytes and not (limit.is_share and not limit.bytes):
        _report_floor(advice, reading, choice, limit, chooser.stock_peak, slow)
    elif limit and slow:
        advice.warnings.append(f"{limit.asked} is met by a plan that{slow}")
    problem = choice.offer.problem
    is_tight = problem.is_rounded and not (choice.has_room or reading.step.target.is_compiled)
    if limit and peak <= limit.bytes and is_tight:
        advice.notes.append(f"The limit {NEAR_FLOOR}")
        # Keras's steps are measured, and `device_memory` has room beyond its limit.
        if not (reading.options.owner or limit.has_holes):
            roomy = limit.option_for(chooser.least_limit(limit, math.inf))
            advice.warnings.append(f"{limit.asked} {NEAR_FLOOR} {roomy} leaves room for that.")
    is_idle = not choice.is_ordered and choice.offer is chooser.plain.offer
    is_poor = peak > DISAPPOINTING * chooser.stock_peak and not problem.least.any()
    notes = [note for own in reversed(accounts) for note in own.notes]
    if is_poor and not is_forward and (limit is None or (is_idle and peak > limit.bytes)):
        outcome = "Nothing is recomputed" if is_idle else "Little is saved"
        obstacles = [own.obstacle for own in accounts if own.obstacle]
        why = _why_not(reading.selection, choice, accounts)
        advice.complaints.append(" ".join([f"{outcome}: {why}.", *obstacles]))
        notes = [note for note in notes if note not in obstacles]
    if reading.options.checkpoints == "auto" and reading.selection.tensors and limit is None:
        advice.complaints += _poor_marks(reading, peak)
    advice.notes += notes
    if about_host and (advice.is_below_floor or choice.is_ordered):
        advice.notes.append(about_host)
    return advice


def _slowness(chooser: Chooser, choice: Choice, limit: Limit) -> str:
    if choice.seconds <= chooser.step_seconds:
        return ""
    nearest = limit.option_for(chooser.least_limit(limit, chooser.step_seconds))
    return (
        f" {SLOW}, to {1 + choice.seconds / chooser.step_seconds:.1f}x. The nearest limit that "
        f"does not is {nearest}."
    )


def _poor_marks(reading: Reading, peak: int) -> list[str]:
    """Any mark in the model, even a library's stray one, turns the default's own choice off."""
    unmarked = Reading(reading.step, reading.shapes, Selection("memory"), reading.options)
    lowest = search.rough_floor(unmarked.plain.problem)
    complaint = (
        f"The default follows the marks, such as {reading.selection.tensors[0].name!r}, which "
        f'leave a peak of {format_bytes(peak)}. checkpoints="memory" ignores them, and needs about '
        f'{format_bytes(lowest)}. Pass that, or checkpoints="collection" if the marks are meant.'
    )
    return [complaint] if peak > _POOR_MARKS * lowest else []


def _why_not(selection: Selection, choice: Choice, accounts: Sequence[Account]) -> str:
    extraction, chosen = choice.change.extraction, choice.schedule
    problem, trace = extraction.problem, chosen.trace
    if not selection.is_automatic and not selection.tensors:
        return "the loss depends on none of the checkpoints"
    if holder := next((own.holder for own in accounts if own.holder), None):
        return holder
    step = extraction.step
    captured = (op.outputs[0] for op in step.early if op.type == "Placeholder")
    if sum(map(extraction.shapes.bytes, captured)) > _MAIN_CAUSE * chosen.peak * bool(
        problem.saved
    ):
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
    advice: Advice, reading: Reading, choice: Choice, limit: Limit, plain: int, slow: str
) -> None:
    options, selection, floor = reading.options, reading.selection, choice.schedule.peak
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
    batch, result = batch_of(reading.plain), result_bytes(reading.plain)
    ways = ways_out(limit, batch, bool(binding), result, advice.by_weights)
    if is_unsure := reading.guesses.depend_on_data:
        message += " Some sizes depend on the data, so the step may need less."
    if fused := next((op for op in reading.step.forward if op.type in traits.RECURRENT), None):
        ways += f" Or give the layer of {fused.name!r} use_cudnn=False, so that it can save."
    advice.is_below_floor, ways = True, f"{ways} {advice.about_host}".strip()
    # An estimate of a kernel's own memory is too rough to refuse a step by.
    problem = choice.offer.problem
    certain = floor - max((op.workspace for op in problem.ops), default=0)
    if limit.is_strict and not is_unsure and limit.bytes < certain:
        advice.error = f"{message} {ways}"
        advice.is_hopeless = limit.bytes < certain - sum(problem.sizes[t] for t in problem.results)
    elif not limit.is_checked:
        used = f"The floor's plan is used, which{slow}" if slow else "The floor's plan is used."
        advice.warnings.append(f"{message} {used} {ways}")


def ways_out(
    limit: Limit, batch: int, is_bound: bool = False, result: int = 0, by_weights: int = 0
) -> str:
    """`by_weights` is the part of the peak that no batch changes."""
    if limit.is_crowded:
        return f"The variables alone fill the device. {LESS_WEIGHT}"
    if by_weights > limit.bytes:
        return (
            f"The weights' gradients and updates alone take {format_bytes(by_weights)}, at any "
            f"batch size. Raise the limit. {LESS_WEIGHT}"
        )
    smaller = less_input(batch)
    if _MAIN_CAUSE * limit.bytes < result:
        return f"Its result alone takes {format_bytes(result)}. Return less, or use {smaller}."
    if limit.others:
        return "Free the other tensors, such as another model's or a dataset's, or raise the limit."
    return f"Raise the limit{', keep less' if is_bound else ''} or use {smaller}."


def ways_for(limit: Limit, plan: Plan) -> str:
    details = details_of(plan)
    return ways_out(limit, details.batch, False, details.result_bytes, details.by_weights)


def _by_weights(choice: Choice) -> int:
    """The most that is alive at once in tensors of a shape that only variables have."""
    extraction, trace = choice.change.extraction, choice.schedule.trace
    ops = (*extraction.step.forward, *extraction.step.backward)
    reads = (op.outputs[0] for op in ops if op.type in traits.VARIABLES)
    shapes = {extraction.shapes.of(tensor) for tensor in reads if effects.is_data(tensor.dtype)}
    forward = set(extraction.step.forward)
    before = {op: [t.op for t in op.inputs if t.op in forward] for op in forward}
    batched = descendants((tensor.op for tensor in _fed(extraction)), before)
    made = (t for op in batched for t in op.outputs if effects.is_data(t.dtype))
    shapes -= set(map(extraction.shapes.of, made))
    is_like = np.array([extraction.shapes.of(t) in shapes for t in extraction.tensors], bool)
    sizes, change = trace.size * is_like[trace.tensor], np.zeros(len(trace.ticks) + 2, np.int64)
    np.add.at(change, trace.birth, sizes)
    np.subtract.at(change, trace.death + 1, sizes)
    return min(int(change.cumsum().max()), choice.schedule.peak)


def _fed(extraction: Extraction) -> list[tf.Tensor]:
    ops = (op for op in extraction.step.forward if op.type in traits.FED)
    return [tensor for op in ops for tensor in op.outputs if effects.is_data(tensor.dtype)]


def less_input(batch: int) -> str:
    return "smaller or shorter inputs" if batch == 1 else "a smaller batch"


def result_bytes(extraction: Extraction) -> int:
    """What a step with no gradients returns."""
    problem = extraction.problem
    return sum(problem.sizes[t] for t in problem.results) * extraction.step.is_forward_only


def batch_of(extraction: Extraction) -> int:
    """The first size of the step's largest input, or 0 if it has none."""
    largest = max(_fed(extraction), key=extraction.shapes.bytes, default=None)
    return 0 if largest is None else (*extraction.shapes.of(largest), 0)[0]
