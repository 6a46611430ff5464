"""Turns `memory_budget` and `device_memory` into one limit on working memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .._analysis.resident import Resident
from .._options import Checked, Options
from .._report.units import format_bytes
from .._tensorflow import cards, runtime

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
    every: Sequence[Options],
    plain_peak: int,
    held: Mapping[str, Resident],
    devices: Sequence[str],
    is_compiled: bool,
) -> Limit | None:
    limits = []
    for options in every:
        own = []
        if budget := options.budget:
            asked = f"{budget.amount:g}" if budget.is_share else format_bytes(budget.amount)
            # XLA may need less than any estimate, so only its compiler can refuse a step.
            is_strict = not (budget.is_share or options.is_training or is_compiled)
            amount = budget.in_bytes((options.checked and options.checked.plain) or plain_peak)
            own.append(Limit(amount, f"memory_budget={asked}", budget.is_share, is_strict))
        if options.device_memory is not None:
            own += [
                _left_of(options.device_memory, device, held.get(device, Resident()), is_compiled)
                for device in devices
            ]
        limits += [_corrected(limit, options.checked) for limit in own]
    return min(limits, key=lambda limit: limit.bytes, default=None)


def _corrected(limit: Limit, checked: Checked | None) -> Limit:
    if checked is None or (limit.is_share and not limit.bytes):
        return limit
    return replace(limit, bytes=max(limit.bytes * checked.stretch, 1), is_checked=True)


def device_total(device_memory: int | str, device: str) -> int:
    """A card's own size is more than TensorFlow gets of it."""
    if isinstance(device_memory, int):
        return cards.allocatable(device, device_memory)
    return cards.memory_limit(device) or runtime.host_memory_limit()


def working_room(total: int, held: int, device: str, is_compiled: bool) -> float:
    """What a step may use beside the bytes that are `held`."""
    left: float = max(total - held, 0)
    if is_compiled and cards.grows(device):
        # XLA needs one block. The regions that are taken double in size, and so come to at most
        # twice what they hold. The block is either what they leave, or the end of the last one.
        left = max(left - held, left / 2)
    return left * USABLE


def _left_of(device_memory: int | str, device: str, held: Resident, is_compiled: bool) -> Limit:
    total = device_total(device_memory, device)
    left = working_room(total, held.total, device, is_compiled)
    is_capped = isinstance(device_memory, int) and total < device_memory
    named = format_bytes(device_memory if isinstance(device_memory, int) else total)
    named += f", of which TensorFlow gets {format_bytes(total)}," * is_capped
    return Limit(
        left,
        f"device_memory={named} leaves {format_bytes(left)} beside "
        f"{format_bytes(held.total)} of variables and inputs, which",
    )
