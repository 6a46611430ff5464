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
from .._ops import checks_entries, traits
from .._ops.common.images import is_channels_last
from .._target import Target
from .._tensorflow import concrete, formulas, functions
from . import inline
from .edits import stock_edges, stock_waits
from .regions.marks import regions_of

_NOT_STRAIGHT = traits.LOOPS | traits.BRANCHES | traits.CALLS


def inlined(function: Any, inputs: list[Any]) -> Callable[[list[Any]], list[tf.Tensor]] | None:
    """What to run in place of the call, if anything."""
    graph = tf.compat.v1.get_default_graph()
    if not (
        functions.will_finish(graph)
        and formulas.is_recorded_once(inputs)
        and inline.may_inline(function, is_compiled_here=True)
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
    if functions.is_compiled(concrete.function_attributes(function)):
        is_plain = is_plain and (concrete.is_caller_compiled() or all(map(_needs_no_xla, ops)))
    return partial(_run, function.graph, ops, results) if is_plain else None


def _needs_no_xla(op: tf.Operation) -> bool:
    """Whether its own kernel does what XLA's does. XLA draws other numbers, and checks less."""
    if op.type in traits.CALLS:
        return all(map(_needs_no_xla, inline.body_of(op).get_operations()))
    if op.type not in traits.ALIKE_UNDER_XLA or checks_entries(op):
        return False
    if op.type in traits.CONVOLUTIONS and not Target.current().on(op).is_gpu:
        # A CPU's kernels lack the other kinds, or their gradients.
        is_whole = op.inputs[0].shape[-1:] == op.inputs[1].shape[-2:-1]
        return is_channels_last(op) and is_whole and set(op.get_attr("dilations")) == {1}
    return True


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
        arguments = [graph.capture(tf.convert_to_tensor(tensor)) for tensor in inputs]
        with formulas.unrecorded(), stock_edges(body):
            # One argument may be made from another, and its gradient must not count twice.
            given = [tf.identity(t) if effects.is_data(t.dtype) else t for t in arguments]
            values = dict(zip(map(key, body.inputs), given, strict=True))
            inline.replay_ops(ops, values, waits=stock_waits)
            outputs = [tf.identity(values[key(tensor)]) for tensor in results]
    pairs = zip(given, arguments, strict=True)
    sources = {key(own): (own, old) for own, old in pairs if formulas.may_have_gradient(own)}
    if floats := list(filter(effects.is_differentiable, outputs)):
        formulas.as_one_op(floats, *zip(*sources.values(), strict=True))
    return outputs
