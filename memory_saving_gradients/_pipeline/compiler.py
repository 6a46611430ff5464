"""Holds a limit against XLA's own count, and plans again until it is met."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from .._analysis.resident import Resident
from .._options import UNLIMITED, Budget, Checked, Options
from .._report.plan import Plan, details_of, fullest_device
from .._report.units import format_bytes
from .advice import BELOW_FLOOR, BelowFloorError, ways_out
from .limits import Limit, device_total, tightest_limit

_MOST_COMPILATIONS = 4
# A plan that uses less of its limit than this recomputes more than it must.
WELL_USED = 0.6
# A plain step that is planned at this share of its limit is not compiled. In the audit on the mock
# GPU, none took 1.6 times its estimate.
_ROOMY = 0.25
# No plain step is compiled that is planned at this many times the limit. It could not fit, and XLA
# may run the host out of memory as it folds such a step's masks.
_MOST_MISJUDGED = 8

# Traces the step. Returns its plan, if it has one, and a function that compiles it and counts.
Trace = Callable[[Checked], tuple[Plan | None, Callable[[], int]]]


def check_with_compiler(options: Options, trace: Trace) -> Checked | None:
    """The correction with which the step fits, or else comes nearest, which gives a warning."""
    tried: dict[tuple[int, int, int], Checked] = {}

    def attempt(checked: Checked) -> tuple[Plan | None, Checked]:
        plan, count = trace(checked)
        if plan and not (tried or share) and is_roomy(options, plan):
            return None, checked
        if plan and checked is UNLIMITED and not fits_the_device(plan):
            return plan, replace(checked, peak=plan.peak_bytes)
        name = (plan.peak_bytes, len(plan.recomputed), len(plan.chunked)) if plan else None
        if plan and name and name not in tried:
            gathered = options.owner.gathered if options.owner else 0
            tried[name] = replace(checked, peak=count() + gathered * details_of(plan).result_bytes)
        return plan, tried[name] if name else checked

    share = options.budget.amount if options.budget and options.budget.is_share else 0
    plain = attempt(UNLIMITED)[1].peak if 0 < share < 1 else 0
    stretch, estimates = 1.0, []
    for left in reversed(range(_MOST_COMPILATIONS)):
        plan, checked = attempt(Checked(stretch, plain))
        if plan is None:
            return None
        limit = limit_of(options, plan, plain)
        if plan.peak_bytes in estimates:
            break
        estimates.append(plan.peak_bytes)
        fitting = [other for other in tried.values() if other.peak <= limit.bytes]
        is_spare = checked.peak < WELL_USED * limit.bytes and bool(plan.recomputed or plan.chunked)
        if fitting and not (is_spare and len(estimates) == 1):
            break
        stretch = plan.peak_bytes / max(checked.peak, 1)
        if estimates[1:]:
            # Two misses show that XLA holds something which does not shrink with the plan. The
            # floor comes last, since it may take a row at a time.
            stretch = min(stretch, plan.peak_bytes / 2 / max(limit.bytes, 1)) if left > 1 else 0
    is_plain_near = plan is not None and plan.plain_peak_bytes <= _MOST_MISJUDGED * limit.bytes
    if not fitting and not plain and is_plain_near:
        attempt(UNLIMITED)
        fitting = [checked for checked in tried.values() if checked.peak <= limit.bytes]
    if fitting:
        return max(fitting, key=lambda checked: checked.stretch)
    assert plan
    lowest = min(tried.values(), key=lambda checked: checked.peak)
    message = f"{limit.asked} {BELOW_FLOOR}: {format_bytes(lowest.peak)} ({lowest.peak} bytes, by "
    message += "XLA's compiler)."
    ways = ways_out(limit, details_of(plan).batch, result=details_of(plan).result_bytes)
    if limit.is_strict and min(estimates) > limit.bytes:
        raise BelowFloorError(f"{message} {ways}")
    warnings.warn(f"{message} The floor's plan is used. {ways}", stacklevel=2)
    return lowest


def fits_the_device(plan: Plan, is_plain: bool = False) -> bool:
    """Whether a step may be compiled to be counted. XLA's autotuner allocates as it compiles."""
    # It holds a product's operands, its result, and a second result to compare that with.
    largest = max((tensor.bytes for tensor in details_of(plan).at_peak), default=0)
    device = fullest_device(plan)
    peak = plan.plain_peak_bytes if is_plain else plan.peak_bytes
    return plan.resident_bytes + peak + largest <= device_total("auto", device)


def is_roomy(options: Options, plan: Plan) -> bool:
    """Whether even the plain step is so far below a limit in bytes that no count is needed."""
    is_sure = not details_of(plan).guessed
    return is_sure and plan.plain_peak_bytes <= _ROOMY * limit_of(options, plan, 0).bytes


def limit_of(options: Options, plan: Plan, plain: int, in_use: int = 0) -> Limit:
    """The limit on a true count. `plain` is the plain peak, or 0. `in_use` is the allocator's."""
    options = replace(options, owner=None)
    if options.budget and options.budget.is_share and not plain:
        options = replace(options, budget=None)
    d = details_of(plan)
    there = Resident(d.variable_bytes, d.state_bytes, d.input_bytes, d.other_bytes)
    if in_use:
        own = min(there.total - there.other, in_use)
        there = Resident(
            d.variable_bytes, d.state_bytes, own - d.variable_bytes - d.state_bytes, in_use - own
        )
    held = dict.fromkeys(plan.devices, there)
    limit = tightest_limit([options], plain, held, list(plan.devices), d.is_compiled)
    assert limit
    is_budget = options.budget == Budget(limit.bytes, is_share=False)
    return replace(limit, is_strict=is_budget and not options.is_training)
