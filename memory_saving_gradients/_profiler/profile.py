"""`profile`: where the memory of a real step goes."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from .._report.plan import Plan, details_of, recent_plans
from .._report.profile import Profile
from .._report.tensors import TensorInfo, Timeline
from .._report.units import format_bytes
from .._transforms.gates import SCOPE
from .allocations import PINNED, Event, Recording, recording

_COPY = re.compile(rf"(?:^|/){SCOPE}(?:_\d+)?/(.*)")
_GRADIENT = re.compile(r"(?:^|/)(?:gradients|gradient_tape)\w*/|Grad\w*$|Backprop\w*$")
_CALLS = re.compile(r"^(?:(?:Stateful)?PartitionedCall\w*/)+")


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Measures the memory of `fn(*args, **kwargs)`, which runs twice: to warm up, then for real.

    `fn` may be eager code, a `tf.function` or `Session.run`. To measure a CPU, set
    TF_CPU_ALLOCATOR_USE_BFC=true before TensorFlow is imported.

    >>> msg.profile(loss_fn, x).peak_bytes >= x.numpy().nbytes
    True
    """
    if tf.inside_function():
        raise RuntimeError("profile cannot run inside a tf.function. Pass it the function instead.")
    if not tf.config.get_visible_devices("GPU") and not _cpu_is_counted():
        raise RuntimeError(
            "TensorFlow's CPU allocator is keeping no count. Set the environment variable "
            "TF_CPU_ALLOCATOR_USE_BFC=true before TensorFlow is imported."
        )
    fn(*args, **kwargs)
    with recording() as recorded:
        fn(*args, **kwargs)
    return summarise(recorded)


def _cpu_is_counted() -> bool:
    with recording() as probe:
        if tf.executing_eagerly():
            tf.range(1000)
        else:
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                session.run(tf.random.uniform([1000]))
    return bool(probe.events)


def summarise(recorded: Recording) -> Profile:
    by_device: dict[str, list[Event]] = defaultdict(list)
    for event in recorded.events:
        by_device[event.device].append(event)
    usage = {
        device: np.array([e.in_use for e in events]) - (events[0].in_use - events[0].change)
        for device, events in sorted(by_device.items())
    }
    notes = []
    if recorded.used_xla:
        # One block is all there is, and the allocator may hand out up to twice its size.
        handed = max((int(used.max()) for used in usage.values()), default=0)
        usage = {device: np.cumsum([e.asked for e in by_device[device]]) for device in usage}
        notes.append(
            "XLA holds a compiled function's tensors in one block, so they are not shown singly. "
            f"The peak is what it asked for. The allocator set aside {format_bytes(handed)}."
        )
    peaks = {device: int(used.max(initial=0)) for device, used in usage.items()}
    if recorded.bare_peaks:
        note = (
            "TF_GPU_ALLOCATOR=cuda_malloc_async reports only a peak, so the tensors and the "
            "timeline are missing. Unset it to see them."
        )
        return Profile(
            max(recorded.bare_peaks.values()), peaks | recorded.bare_peaks, (), (), (), (note,)
        )
    if not peaks:
        return Profile(0, {}, (), (), (), ("The call allocated nothing.",))

    fullest = max(peaks, key=lambda device: (device != PINNED, peaks[device]))
    alive: dict[int, Event] = {}
    for event in by_device[fullest][: usage[fullest].argmax() + 1]:
        alive[event.address] = event
    plan = _plan_of(recorded.events)
    tensors = [
        _info(event, event.asked if recorded.used_xla else event.change, plan)
        for event in alive.values()
        if event.change > 0
    ]

    start = recorded.events[0].seconds
    lines = [
        Timeline.of(f"measured, {name}", [e.seconds - start for e in by_device[name]], usage[name])
        for name in sorted(peaks, key=lambda device: (device == fullest, peaks[device]))
    ]
    return Profile(
        peaks[fullest],
        peaks,
        tuple(sorted(tensors, key=lambda tensor: -tensor.bytes)),
        tuple(zip(lines[-1].seconds, lines[-1].bytes, strict=True)),
        (*([_before(plan, lines[-1])] if plan else []), *lines),
        tuple(notes),
    )


def _plan_of(events: Sequence[Event]) -> Plan | None:
    """The recent plan whose copies are most like those that ran."""
    ran = {match[1] for event in events if (match := _COPY.search(event.op))}
    plans = [plan for plan in reversed(recent_plans()) if ran.intersection(plan.recomputed)]
    return min(plans, key=lambda plan: len(ran.symmetric_difference(plan.recomputed)), default=None)


def _before(plan: Plan, measured: Timeline) -> Timeline:
    """The plan's estimate of the plain step, at the speed that was measured."""
    plain, rewritten = details_of(plan).timelines
    pace = measured.seconds[-1] / rewritten.seconds[-1]
    return replace(plain, seconds=tuple(second * pace for second in plain.seconds))


def _info(event: Event, size: int, plan: Plan | None) -> TensorInfo:
    op = _CALLS.sub("", event.op)
    if event.is_scratch:
        role = "scratch"
    elif _COPY.search(op):
        role = "copy"
    elif _GRADIENT.search(op):
        role = "gradient"
    else:
        role = "checkpoint" if plan and op in details_of(plan).checkpoint_ops else "activation"
    return TensorInfo(op, event.shape, event.dtype, size, role)
