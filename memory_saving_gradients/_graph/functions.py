"""Looks inside the calls, conditionals and loops that a step treats as single ops."""

from collections.abc import Iterable
from dataclasses import dataclass

import tensorflow as tf
from toposort import toposort_flatten

from .. import _op_types
from . import private

COLLECTION = "checkpoints"
OPAQUE = _op_types.CALLS | _op_types.LOOPS | _op_types.BRANCHES


@dataclass(frozen=True)
class Contents:
    """What an op holds, in its own functions and in those that they call."""

    op_types: frozenset[str] = frozenset()
    marks: int = 0


def callees(op: tf.Operation) -> list[str]:
    if op.type not in OPAQUE:
        return []
    functions = [f for value in op.node_def.attr.values() for f in (value.func, *value.list.func)]
    return sorted(function.name for function in functions if function.name)


def look_inside(graph: tf.Graph, ops: Iterable[tf.Operation]) -> dict[tf.Operation, Contents]:
    """The contents of each opaque op among `ops`."""
    opaque = {op: callees(op) for op in ops if op.type in OPAQUE}
    bodies: dict[str, tf.Graph] = {}
    calls: dict[str, set[str]] = {}
    pending = [(graph, name) for names in opaque.values() for name in names]
    while pending:
        caller, name = pending.pop()
        if name not in bodies:
            body = bodies[name] = private.function_graph(caller, name)
            calls[name] = {callee for op in body.get_operations() for callee in callees(op)}
            pending += [(body, callee) for callee in calls[name]]

    contents: dict[str, Contents] = {}
    for name in toposort_flatten(calls):
        body = bodies[name]
        marks = [t for t in body.get_collection(COLLECTION) if getattr(t, "graph", None) is body]
        own = Contents(frozenset(op.type for op in body.get_operations()), len(marks))
        contents[name] = _joined([own, *(contents[callee] for callee in calls[name])])
    return {op: _joined([contents[name] for name in names]) for op, names in opaque.items()}


def _joined(parts: list[Contents]) -> Contents:
    types = frozenset(op_type for part in parts for op_type in part.op_types)
    return Contents(types, sum(part.marks for part in parts))
