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
from .._tensorflow import concrete, control_flow, formulas, functions, op_types
from . import inline
from .edits import stock_edges, stock_waits
from .regions.marks import regions_of

_NOT_STRAIGHT = op_types.LOOPS | op_types.BRANCHES | op_types.CALLS


def inlined(function: Any, inputs: list[Any]) -> Callable[[list[Any]], list[tf.Tensor]] | None:
    """What to run in place of the call, if anything."""
    graph = tf.compat.v1.get_default_graph()
    if not (
        functions.will_finish(graph)
        and formulas.is_recorded_once(inputs)
        and inline.may_inline(function, control_flow.compiled_by_xla(graph))
        and function.graph.saveable
        and all(tensor.dtype != tf.variant for tensor in inputs)
        and concrete.accepts(function, inputs)
    ):
        return None
    with stock_edges(function.graph):
        # Without what a rewrite of the function's own gradients has added.
        results = concrete.results_of(function)
        ops = inline.ops_to_replay(function.graph, results, stock_waits)
    are_data = results and all(effects.is_data(tensor.dtype) for tensor in results)
    is_plain = are_data and _is_straight(function.graph, ops)
    return partial(_run, function.graph, ops, results) if is_plain else None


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
    graph = tf.compat.v1.get_default_graph()
    with graph.name_scope("inlined"):
        # One argument may be made from another, and its gradient must not count twice.
        given = [graph.capture(tf.convert_to_tensor(tensor)) for tensor in inputs]
        given = [tf.identity(t) if effects.is_data(t.dtype) else t for t in given]
        values = dict(zip(map(key, body.inputs), given, strict=True))
        with formulas.unrecorded(), stock_edges(body):
            inline.replay_ops(ops, values, waits=stock_waits)
            outputs = [tf.identity(values[key(tensor)]) for tensor in results]
    sources = (t for t in given if effects.is_differentiable(t) or t.dtype == tf.resource)
    distinct = list({key(tensor): tensor for tensor in sources}.values())
    if floats := list(filter(effects.is_differentiable, outputs)):
        formulas.as_one_op(floats, distinct, fills_seeds=True)
    return outputs
