"""`scan`: a loop whose backward pass keeps the square root of its steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from .._graph import private
from .._graph.loop import Loop
from .._graph.loop_step import LoopStep
from .eager_regions import call_traced

Step = Callable[[Any, Any], tuple[Any, Any]]


@private.unconverted
def scan(fn: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` along the first axis of `xs`, and returns `(carry, ys)`.

    It saves under stock tapes and gradients. `init`, `xs` and `y` may be nested, and `y` may be
    None. `fn` is traced, as in a `tf.function`, and its effects happen once a step.
    """
    init, xs = _map(tf.convert_to_tensor, init), _map(tf.convert_to_tensor, xs)
    shapes = [x.shape for x in _leaves(xs)]
    if not shapes or not all(shape.rank for shape in shapes):
        raise ValueError(
            f"xs must hold tensors whose first axis is the steps, not the shapes {shapes}."
        )
    if len({shape[0] for shape in shapes} - {None}) > 1:
        raise ValueError(f"The tensors in xs must be of one length, and have the shapes {shapes}.")
    if tf.executing_eagerly():
        result: tuple[Any, Any] = call_traced(partial(_in_graph, fn), (init, xs), {})
        return result
    return _in_graph(fn, init, xs)


def _in_graph(fn: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    carried, rows, ys = _leaves(init), _leaves(xs), []

    @private.unconverted
    def step(*inputs: tf.Tensor) -> list[tf.Tensor]:
        result = private.converted(fn)(_pack(init, inputs), _pack(xs, inputs[len(carried) :]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"fn must return (carry, y), where y may be None, not {result!r}.")
        carry, y = (_map(tf.convert_to_tensor, part) for part in result)
        _check_carry(init, carry)
        ys.append(y)
        return [*_leaves(carry), *_leaves(y)]

    specs = [tf.TensorSpec(t.shape, t.dtype) for t in carried]
    specs += [tf.TensorSpec(x.shape[1:], x.dtype) for x in rows]
    outputs = Loop(LoopStep(step, specs), carried, rows).run()
    return _pack(init, outputs), _pack(ys[-1], outputs[len(carried) :])


def _check_carry(init: Any, carry: Any) -> None:
    try:
        tf.nest.assert_same_structure(init, carry, check_types=False)
        pairs = zip(_leaves(init), _leaves(carry), strict=True)
        same = all(a.dtype == b.dtype and a.shape.is_compatible_with(b.shape) for a, b in pairs)
    except ValueError:
        same = False
    if not same:
        given, returned = (_map(lambda t: f"{t.dtype.name}{t.shape}", c) for c in (init, carry))
        raise ValueError(f"fn must return a carry like init, which is {given}, not {returned}.")


def _map(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)


def _leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _pack(structure: Any, leaves: Any) -> Any:
    remaining = iter(leaves)
    return _map(lambda _: next(remaining), structure)
