"""The peak of one step, with the allocator's own peak counter left as the user has it."""

import contextlib
from collections.abc import Callable
from typing import Any

from .._tensorflow import cards
from .allocations import recording


def step_peaks(
    step: Callable[[], Any], device: str, counts: tuple[int, int], enough: float, may_trace: bool
) -> tuple[Any, int | None]:
    """The step's result, and the most that it added to the device, if that can be told.

    The counter bounds that from above, and is exact if it rises. A bound of up to `enough` will do.
    Where it stands higher already, the profiler records the step.
    """
    (before, highest), recorded = counts, None
    with contextlib.ExitStack() as stack:
        if may_trace and highest - before > enough:
            # The user may have the profiler on.
            with contextlib.suppress(RuntimeError):
                recorded = stack.enter_context(recording(is_brief=True))
        result = step()
    _, peak = cards.counts(device) or counts
    if peak > highest or peak - before <= enough:
        return result, peak - before
    name = "/cpu:0" if "/cpu:" in device else device
    levels = [event.in_use for event in recorded.events if event.device == name] if recorded else []
    return result, max(levels) - before if levels else None
