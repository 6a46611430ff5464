"""The graph of `scan`: a stock loop, marked so that any gradient of it is opened."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ..._analysis.contents import passed_on
from ..._analysis.effects import is_differentiable
from ..._ops import record_of
from ..._tensorflow import formulas, loops
from .. import inline
from .hook import always_open

Tensors = list[tf.Tensor]


def run_scan(fn: Callable[..., Tensors], init: Tensors, xs: Tensors) -> Tensors:
    """The last carry and the stacked outputs. `fn` takes a carry and a row of each of `xs`."""
    specs = [tf.TensorSpec(t.shape, t.dtype) for t in init]
    specs += [tf.TensorSpec(x.shape[1:], x.dtype) for x in xs]
    traced = tf.function(fn).get_concrete_function(*specs)
    ys = traced.graph.outputs[len(init) :]
    known = next((x.shape[0] for x in xs if x.shape[0] is not None), None)
    if known == 0:
        return [*init, *map(_empty, ys)]
    graph = tf.compat.v1.get_default_graph()
    for variable in traced.variables:
        loops.watch_as_read(variable)
    given = [*init, *xs, *map(graph.capture, traced.captured_inputs)]
    given = [t if t.dtype == tf.resource else tf.identity(t) for t in given]
    start, rows, captures = given[: len(init)], given[len(init) : len(specs)], given[len(specs) :]

    def iteration(at: tf.Tensor, *state: tf.Tensor) -> Tensors:
        body = tf.compat.v1.get_default_graph()
        inner = [body.capture(tensor) for tensor in captures]
        row = [
            loops.get_item(items, at, s)
            for items, s in zip(sources, specs[len(init) :], strict=True)
        ]
        outputs = inline.replay(traced.graph, [*state[: len(init)], *row, *inner], _with_seed)
        # A custom gradient may read variables, and a loop's gradient gets only the loop's own.
        lent = dict(zip(map(id, traced.captured_inputs), inner, strict=True))
        for op in (op for op in body.get_operations() if op.type == "IdentityN"):
            formulas.redirect_gradient(op, lambda tensor: lent.get(id(tensor), tensor))
        for output, model in zip(outputs, init, strict=False):
            output.set_shape(model.shape)
        written = map(partial(loops.set_item, at), state[len(init) :], outputs[len(init) :])
        return [at + 1, *outputs[: len(init)], *written]

    with formulas.unrecorded():
        length = tf.shape(rows[0])[0] if known is None else tf.constant(known)
        sources = [loops.split_rows(x) for x in rows]
        state = [tf.constant(0), *start, *(loops.reserve_list(y, length) for y in ys)]
        first, *state = loops.loop(lambda at, *_: at < length, iteration, state, most=length)
        always_open(passed_on(first).op, is_dense=True)
        stacks = [
            _stacked(s, y, length, known) for s, y in zip(state[len(init) :], ys, strict=True)
        ]
        outputs = [*state[: len(init)], *stacks]
    if floats := [tensor for tensor in outputs if is_differentiable(tensor)]:
        formulas.as_one_op(
            floats, [t for t in given if is_differentiable(t) or t.dtype == tf.resource]
        )
    return outputs


def _stacked(items: tf.Tensor, like: tf.Tensor, length: tf.Tensor, known: int | None) -> tf.Tensor:
    stack = partial(loops.stack_items, items, like, known)
    # An empty list cannot be stacked while its items' sizes are unknown.
    is_safe = known or like.shape.is_fully_defined()
    stacked = stack() if is_safe else tf.cond(length > 0, stack, partial(_empty, like))
    stacked.set_shape(tf.TensorShape([known]).concatenate(like.shape))
    return stacked


def _empty(like: Any) -> tf.Tensor:
    sizes = like.shape.as_list() if like.shape else []
    return tf.zeros([0, *(size or 0 for size in sizes)], like.dtype)


def _with_seed(op: tf.Operation, inputs: Tensors, calls: inline.Calls) -> Sequence[tf.Tensor]:
    if op.type == "EagerPyFunc" and all(
        any(map(is_differentiable, t)) for t in (inputs, op.outputs)
    ):
        raise ValueError(
            f"scan cannot replay this step: gradients would pass through the stateful op "
            f"{op.name!r}, which keeps one tape for all steps. Move it out of fn."
        )
    # A draw is as large as an activation. Its seed is two numbers, so the seed is what is kept.
    if not ((stateless := record_of(op).stateless) and op.outputs[0].dtype.is_floating):
        return inline.copy(op, inputs, calls)
    seeds = {name: op.get_attr(name) for name in ("seed", "seed2")}
    seed = tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1, **seeds)
    draw = getattr(tf.raw_ops, stateless)(shape=inputs[0], seed=seed, dtype=op.outputs[0].dtype)
    draw.set_shape(op.outputs[0].shape)
    return [draw]
