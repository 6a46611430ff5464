"""Turns `memory_budget` and `device_memory` into one limit on working memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .._analysis.resident import Resident
from .._options import Checked, Options
from .._report.units import format_bytes
from .._tensorflow import runtime

# A heap that is nearly full has no free block left that is large enough. This share trains under a
# real cap on the CPU allocator, in the `largest-batch` benchmark. A GPU has the same allocator.
USABLE = 0.85


@dataclass(frozen=True)
class Limit:
    bytes: float
    asked: str
    """The option that sets it, as the user would write it."""
    is_share: bool = False
    is_strict: bool = False
    """Whether it is an error if no plan can meet it."""
    is_checked: bool = False
    """Whether XLA's compiler has the last word on it."""


def tightest_limit(
    every: Sequence[Options], plain_peak: int, held: Mapping[str, Resident], devices: Sequence[str]
) -> Limit | None:
    limits = []
    for options in every:
        own = []
        if budget := options.budget:
            asked = f"{budget.amount:g}" if budget.is_share else format_bytes(budget.amount)
            is_strict = not (budget.is_share or options.is_training)
            amount = budget.in_bytes(plain_peak)
            own.append(Limit(amount, f"memory_budget={asked}", budget.is_share, is_strict))
        if options.device_memory is not None:
            own += [_left_of(options.device_memory, d, held.get(d, Resident())) for d in devices]
        limits += [_corrected(limit, options.checked) for limit in own]
    return min(limits, key=lambda limit: limit.bytes, default=None)


def _corrected(limit: Limit, checked: Checked | None) -> Limit:
    if checked is None or limit.is_share:
        return limit
    return replace(
        limit,
        bytes=max(limit.bytes * checked.stretch, 1),
        is_strict=limit.is_strict and checked.stretch == 1,
        is_checked=True,
    )


def device_total(device_memory: int | str, device: str) -> int:
    return runtime.memory_limit(device) if isinstance(device_memory, str) else device_memory


def _left_of(device_memory: int | str, device: str, held: Resident) -> Limit:
    total = device_total(device_memory, device)
    left = max(total - held.total, 0) * USABLE
    return Limit(
        left,
        f"device_memory={format_bytes(total)} leaves {format_bytes(left)} beside "
        f"{format_bytes(held.total)} of variables and inputs, which",
    )
