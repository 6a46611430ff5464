"""Replays a function's ops in the current graph, with the functions that it calls flattened."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from .._analysis.buffers import Key, key
from .._analysis.step import inputs_first, parents_first, walk_back
from .._tensorflow import concrete, control_flow, formulas, functions, graphs, loops, op_types
from .copies import copy_op
from .regions.marks import carry_regions, regions_of

Calls = tuple[tf.Operation, ...]
# Gets an op, its new inputs and the calls that lead to it, outermost first. Returns its outputs.
Emit = Callable[[tf.Operation, list[tf.Tensor], Calls], Sequence[tf.Tensor]]


def body_of(call: tf.Operation) -> tf.Graph:
    return functions.called_function(call).graph


def is_inlinable(op: tf.Operation) -> bool:
    return (
        op.type in op_types.CALLS
        and functions.is_traced(op)
        and functions.may_be_flattened(functions.called_function(op).cached_definition.attr)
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


def inlining_calls() -> contextlib.AbstractContextManager[None]:
    """The functions that the current graph calls become its own ops, unless a tape records them."""
    graph = tf.compat.v1.get_default_graph()

    def inlined(function: Any, inputs: list[Any]) -> list[tf.Tensor]:
        outputs = replay(function.graph, [graph.capture(tf.convert_to_tensor(t)) for t in inputs])
        return outputs[: concrete.result_count(function)]

    def substitute(function: Any) -> Any:
        is_here = tf.compat.v1.get_default_graph() is graph and not tf.executing_eagerly()
        is_flat = is_here and functions.may_be_flattened(concrete.function_attributes(function))
        return partial(inlined, function) if is_flat and not formulas.is_recording() else None

    return concrete.substituting_calls(substitute)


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
        if outputs and outputs[0] is not None and outputs[0].op.type == op.type:
            _keep_gradients(op, outputs[0].op, values)
        values.update(zip(map(key, op.outputs), outputs, strict=False))
    return made


def _keep_gradients(op: tf.Operation, twin: tf.Operation, values: Mapping[Key, tf.Tensor]) -> None:
    """A custom gradient may close over tensors, which must now be their copies.

    TensorFlow would build a copied loop's body from its definition. That has neither such
    gradients nor the shapes of the variables that nested branches read.
    """
    if op.type == "IdentityN":
        formulas.redirect_gradient(twin, partial(_counterpart, values))
    elif op.type in op_types.LOOPS | op_types.BRANCHES:
        bodies = control_flow.differentiated_bodies(op)
        control_flow.set_bodies(twin, [_cloned(body, values) for body in bodies])
        loops.rename_condition(twin)


def _cloned(body: tf.Graph, outer: Mapping[Key, tf.Tensor]) -> tf.Graph:
    """A loop's body or a branch, op for op, inside the current graph."""
    values: dict[Key, tf.Tensor] = {}
    with loops.new_function(f"{body.name}_copy") as clone, formulas.unrecorded():
        clone.inputs = [loops.placeholder_like(tensor) for tensor in body.inputs]
        twins = {old.op: new.op for old, new in zip(body.inputs, clone.inputs, strict=True)}
        for op in parents_first(body.get_operations(), walk_back(body.get_operations())):
            if op not in twins:
                twins[op] = copy_op(op, [values[key(t)] for t in op.inputs], clone, op.name)
                for before in op.control_inputs:
                    graphs.add_control_input(twins[op], twins[before])
                _keep_gradients(op, twins[op], ChainMap(values, outer))  # type: ignore[arg-type]
            values.update(zip(map(key, op.outputs), twins[op].outputs, strict=True))
    clone.outputs = [values[key(tensor)] for tensor in body.outputs]
    clone.control_outputs = [twins[op] for op in body.control_outputs]
    carry_regions(body, {op: [twin] for op, twin in twins.items()})
    return clone


def _counterpart(values: Mapping[Key, tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    return values.get(key(tensor), tensor) if tf.is_symbolic_tensor(tensor) else tensor
