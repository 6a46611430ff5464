"""Stock gradients, tapes' recording, and gradient formulas of our own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
    gradients_impl,
    gradients_util,
)

from .graphs import intercepting_captures

# Taken from where they are defined, which no patch touches, so that a patch cannot call itself.
STOCK_GRADIENTS_MODULE = gradients_impl
stock_gradients = gradients_impl.gradients
stock_gradients_v2 = gradients_impl.gradients_v2


def set_gradient_type(op: tf.Operation, op_type: str) -> None:
    op._set_attr("_gradient_op_type", tf.compat.v1.AttrValue(s=op_type.encode()))


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """No tape sees the ops that are made inside."""
    paused: contextlib.AbstractContextManager[None] = record.stop_recording()
    return paused


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """As `tf.init_scope`, but a tape that is made inside records."""
    with tf.init_scope():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        yield


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def is_recorded_once(tensors: Sequence[tf.Tensor]) -> bool:
    """By one tape, which is not persistent, and by no forward accumulator."""
    orders = gradients_util.PossibleTapeGradientTypes(list(tensors))
    is_first = orders == gradients_util.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER
    return is_first and not forwardprop_util.pack_tangents(list(tensors)).tangents


def as_one_op(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], fills_seeds: bool = False
) -> None:
    """Shows tapes a piece of a graph that they have not seen, and differentiates it symbolically.

    A tape that could be differentiated again would have a loop keep all its iterations. `inputs`
    must not depend on each other. With `fills_seeds`, an unused output has a gradient of zeros, as
    a function's has.
    """
    source = outputs[0].graph

    def gradient(*seeds: Any) -> list[Any]:
        if fills_seeds:
            both = zip(outputs, seeds, strict=True)
            seeds = tuple(tf.zeros_like(y) if seed is None else seed for y, seed in both)
        pairs = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if seed is not None]
        with unrecorded():
            fresh = [tf.identity(tf.convert_to_tensor(seed)) for _, seed in pairs]
        # Recording must be on here, since a custom gradient may use a tape of its own.
        slopes = gradients_util._GradientsHelper(
            [y for y, _ in pairs], list(inputs), fresh, stop_gradients=inputs, src_graph=source
        )
        if is_recording() and tf.compat.v1.get_default_graph() is source:
            slopes = [None if s is None else tf.convert_to_tensor(s) for s in slopes]
            for (_, seed), passed in zip(pairs, fresh, strict=True):
                record.record_operation("Identity", [passed], [seed], lambda slope: [slope])
            if found := [slope for slope in slopes if slope is not None]:
                as_one_op(found, [*inputs, *fresh])
        return list(slopes)

    record.record_operation("Checkpoint", list(outputs), list(inputs), gradient)


def copy_gradient(source: tf.Operation, target: tf.Operation) -> None:
    target._gradient_function = source._gradient_function


def redirect_gradient(copy: tf.Operation, swap: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Makes a custom gradient read `swap(tensor)` for each tensor that it has closed over."""
    gradient = ops.get_gradient_function(copy)

    def redirected(*args: Any) -> Any:
        with intercepting_captures(tf.compat.v1.get_default_graph(), swap):
            return gradient(*args)

    copy._gradient_function = redirected
