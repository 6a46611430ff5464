"""Looks inside the calls, conditionals and loops that a step treats as single ops."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import tensorflow as tf
from toposort import toposort_flatten

from .._tensorflow import functions, op_types
from . import effects

COLLECTION = "checkpoints"
# The length assumed for a sequence of unknown size, as in `shapes`.
_ASSUMED_TRIPS = 128
OPAQUE = op_types.CALLS | op_types.LOOPS | op_types.BRANCHES


@dataclass(frozen=True)
class Contents:
    """What an op holds, in its own functions and in those that they call."""

    op_types: frozenset[str] = frozenset()
    marks: int = 0
    hidden_bytes: int = 0
    """What a loop or a conditional keeps for its gradient, in lists that have no shape."""


def callees(op: tf.Operation) -> list[str]:
    if op.type not in OPAQUE:
        return []
    functions = [f for value in op.node_def.attr.values() for f in (value.func, *value.list.func)]
    return sorted(function.name for function in functions if function.name)


def look_inside(ops: Iterable[tf.Operation], batch: int) -> dict[tf.Operation, Contents]:
    """The contents of each opaque op among `ops`."""
    opaque = {op: callees(op) for op in ops if op.type in OPAQUE}
    bodies: dict[str, tf.Graph] = {}
    calls: dict[str, set[str]] = {}
    pending = [(op.graph, name) for op, names in opaque.items() for name in names]
    while pending:
        caller, name = pending.pop()
        if name not in bodies:
            body = bodies[name] = functions.function_graph(caller, name)
            calls[name] = {callee for op in body.get_operations() for callee in callees(op)}
            pending += [(body, callee) for callee in calls[name]]

    contents: dict[str, Contents] = {}

    def of(op: tf.Operation) -> Contents:
        parts = [contents[name] for name in callees(op)]
        if op.type in op_types.BRANCHES:
            fullest = max(part.hidden_bytes for part in parts)
            return replace(_joined(parts), hidden_bytes=fullest)
        return _joined(parts, _trips(op) if op.type in op_types.LOOPS else 1)

    for name in toposort_flatten(calls):
        body = bodies[name]
        marks = [
            t
            for t in body.get_collection(COLLECTION)
            if tf.is_symbolic_tensor(t) and t.graph is body
        ]
        ops_inside = body.get_operations()
        own = Contents(
            frozenset(op.type for op in ops_inside), len(marks), _stored(ops_inside, batch)
        )
        contents[name] = _joined([own, *(of(op) for op in ops_inside if op.type in OPAQUE)])
    return {op: of(op) for op in opaque}


def _joined(parts: list[Contents], times: int = 1) -> Contents:
    types = frozenset(op_type for part in parts for op_type in part.op_types)
    hidden = times * sum(part.hidden_bytes for part in parts)
    return Contents(types, sum(part.marks for part in parts), hidden)


def _stored(ops: list[tf.Operation], batch: int) -> int:
    values = [op.inputs[1] for op in ops if op.type == "TensorListPushBack"]
    values += [tensor for op in ops if op.type == "OptionalFromValue" for tensor in op.inputs]
    return sum(
        math.prod(batch if size is None else size for size in value.shape.as_list())
        * value.dtype.size
        for value in values
        if value.shape.rank is not None and effects.is_data(value.dtype)
        if value.op.type != "ReadVariableOp"
    )


def _trips(loop: tf.Operation) -> int:
    """A loop's length: the least of the constants that its condition counts up to."""
    condition = functions.function_graph(loop.graph, loop.get_attr("cond").name)
    outer = {inner.op: tensor for inner, tensor in zip(condition.inputs, loop.inputs, strict=False)}
    bounds = [op.inputs[1] for op in condition.get_operations() if op.type == "Less"]
    given = [outer.get(bound.op, bound) for bound in bounds if bound.dtype.is_integer]
    limits = [tf.get_static_value(bound) for bound in given if bound.shape.rank == 0]
    return min((int(n) for n in limits if n is not None and n >= 0), default=_ASSUMED_TRIPS)
