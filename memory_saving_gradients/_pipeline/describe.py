"""Puts a schedule into names and numbers, for the report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from .._analysis import bodies
from .._analysis.buffers import key
from .._analysis.extract import TOO_SMALL, Extraction, spared_bytes
from .._analysis.resident import Resident
from .._analysis.step import Step, ancestry
from .._ops import traits
from .._options import Options
from .._planner.ordering import Schedule
from .._planner.simulator import Trace
from .._report.plan import ONLY_A_GUIDE, Details, DevicePeaks, OnHost, Plan
from .._report.tensors import TensorInfo, Timeline
from .._target import device_name
from .._tensorflow import cards, graphs
from .._transforms.protocol import Account, Choice
from .advice import Advice, batch_of, result_bytes
from .choice import Chooser


def describe(
    chooser: Chooser,
    choice: Choice,
    accounts: Sequence[Account],
    advice: Advice,
    held: Mapping[str, Resident],
    away: OnHost,
) -> Plan:
    reading = chooser.context.reading
    change, chosen, selection = choice.change, choice.schedule, reading.selection
    extraction = replace(change.extraction, problem=chosen.trace.problem)
    # A step with chunks may have one more device with a tensor worth planning.
    plain = chooser.context.stock.schedule
    missing = len(chosen.memory) - len(plain.memory)
    plain = replace(plain, memory=np.pad(plain.memory, [(0, missing), (0, 0)]))
    problem, trace = extraction.problem, chosen.trace
    is_replayed = any(not problem.ops[op].early for op in trace.copied.tolist())
    starts = _starting_points(extraction, trace) if is_replayed else []
    checkpoints = {tensor.name: tensor for tensor in (*selection.tensors, *starts)}
    numbers = {n for t in checkpoints.values() if (n := extraction.number(t)) is not None}
    fullest = int(chosen.memory.max(axis=1, initial=0).argmax())
    there = held.get(extraction.devices[fullest], Resident())
    opaque = reading.shapes.opaque_ops((*reading.step.forward, *reading.step.backward))
    inside = sum(bodies.launches(op, shapes) for op, shapes in opaque)
    details = Details(
        strategy=selection.strategy,
        extra_compute=choice.seconds / chooser.step_seconds if chooser.step_seconds else 0.0,
        variable_bytes=there.weights,
        state_bytes=there.state,
        input_bytes=there.inputs,
        checkpoints=tuple(_info(extraction, t, "checkpoint") for t in checkpoints.values()),
        checkpoint_ops=_allocators(extraction, trace, numbers),
        assumed=tuple(extraction.shapes.assumed.items()),
        stuck=_stuck(extraction, trace),
        at_peak=_at_peak(extraction, chosen, fullest, numbers) if problem.ops else (),
        timelines=(_timeline("plain", plain, fullest), _timeline("rewritten", chosen, fullest)),
        notes=(
            *advice.notes,
            *_on_kernels(reading.step, reading.options),
            *advice.complaints,
            *selection.notes,
        ),
        chunked=tuple(name for own in accounts for name in own.chunked),
        loops=tuple(line for own in accounts for line in own.loops),
        batch=batch_of(reading.plain),
        by_weights=advice.by_weights,
        other_bytes=there.other,
        result_bytes=result_bytes(reading.plain),
        work=reading.options.owner.work if reading.options.owner else "training",
        guessed=tuple(reading.guesses.names),
        is_bounded=reading.guesses.is_bounded,
        is_compiled=reading.step.target.is_compiled,
        is_tuned=_is_tuned(reading.step),
        is_at_floor=not choice.has_room,
        is_below_floor=advice.is_below_floor,
        spread=trace.spread * (choice.is_ordered and problem.rounds_each_block),
        host=away,
        about_host=advice.about_host,
        has_lists=chooser.has_lists,
        launches=len(trace.ticks) + inside + sum(own.launches for own in accounts),
        before_gradients=frozenset(op.name for op in ancestry(reading.step.losses, False)),
    )
    spared = spared_bytes(extraction)
    devices = {
        name: DevicePeaks(int(ours.max(initial=0)), int(theirs.max(initial=0)) + spared)
        for name, ours, theirs in zip(extraction.devices, chosen.memory, plain.memory, strict=True)
    }
    # Copies come first, and the pass that makes them is the last.
    recomputed = tuple(name for own in reversed(accounts) for name in own.recomputed)
    return Plan(chosen.peak, plain.peak + spared, devices, tuple(checkpoints), recomputed, details)


def _starting_points(extraction: Extraction, trace: Trace) -> list[tf.Tensor]:
    """The kept tensors that copies read."""
    read = {buffer for replay in trace.replays for tick in replay for buffer in trace.reads[tick]}
    tensors = (extraction.tensors[t] for t in trace.kept.tolist() if t in read)
    return [tensor for tensor in tensors if extraction.obstacles.get(tensor.op) != TOO_SMALL]


def _allocators(extraction: Extraction, trace: Trace, checkpoints: set[int]) -> frozenset[str]:
    problem, names = extraction.problem, set()
    pending = list(checkpoints)
    while pending:
        tensor = pending.pop()
        op = problem.producer[tensor]
        names.add(extraction.ops[op].name)
        if problem.ops[op].in_place:
            pending += [t for t in problem.ops[op].inputs if trace.death[t] == op]
    return frozenset(names)


def _stuck(extraction: Extraction, trace: Trace) -> tuple[tuple[str, int], ...]:
    stuck = Counter[str]()
    for tensor in trace.kept.tolist():
        op = extraction.tensors[tensor].op
        if why := extraction.why_kept(tensor):
            kind = extraction.step.shadows.stand_ins.get(op, op).type
            stuck[f"{kind}, as {why}"] += extraction.problem.sizes[tensor]
    return tuple(stuck.most_common())


def _at_peak(
    extraction: Extraction, schedule: Schedule, device: int, checkpoints: set[int]
) -> tuple[TensorInfo, ...]:
    problem, trace = extraction.problem, schedule.trace
    tick = int(trace.memory[device].argmax())
    alive = []
    for buffer in trace.alive(device, tick).tolist():
        tensor = int(trace.tensor[buffer])
        if problem.producer[tensor] >= problem.forward:
            role = "gradient"
        elif buffer != tensor:
            role = "copy"
        else:
            role = "checkpoint" if tensor in checkpoints else "activation"
        alive.append(_info(extraction, extraction.tensors[tensor], role))
    alive += [
        TensorInfo(op.name, (size,), "uint8", size, "activation")
        for op, size in extraction.hidden.items()
        if size and device_name(op.device) == extraction.devices[device]
    ]
    op = trace.ticks[tick]
    if scratch := problem.ops[op].scratch:
        alive.append(TensorInfo(extraction.ops[op].name, (scratch,), "uint8", scratch, "scratch"))
    return tuple(sorted(alive, key=lambda info: -info.bytes))


def _info(extraction: Extraction, tensor: tf.Tensor, role: str) -> TensorInfo:
    shape = extraction.shapes.of(tensor)
    size = extraction.buffers.sizes.get(key(tensor)) or extraction.shapes.bytes(tensor)
    line = graphs.source_line(tensor.op) if role in ("checkpoint", "activation") else ""
    return TensorInfo(tensor.op.name, shape, tensor.dtype.name, size, role, line)


def _timeline(label: str, schedule: Schedule, device: int) -> Timeline:
    seconds = np.cumsum([schedule.trace.problem.ops[op].cost for op in schedule.trace.ticks])
    return Timeline.of(f"{label}, estimated", seconds, schedule.memory[device])


def _is_tuned(step: Step) -> bool:
    tuned = traits.PRODUCTS if step.target.may_be_compiled else traits.ALL_CONVOLUTIONS
    return any(op.type in tuned and step.target.on(op).is_gpu for op in step.forward)


def _on_kernels(step: Step, options: Options) -> list[str]:
    if step.target.may_be_compiled:
        unchecked = " The limit was not checked with its compiler." if options.has_limit else ""
        return [ONLY_A_GUIDE + unchecked]
    if _is_tuned(step) and cards.cudnn_workspace_limit() is None:
        return [
            "cuDNN may take up to 8 GiB more, if it is free. Set TF_CUDNN_WORKSPACE_LIMIT_IN_MB "
            "to bound that, and it is counted."
        ]
    return []
