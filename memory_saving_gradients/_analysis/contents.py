"""Looks inside the calls, conditionals and loops that a step treats as single ops."""

from collections.abc import Iterable

import tensorflow as tf
from toposort import toposort_flatten

from .._ops import traits
from .._tensorflow import functions

COLLECTION = "checkpoints"


def callees(op: tf.Operation) -> list[str]:
    return functions.functions_used(op) if op.type in traits.OPAQUE else []


def passed_on(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in traits.IDENTITIES:
        tensor = tensor.op.inputs[0]
    return tensor


def bodies_of(op: tf.Operation) -> list[tf.Graph]:
    """A loop's body, a conditional's branches or a call's function. Other ops may share them."""
    names = [op.get_attr("body").name] if op.type in traits.LOOPS else callees(op)
    return [functions.function_graph(op.graph, name) for name in names]


def usual_bodies(op: tf.Operation) -> list[tf.Graph]:
    """The op's bodies, without a branch for the case that a variable holds NaN.

    Training has failed by then. Keras has such a branch where it divides a sparse gradient, and at
    its largest that is several times the size of the variable.
    """
    bodies = bodies_of(op)
    tests = [op.inputs[0].op] if op.type in traits.BRANCHES and "If" in op.type else []
    for test in tests:
        if test.type == "IsNan" and _is_of_variables(test):
            return [functions.function_graph(op.graph, op.get_attr("else_branch").name)]
        if test.type in ("Any", "LogicalOr", "Squeeze", "Identity"):
            tests += [tensor.op for tensor in test.inputs]
    return bodies


def _is_of_variables(op: tf.Operation) -> bool:
    """Whether it is made entry by entry from variables and constants alone."""
    made = [op]
    for own in made:
        if own is op or own.type in traits.ELEMENTWISE:
            made += [tensor.op for tensor in own.inputs if tensor.op not in made]
        elif own.type not in traits.CONSTANTS | traits.VARIABLES:
            return False
    return True


def opaque_in(body: tf.Graph) -> list[tf.Operation]:
    return [op for op in body.get_operations() if op.type in traits.OPAQUE]


def is_invariant(body: tf.Graph, index: int) -> bool:
    tensor = body.inputs[index]
    return tensor.dtype == tf.resource or passed_on(body.outputs[index]) is tensor


def graphs_inside(ops: Iterable[tf.Operation]) -> dict[str, tf.Graph]:
    """The functions that the ops run, however deeply, by name."""
    bodies: dict[str, tf.Graph] = {}
    pending = [(op.graph, name) for op in ops for name in callees(op)]
    for caller, name in pending:
        if name not in bodies:
            body = bodies[name] = functions.function_graph(caller, name)
            pending += [(body, callee) for op in body.get_operations() for callee in callees(op)]
    return bodies


def kinds_inside(ops: Iterable[tf.Operation]) -> dict[tf.Operation, frozenset[str]]:
    """The op types inside each opaque op among `ops`."""
    opaque = [op for op in ops if op.type in traits.OPAQUE]
    inner = {name: body.get_operations() for name, body in graphs_inside(opaque).items()}
    calls = {name: {callee for op in ops for callee in callees(op)} for name, ops in inner.items()}
    kinds: dict[str, frozenset[str]] = {}
    for name in toposort_flatten(calls):
        kinds[name] = frozenset(op.type for op in inner[name]).union(
            *map(kinds.__getitem__, calls[name])
        )
    return {op: frozenset().union(*map(kinds.__getitem__, callees(op))) for op in opaque}


def kinds_in(body: tf.Graph) -> frozenset[str]:
    """The op types in a graph, however deeply."""
    ops = body.get_operations()
    return frozenset(op.type for op in ops).union(*kinds_inside(ops).values())


def marked_ops(graph: tf.Graph) -> set[tf.Operation]:
    """A function or a body also lists the marks of the graphs round it."""
    marks = tf.nest.flatten(graph.get_collection(COLLECTION))
    return {t.op for t in marks if tf.is_symbolic_tensor(t) and t.graph is graph}
