"""Replays a function's ops in the current graph, with the functions that it calls flattened."""

from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf

from .._analysis.buffers import Key, key
from .._analysis.step import inputs_first
from .._tensorflow import formulas, functions, graphs, op_types
from .copies import copy_op
from .regions.marks import carry_regions, regions_of

Calls = tuple[tf.Operation, ...]
# Gets an op, its new inputs and the calls that lead to it, outermost first. Returns its outputs.
Emit = Callable[[tf.Operation, list[tf.Tensor], Calls], Sequence[tf.Tensor]]


def body_of(call: tf.Operation) -> tf.Graph:
    return functions.called_function(call).graph


def is_inlinable(op: tf.Operation) -> bool:
    return op.type in op_types.CALLS and functions.may_be_flattened(
        functions.called_function(op).cached_definition.attr
    )


def inlined_name(op: tf.Operation, calls: Calls) -> str:
    # TensorFlow inlines the call as well, under its bare name, and would confuse the two.
    return "".join(f"{call.name}_inlined/" for call in calls) + op.name


def copy(op: tf.Operation, inputs: list[tf.Tensor], calls: Calls) -> Sequence[tf.Tensor]:
    """Emits the op as it is. `tf.function` puts the effects in order again."""
    graph = tf.compat.v1.get_default_graph()
    with graph.device(next((call.device for call in reversed(calls) if call.device), "")):
        return list(copy_op(op, inputs, graph, inlined_name(op, calls)).outputs)


def replay(
    body: tf.Graph, inputs: Sequence[tf.Tensor], emit: Emit = copy, calls: Calls = ()
) -> list[tf.Tensor]:
    """Returns what stands for `body.outputs`."""
    values: dict[Key, tf.Tensor] = dict(zip(map(key, body.inputs), inputs, strict=True))
    arguments = {tensor.op for tensor in body.inputs}
    ops = inputs_first(body.get_operations(), lambda tensor: True)
    made = replay_ops([op for op in ops if op not in arguments], values, emit, calls)
    if regions_of(body):
        new = tf.compat.v1.get_default_graph().get_operations()
        carry_regions(body, {op: new[span] for op, span in made.items()})
    return [values[key(tensor)] for tensor in body.outputs]


def replay_ops(
    ops: Sequence[tf.Operation], values: dict[Key, tf.Tensor], emit: Emit = copy, calls: Calls = ()
) -> dict[tf.Operation, slice]:
    """Adds their outputs to `values`. Returns where each op's copies lie among the graph's ops."""
    graph, made = tf.compat.v1.get_default_graph(), {}
    for op in (op for op in ops if op.type != "NoOp"):
        given = [values[key(tensor)] for tensor in op.inputs]
        start = graphs.operation_count(graph)
        if is_inlinable(op):
            outputs: Sequence[tf.Tensor] = replay(body_of(op), given, emit, (*calls, op))
        else:
            outputs = emit(op, given, calls)
        made[op] = slice(start, graphs.operation_count(graph))
        if op.type == "IdentityN" and outputs[0].op.type == "IdentityN":
            formulas.redirect_gradient(outputs[0].op, partial(_counterpart, values))
        values.update(zip(map(key, op.outputs), outputs, strict=False))
    return made


def _counterpart(values: dict[Key, tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    return values.get(key(tensor), tensor) if tf.is_symbolic_tensor(tensor) else tensor
