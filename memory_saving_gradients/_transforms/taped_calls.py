"""Runs a nested `tf.function` as the caller's own ops, where a tape is about to record its call.

The step can then be planned whole and in chunks, and a compiled call in a compiled step is not
opaque. Other calls are opened after they are differentiated, by `calls.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from .._analysis import effects
from .._analysis.buffers import key
from .._analysis.contents import COLLECTION
from .._analysis.step import inputs_first
from .._tensorflow import concrete, control_flow, formulas, functions, graphs, op_types
from . import inline
from .edits import stock_edges
from .regions.marks import regions_of

_NOT_STRAIGHT = op_types.LOOPS | op_types.BRANCHES | op_types.CALLS


def inlined(function: Any, inputs: list[Any]) -> Callable[[list[Any]], list[tf.Tensor]] | None:
    """What to run in place of the call, if anything."""
    graph, attributes = tf.compat.v1.get_default_graph(), concrete.function_attributes(function)
    is_fused = functions.is_compiled(attributes) and control_flow.compiled_by_xla(graph)
    if not (
        functions.will_finish(graph)
        and formulas.is_recorded_once(inputs)
        and (is_fused or functions.may_be_flattened(attributes))
        and function.graph.saveable
        and all(tensor.dtype != tf.variant for tensor in inputs)
        and concrete.accepts(function, inputs)
    ):
        return None
    with stock_edges(function.graph):
        results = function.graph.outputs[: concrete.result_count(function)]
        ops = _running(function.graph, results)
    are_data = results and all(effects.is_data(tensor.dtype) for tensor in results)
    is_plain = are_data and _is_straight(function.graph, ops)
    return partial(_run, function.graph, ops, results) if is_plain else None


def _running(body: tf.Graph, results: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """Without what a rewrite of the function's own gradients has added."""
    roots = [op for op in body.get_operations() if effects.is_stateful(op.type)]
    ops = inputs_first([*roots, *(tensor.op for tensor in results)], lambda _: True)
    return inputs_first(sorted(ops, key=graphs.creation_index), lambda _: True)


def _is_straight(body: tf.Graph, ops: Sequence[tf.Operation]) -> bool:
    """A loop, a branch, a region or a mark is known by its own graph, and so stays in its call."""
    is_marked = any(getattr(t, "graph", None) is body for t in body.get_collection(COLLECTION))
    inner = [inline.body_of(op) for op in ops if inline.is_inlinable(op)]
    return (
        not (is_marked or regions_of(body))
        and sum(op.type in _NOT_STRAIGHT for op in ops) == len(inner)
        and all(_is_straight(graph, graph.get_operations()) for graph in inner)
    )


def _run(
    body: tf.Graph, ops: Sequence[tf.Operation], results: Sequence[tf.Tensor], inputs: list[Any]
) -> list[tf.Tensor]:
    graph, arguments = tf.compat.v1.get_default_graph(), {tensor.op for tensor in body.inputs}
    with graph.name_scope("inlined"):
        # One argument may be made from another, and its gradient must not count twice.
        given = [graph.capture(tf.convert_to_tensor(tensor)) for tensor in inputs]
        given = [tf.identity(t) if effects.is_data(t.dtype) else t for t in given]
        values = dict(zip(map(key, body.inputs), given, strict=True))
        with formulas.unrecorded(), stock_edges(body):
            inline.replay_ops([op for op in ops if op not in arguments], values)
            outputs = [tf.identity(values[key(tensor)]) for tensor in results]
    sources = (t for t in given if effects.is_differentiable(t) or t.dtype == tf.resource)
    distinct = list({key(tensor): tensor for tensor in sources}.values())
    if floats := list(filter(effects.is_differentiable, outputs)):
        formulas.as_one_op(floats, distinct, fills_seeds=True)
    return outputs
