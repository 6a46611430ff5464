"""Holds a limit in bytes against XLA's own count, and plans again until it is met."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from .._analysis.resident import Resident
from .._options import Checked, Options
from .._report.plan import Plan
from .._report.units import format_bytes
from .choice import BELOW_FLOOR
from .limits import tightest_limit

_MOST_COMPILATIONS = 4
# A plan that uses less of its limit than this recomputes more than it must.
_WELL_USED = 0.75

# Traces the step. Returns its plan, if it has one, and a function that compiles it and counts.
Trace = Callable[[Checked], tuple[Plan | None, Callable[[], int]]]


def check_with_compiler(options: Options, trace: Trace) -> Checked | None:
    """The correction with which the step fits, or else comes nearest, which gives a warning."""
    in_bytes = (
        replace(options, budget=None) if options.budget and options.budget.is_share else options
    )
    tried: dict[int, Checked] = {}
    stretch = 1.0
    for left in reversed(range(_MOST_COMPILATIONS)):
        plan, count = trace(Checked(stretch))
        if plan is None:
            return None
        held = dict.fromkeys(plan.devices, Resident(weights=plan.resident_bytes))
        limit = tightest_limit([in_bytes], plan.plain_peak_bytes, held, list(plan.devices))
        assert limit
        if plan.peak_bytes in tried:
            break
        peak = count()
        tried[plan.peak_bytes] = Checked(stretch, peak)
        fitting = [checked for checked in tried.values() if checked.peak <= limit.bytes]
        is_spare = peak < _WELL_USED * limit.bytes and bool(plan.recomputed or plan.chunked)
        if fitting and not (is_spare and len(tried) == 1):
            break
        # The last try is the floor's.
        stretch = plan.peak_bytes / max(peak, 1) if left > 1 else 0
    if fitting:
        return fitting[-1]
    assert limit
    lowest = min(tried.values(), key=lambda checked: checked.peak)
    warnings.warn(
        f"{limit.asked} {BELOW_FLOOR}: {format_bytes(lowest.peak)} ({lowest.peak} bytes, by XLA's "
        "compiler). The floor's plan is used. Raise the budget or use a smaller batch.",
        stacklevel=2,
    )
    return lowest
