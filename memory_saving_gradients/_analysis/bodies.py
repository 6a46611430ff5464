"""Sizes and times inside the bodies of loops, conditionals and calls."""

from collections.abc import Iterable

import tensorflow as tf

from .._ops import traits
from .._target import Target
from .._tensorflow import graphs
from . import contents, costs, effects
from .contents import bodies_of
from .shapes import Shapes
from .spacing import SPACING, marked
from .trips import trips

# An attribute that opening a loop leaves on a stock list or optional: nothing reads it any more.
UNREAD = "_memory_saving_unread"

# On an op in a nested function that was opened before the planner could see it.
EARLY = "_memory_saving_early"


def distinct_bytes(tensors: Iterable[tf.Tensor], shapes: Shapes, as_stock: bool = False) -> int:
    """What keeping these tensors of a body costs, with the lists of the loops that make any."""
    bases = {(t.op, t.value_index): t for t in map(effects.viewed, tensors)}.values()
    own = [t for t in bases if t.op.type not in ("Const", "ReadVariableOp")]
    nested = {t.op for t in own if t.dtype == tf.variant and t.op.type in traits.OPAQUE}
    return sum(map(shapes.bytes, own)) + sum(hidden_bytes(op, shapes, as_stock) for op in nested)


def as_made(op: tf.Operation, body: tf.Graph, tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """A body's tensors, with each carry as the result of the iteration before: the same buffer."""
    carries = zip(body.inputs, body.outputs, strict=True) if op.type in traits.LOOPS else ()
    results = {carry.op: result for carry, result in carries if effects.is_data(carry.dtype)}
    return [results.get(effects.viewed(tensor).op, tensor) for tensor in tensors]


def hidden_bytes(op: tf.Operation, shapes: Shapes, as_stock: bool = False) -> int:
    """What an op keeps for its gradient, in lists and optionals, which have no shape."""
    count, sizes = trips(op, shapes), []
    for body in bodies_of(op):
        inner, ops = shapes.inside(op, body), body.get_operations()
        kept = [
            inner_op.inputs[-1]
            for inner_op in ops
            if inner_op.type in traits.STORES
            and (as_stock or not graphs.has_attribute(inner_op, UNREAD))
        ]
        first = distinct_bytes(kept, inner, as_stock)
        later = distinct_bytes(as_made(op, body, kept), inner, as_stock)
        size = first + (count - 1) * later if count else 0
        if op.type in traits.CALLS:
            size = sum(hidden_bytes(o, inner, as_stock) for o in ops if o.type in traits.OPAQUE)
        for write in (o for o in ops if o.type == "TensorListSetItem" and not as_stock):
            if spacing := marked(write, SPACING):
                size += spacing.kept(count) * inner.bytes(write.inputs[2])
        sizes.append(size)
    return max(sizes, default=0)


def spared_early(op: tf.Operation, shapes: Shapes) -> int:
    """What it no longer keeps, as it or an op inside it was opened before the planner saw it."""
    if graphs.has_attribute(op, EARLY):
        return hidden_bytes(op, shapes, as_stock=True) - hidden_bytes(op, shapes)
    sizes = [
        sum(spared_early(o, shapes.inside(op, body)) for o in contents.opaque_in(body))
        for body in bodies_of(op)
    ]
    return trips(op, shapes) * max(sizes, default=0)


def is_stored(op: tf.Operation) -> bool:
    """Whether the body round it keeps one of its outputs for a gradient."""
    readers = (reader for tensor in op.outputs for reader in tensor.consumers())
    return any(
        reader.type in traits.STORES and not graphs.has_attribute(reader, UNREAD)
        for reader in readers
    )


def launches(op: tf.Operation, shapes: Shapes) -> int:
    """How many ops run inside a loop, a conditional or a call, at any depth."""
    counts = [0]
    for body in bodies_of(op):
        inner, nested = shapes.inside(op, body), contents.opaque_in(body)
        counts.append(len(body.get_operations()) + sum(launches(o, inner) for o in nested))
    return trips(op, shapes) * max(counts)


def seconds(op: tf.Operation, shapes: Shapes, target: Target) -> float:
    """The time of any op, with what is inside it."""
    if op.type not in traits.OPAQUE:
        return costs.seconds(op, shapes, target)
    times = [0.0]
    for body in bodies_of(op):
        inner = shapes.inside(op, body)
        ops = (o for o in body.get_operations() if o.type not in traits.SOURCES | traits.VIEWS)
        times.append(sum(seconds(o, inner, target) for o in ops))
    return trips(op, shapes) * max(times)
