"""`scan`: a loop whose backward pass keeps the square root of its steps."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._tensorflow import autograph
from .._tensorflow.keras_losses import catching_losses
from .._transforms.loops.scan import run_scan
from .._transforms.regions.running import region

Body = Callable[[Any, Any], tuple[Any, Any]]


@autograph.unconverted
def scan(fn: Body, init: Any, xs: Any) -> tuple[Any, Any]:
    """Runs `carry, y = fn(carry, x)` along the first axis of `xs`, and returns `(carry, ys)`.

    It saves under stock tapes and gradients. `init`, `xs` and `y` may be nested, and `y` may be
    None. The effects of `fn` happen once a step. Eagerly it is called at each step, and in a
    graph it is traced once.

    >>> total, sums = msg.scan(lambda total, x: (total + x, total + x), 0.0, tf.ones(3))
    >>> sums.numpy().tolist()
    [1.0, 2.0, 3.0]
    """
    init, xs = _map(tf.convert_to_tensor, init), _map(tf.convert_to_tensor, xs)
    shapes = [x.shape for x in _leaves(xs)]
    if not shapes or not all(shape.rank for shape in shapes):
        raise ValueError(
            f"xs must hold tensors whose first axis is the steps, not the shapes {shapes}."
        )
    if len({shape[0] for shape in shapes} - {None}) > 1:
        raise ValueError(f"The tensors in xs must be of one length, and have the shapes {shapes}.")
    if not tf.executing_eagerly():
        return _in_graph(fn, init, xs)
    if shapes[0][0]:
        return _eagerly(fn, init, xs)
    # Only a trace can tell the shapes of outputs that no step makes.
    return init, tf.function(lambda: _in_graph(fn, init, xs)[1], autograph=False)()


def _eagerly(fn: Body, init: Any, xs: Any) -> tuple[Any, Any]:
    """A Python loop, with a region round each segment."""
    rows = list(zip(*map(tf.unstack, _leaves(xs)), strict=True))
    span, carry, ys = math.isqrt(len(rows)), init, []
    for start in range(0, len(rows), span):
        with region(policy=None):
            for row in rows[start : start + span]:
                carry, y = _checked(init, fn(carry, _pack(xs, row)))
                carry = _pack(init, _leaves(carry))
                ys.append(y)
    return carry, _pack(ys[-1], map(tf.stack, zip(*map(_leaves, ys), strict=True)))


def _in_graph(fn: Body, init: Any, xs: Any) -> tuple[Any, Any]:
    carried, rows, traces = _leaves(init), _leaves(xs), []

    @autograph.unconverted
    def body(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with catching_losses() as added:
            result = autograph.converted(fn)(_pack(init, inputs), _pack(xs, inputs[len(carried) :]))
        carry, y = _checked(init, result)
        traces.append((y, added))
        return [*_leaves(carry), *_leaves(y), *(loss for _, loss in added.losses)]

    outputs = run_scan(body, carried, rows)
    y, added = traces[-1]
    ys = outputs[len(carried) :]
    # Each layer ends with the losses that a Python loop would have left it.
    for (layer, _), losses in zip(added.losses, ys[len(_leaves(y)) :], strict=True):
        layer.add_loss(tf.reduce_sum(losses[-1:] if id(layer) in added.cleared else losses, 0))
    return _pack(init, outputs), _pack(y, ys)


def _checked(init: Any, result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"fn must return (carry, y), where y may be None, not {result!r}.")
    carry, y = (_map(tf.convert_to_tensor, part) for part in result)
    try:
        tf.nest.assert_same_structure(init, carry, check_types=False)
        pairs = zip(_leaves(init), _leaves(carry), strict=True)
        same = all(a.dtype == b.dtype and a.shape.is_compatible_with(b.shape) for a, b in pairs)
    except ValueError:
        same = False
    if not same:
        given, returned = (_map(lambda t: f"{t.dtype.name}{t.shape}", c) for c in (init, carry))
        raise ValueError(f"fn must return a carry like init, which is {given}, not {returned}.")
    return carry, y


def _map(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)


def _leaves(structure: Any) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _pack(structure: Any, leaves: Any) -> Any:
    remaining = iter(leaves)
    return _map(lambda _: next(remaining), structure)
