"""Runs a body again in the current graph, alone or followed by its gradient's body."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..._analysis import effects
from ..._analysis.buffers import Key, key
from ..._analysis.step import GradientCall
from ..._ops import traits
from ..._tensorflow import graphs
from .. import inline
from .pairs import Replay

# Plans a replayed body like any other step. It also gets each input, with the tensor it stands for.
BodyPlanner = Callable[[GradientCall, list[tuple[tf.Tensor, tf.Tensor]]], None]


def replay_forward(replay: Replay, given: dict[Key, tf.Tensor]) -> dict[Key, tf.Tensor]:
    values = dict(given)
    inline.replay_ops(replay.ops, values)
    return values


def replay_with_gradient(
    replay: Replay, given: dict[Key, tf.Tensor], inputs: Sequence[Any], planner: BodyPlanner | None
) -> list[Any]:
    """The outputs of the gradient's body. `inputs` has None for what it no longer needs."""
    graph, gradient_body = tf.compat.v1.get_default_graph(), replay.gradient_body
    values = replay_forward(replay, given)
    first_new = graphs.next_creation_index(graph)
    stored = {key(gradient_body.inputs[i]): values[key(t)] for i, t in replay.wanted.items()}
    is_seed = [t is not None and t.dtype != tf.resource and bool(planner) for t in inputs]
    fed = [tf.identity(t) if seed else t for t, seed in zip(inputs, is_seed, strict=True)]

    def emit(op: tf.Operation, operands: list[Any], calls: inline.Calls) -> Sequence[Any]:
        if op.type in traits.FETCHES and key(op.inputs[0]) in stored:
            return [None] * (len(op.outputs) - 1) + [stored[key(op.inputs[0])]]
        if any(operand is None for operand in operands):
            return [None] * len(op.outputs)
        return inline.copy(op, operands, calls)

    # Under XLA a branch reads its intermediates as they are.
    bare = [
        stored[key(inner)] if key(inner) in stored and effects.is_data(inner.dtype) else tensor
        for inner, tensor in zip(gradient_body.inputs, fed, strict=True)
    ]
    outputs = inline.replay(gradient_body, bare, emit)
    made = [t for t in stored.values() if effects.is_data(t.dtype)]
    if planner and made:
        last = max(made, key=lambda tensor: graphs.creation_index(tensor.op))
        seeds = [t for t, seed in zip(fed, is_seed, strict=True) if seed]
        models = [(value, op.outputs[index]) for (op, index), value in given.items()]
        models += [p for p in zip(inputs, gradient_body.inputs, strict=True) if p[0] is not None]
        planner(GradientCall([last], seeds, outputs, [], first_new), models)
    return outputs
