"""Sizes and times inside the bodies of loops, conditionals and calls."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from .._tensorflow import functions, graphs, op_types
from . import contents, costs, effects
from .shapes import ASSUMED_LENGTH, Shapes
from .step import inputs_first

# Attributes that opening a loop leaves: on a write to a list, its spacing, and on a stock list or
# optional, that nothing reads it any more.
SPACING = "_memory_saving_spacing"
UNREAD = "_memory_saving_unread"

# On an op in a nested function that was opened before the planner could see it.
EARLY = "_memory_saving_early"

# An iteration's own temporaries, in its largest tensors: an operand, a result and a gradient.
_AT_ONCE = 3


class Spacing(NamedTuple):
    """Which iterations start a segment, and so have their carry kept."""

    span: float = 1
    """Every so many."""
    density: float = 0
    """Or else, where there is no bound, `density * sqrt(n)` of the first n.

    The segments then grow as they go. That takes 1.41x the memory of a known length, and unlike
    online checkpointing (Stumm and Walther, 2010) never replays an iteration twice.
    """

    def kept(self, count: int) -> int:
        return math.ceil(self.density * math.sqrt(count) if self.density else count / self.span)

    def longest(self, count: int) -> int:
        return math.ceil(2 * math.sqrt(count) / self.density if self.density else self.span)


EACH = Spacing()


def passed_on(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def bodies_of(op: tf.Operation) -> list[tf.Graph]:
    """For reading only: other ops may share them."""
    names = [op.get_attr("body").name] if op.type in op_types.LOOPS else contents.callees(op)
    return [functions.function_graph(op.graph, name) for name in names]


def is_invariant(body: tf.Graph, index: int) -> bool:
    tensor = body.inputs[index]
    return tensor.dtype == tf.resource or passed_on(body.outputs[index]) is tensor


def inner_shapes(op: tf.Operation, body: tf.Graph, shapes: Shapes) -> Shapes:
    if (op, body) not in shapes.inner:
        outer = op.inputs[1:] if op.type in op_types.BRANCHES else op.inputs
        hints = {
            inner.name: shapes.of(tensor)
            for inner, tensor in zip(body.inputs, outer, strict=False)
            if tensor.op in shapes
            and effects.is_data(tensor.dtype)
            and not inner.shape.is_fully_defined()
            and inner.shape.is_compatible_with(shapes.of(tensor))
        }
        ops = inputs_first(body.get_operations(), lambda tensor: True)
        shapes.inner[op, body] = Shapes(ops, hints, shapes.batch)
    return shapes.inner[op, body]


def most_trips(loop: tf.Operation, shapes: Shapes) -> int | None:
    """The least of the numbers that a loop's condition counts up to, if it has any."""
    condition = functions.function_graph(loop.graph, loop.get_attr("cond").name)
    outer = {inner.op: tensor for inner, tensor in zip(condition.inputs, loop.inputs, strict=False)}
    bounds = [op.inputs[1] for op in condition.get_operations() if op.type == "Less"]
    given = [outer.get(bound.op, bound) for bound in bounds if bound.dtype.is_integer]
    limits = [
        # A gradient's loop counts up to the forward loop's own counter.
        most_trips(bound.op, shapes) if _is_counter(bound) else shapes.value(bound)
        for bound in given
        if bound.shape.rank == 0
    ]
    return min((int(limit) for limit in limits if limit is not None and limit >= 0), default=None)


def _is_counter(tensor: tf.Tensor) -> bool:
    return tensor.op.type in op_types.LOOPS and not tensor.value_index


def trips(op: tf.Operation, shapes: Shapes) -> int:
    count = most_trips(op, shapes) if op.type in op_types.LOOPS else 1
    return ASSUMED_LENGTH if count is None else count


def distinct_bytes(tensors: Iterable[tf.Tensor], shapes: Shapes) -> int:
    """What keeping these tensors of a body costs, with the lists of the loops that make any."""
    bases = {(t.op, t.value_index): t for t in map(effects.viewed, tensors)}.values()
    own = [t for t in bases if t.op.type not in ("Const", "ReadVariableOp")]
    nested = {t.op for t in own if t.dtype == tf.variant and t.op.type in contents.OPAQUE}
    return sum(map(shapes.bytes, own)) + sum(hidden_bytes(op, shapes) for op in nested)


def hidden_bytes(op: tf.Operation, shapes: Shapes, as_stock: bool = False) -> int:
    """What an op keeps for its gradient, in lists and optionals, which have no shape."""
    count, sizes = trips(op, shapes), []
    for body in bodies_of(op):
        inner, ops = inner_shapes(op, body, shapes), body.get_operations()
        kept = [
            inner_op.inputs[-1]
            for inner_op in ops
            if inner_op.type in ("TensorListPushBack", "OptionalFromValue")
            and (as_stock or not graphs.has_attribute(inner_op, UNREAD))
        ]
        size = count * distinct_bytes(kept, inner)
        if op.type in op_types.CALLS:
            size = sum(hidden_bytes(o, inner, as_stock) for o in ops if o.type in contents.OPAQUE)
        for write in (o for o in ops if graphs.has_attribute(o, SPACING) and not as_stock):
            size += Spacing(*write.get_attr(SPACING)).kept(count) * inner.bytes(write.inputs[2])
        sizes.append(size)
    return max(sizes, default=0)


def running_bytes(op: tf.Operation, shapes: Shapes) -> int:
    """What a loop or a branch holds only while it runs."""
    sizes = [0]
    for body in bodies_of(op):
        inner, ops = inner_shapes(op, body, shapes), body.get_operations()
        made = [t for o in ops if o.type not in op_types.SOURCES for t in o.outputs]
        nested = [o for o in ops if o.type in op_types.LOOPS | op_types.BRANCHES]
        sizes.append(
            _AT_ONCE * max(map(inner.bytes, made), default=0)
            + sum(hidden_bytes(o, inner) for o in nested if not _is_stored(o))
        )
    return max(sizes)


def _is_stored(op: tf.Operation) -> bool:
    readers = (reader for tensor in op.outputs for reader in tensor.consumers())
    return any(
        reader.type in ("TensorListPushBack", "OptionalFromValue")
        and not graphs.has_attribute(reader, UNREAD)
        for reader in readers
    )


def seconds(op: tf.Operation, shapes: Shapes) -> float:
    """Of any op, with what is inside it."""
    if op.type not in contents.OPAQUE:
        return costs.seconds(op, shapes)
    times = [0.0]
    for body in bodies_of(op):
        inner = inner_shapes(op, body, shapes)
        ops = (o for o in body.get_operations() if o.type not in op_types.SOURCES | op_types.VIEWS)
        times.append(sum(seconds(o, inner) for o in ops))
    return trips(op, shapes) * max(times)
