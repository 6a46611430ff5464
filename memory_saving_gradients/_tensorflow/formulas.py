"""Stock gradients, tapes' recording, and gradient formulas of our own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
    gradients_impl,
)

from .graphs import identity_n, intercepting_captures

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


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    gradient: Callable[[list[tf.Tensor], list[tf.Tensor], list[Any]], list[Any]],
) -> list[tf.Tensor]:
    """Passes `outputs` on. `gradient(outputs, inputs, seeds)` takes theirs straight to `inputs`.

    `tf.custom_gradient` would register the function globally and so keep its graph alive. Here,
    a graph that is exported falls back to the stock gradient.
    """
    count = len(outputs)

    def of_op(op: tf.Operation, *seeds: Any) -> list[Any]:
        slopes = gradient(op.outputs[:count], list(op.inputs[count:]), list(seeds[:count]))
        return [None] * count + slopes

    passed = identity_n([*outputs, *inputs], "checkpoint")
    op = passed[0].op
    op._gradient_function = of_op
    record.record_operation(
        "Checkpoint", passed[:count], list(inputs), lambda *seeds: of_op(op, *seeds)[count:]
    )
    return list(passed[:count])


def copy_gradient(source: tf.Operation, target: tf.Operation) -> None:
    target._gradient_function = source._gradient_function


def has_custom_gradient(op: tf.Operation) -> bool:
    return "_gradient_op_type" in op.node_def.attr


def redirect_gradient(copy: tf.Operation, swap: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Makes a custom gradient read `swap(tensor)` for each tensor that it has closed over."""
    gradient = ops.get_gradient_function(copy)

    def redirected(*args: Any) -> Any:
        with intercepting_captures(tf.compat.v1.get_default_graph(), swap):
            return gradient(*args)

    copy._gradient_function = redirected
