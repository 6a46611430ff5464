"""Says which loops, conditionals and calls are open, and why the others keep all that they need."""

from collections import Counter
from collections.abc import Mapping, Sequence

import tensorflow as tf

from ..._analysis import bodies, contents, effects
from ..._analysis.shapes import ASSUMED_LENGTH
from ..._analysis.trips import most_trips
from ..._ops import traits
from ..._planner.simulator import Trace
from ..._report.units import format_bytes
from ..._tensorflow import graphs
from .. import inline
from ..protocol import Account, Change, Choice
from .offers import Opened
from .pairs import pairs_in

_HARMLESS = traits.READS | traits.OPAQUE


def account(choice: Choice) -> Account:
    change, holder = choice.change, ""
    hidden = Counter(change.extraction.hidden)
    if 2 * hidden.total() > choice.schedule.peak:
        ((op, _),) = hidden.most_common(1)
        holder = f"loops or conds hold most of the peak, and {op.name!r} {_why_closed(change, op)}"
    opened = [op.name for op in _opened(change)]
    return Account(_caveats(change, choice.schedule.trace), holder, recomputed=opened)


def _opened(change: Change) -> list[tf.Operation]:
    part = change.part(Opened)
    return [opening.pair.forward for opening in part.openings] if part else []


def _caveats(change: Change, trace: Trace) -> list[str]:
    extraction = change.extraction
    shadows, notes = extraction.step.shadows, []
    held = Counter(extraction.hidden)
    for tensor in trace.kept.tolist():
        op = extraction.tensors[tensor].op
        if (op := shadows.stand_ins.get(op, op)) in held and op.type in traits.CALLS:
            held[op] += extraction.problem.sizes[tensor]
    if opened := [op for op in held if _is_open(change, op)]:
        notes.append(f"Replayed for their gradients: {_some(opened, held)}.")
    if closed := [op for op, _ in (+held).most_common() if op not in opened]:
        notes.append(
            f"These keep all that they need: {_some(closed, held)}. The first "
            f"{_why_closed(change, closed[0])}."
        )
    opaque = extraction.shapes.opaque_ops(extraction.step.forward)
    loops = ((op, shapes) for op, shapes in opaque if held[op] and op.type in traits.LOOPS)
    if loop := next((op for op, shapes in loops if most_trips(op, shapes) is None), None):
        notes.append(
            f"These peaks take {loop.name} to run {ASSUMED_LENGTH} times."
            " Give it maximum_iterations."
        )
    calls = {*shadows.calls.values(), *(op for op in held if op.type in traits.CALLS)}
    called = (body for call in calls for body in contents.bodies_of(call))
    if marks := sum(len(contents.marked_ops(body)) for body in called):
        notes.append(f"Marks inside a nested function were not used: {marks}.")
    if extraction.step.v1_loop:
        notes.append("A v1 while_loop keeps what all its steps need. These peaks leave that out.")
    return notes


def _some(ops: Sequence[tf.Operation], held: Mapping[tf.Operation, int]) -> str:
    named = ", ".join(f"{op.name} ({format_bytes(held[op])})" for op in ops[:3])
    return named + (f" and {len(ops) - 3} more" if ops[3:] else "")


def _is_open(change: Change, op: tf.Operation) -> bool:
    if op in _opened(change):
        return True
    inner = (o for body in contents.bodies_of(op) for o in body.get_operations())
    return any(graphs.has_attribute(o, bodies.UNREAD) for o in inner)


def _why_closed(change: Change, op: tf.Operation) -> str:
    if _is_open(change, op):
        return "is replayed already, from its inputs, draws and carries"
    if op.type in traits.CALLS:
        reason = f", as {why}" if (why := inline.why_called(op)) else ""
        return f"is a call that must stay whole{reason}. Put checkpoint or scan inside it"
    pairs = pairs_in(change.extraction.step.backward, lambda _: False)
    if not any(pair.forward is op for pair in pairs):
        return (
            "had its gradient built for a persistent or a second tape, or by an earlier call. Use "
            "one tape that is not persistent, or scan"
        )
    effect = min(
        filter(effects.is_stateful, contents.kinds_inside([op])[op] - _HARMLESS), default=""
    )
    if effect:
        return f"is not worth replaying: it would keep the results of its effects, such as {effect}"
    return "is not worth replaying under these options"
