"""Stock gradients, tapes' recording, and gradient formulas of our own."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop_util, forwardprop_util, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
    gradients_impl,
    gradients_util,
)

from .graphs import attached, intercepting_captures
from .patching import for_good, wrap

# Taken from where they are defined, which no patch touches, so that a patch cannot call itself.
STOCK_GRADIENTS_MODULE = gradients_impl
stock_gradients = gradients_impl.gradients
stock_gradients_v2 = gradients_impl.gradients_v2


class _Thread(threading.local):
    piece: tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]] | None = None


_thread = _Thread()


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
    """Whether just one tape records these, which is not persistent, and no forward accumulator."""
    orders = gradients_util.PossibleTapeGradientTypes(list(tensors))
    is_first = orders == gradients_util.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER
    return is_first and not forwardprop_util.pack_tangents(list(tensors)).tangents


def as_one_op(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], arguments: Sequence[tf.Tensor] = ()
) -> None:
    """Shows tapes a piece of a graph that they have not seen, and differentiates it symbolically.

    A tape that could be differentiated again would have a loop keep all its iterations. `inputs`
    must not depend on each other.

    A piece that stands for a call names its `arguments`, of which the inputs are identities. As for
    a call, tapes then record those, and an unused output has a gradient of zeros. A tape may not
    know an argument yet, as when an accumulator calls a function on an op's result.
    """
    source, known = outputs[0].graph, arguments or inputs
    made = {(op, index) for op in _between(outputs, known) for index in range(len(op.outputs))}
    hidden_from_tapes(source).update(made - {(t.op, t.value_index) for t in outputs})

    def gradient(*seeds: Any) -> list[Any]:
        if arguments:
            both = zip(outputs, seeds, strict=True)
            seeds = tuple(tf.zeros_like(y) if seed is None else seed for y, seed in both)
        pairs = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if seed is not None]
        with unrecorded():
            fresh = [tf.identity(tf.convert_to_tensor(seed)) for _, seed in pairs]
        # Recording must be on here, since a custom gradient may use a tape of its own.
        with _only_between(outputs, inputs):
            slopes = gradients_util._GradientsHelper(
                [y for y, _ in pairs], list(inputs), fresh, stop_gradients=inputs, src_graph=source
            )
        if is_recording() and tf.compat.v1.get_default_graph() is source:
            slopes = [None if s is None else tf.convert_to_tensor(s) for s in slopes]
            for (_, seed), passed in zip(pairs, fresh, strict=True):
                record.record_operation("Identity", [passed], [seed], lambda slope: [slope])
            if found := [slope for slope in slopes if slope is not None]:
                as_one_op(found, [*inputs, *fresh], [*known, *fresh] if arguments else ())
        return list(slopes)

    record.record_operation("Checkpoint", list(outputs), list(known), gradient)


def _between(outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]) -> set[tf.Operation]:
    """The ops that a gradient may pass on its way from the outputs to the inputs."""
    ends, found, pending = {tensor.op for tensor in inputs}, set(), list(outputs)
    for tensor in pending:
        if tensor.op not in found and tensor.op not in ends:
            found.add(tensor.op)
            pending += filter(may_have_gradient, tensor.op.inputs)
    return found


@contextlib.contextmanager
def _only_between(outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]) -> Iterator[None]:
    """The next `tf.gradients` of this thread looks at no other ops.

    It would walk all that follows from its inputs, and so the whole graph for each piece of it.
    """
    _narrow_walks()
    _thread.piece = outputs, inputs
    try:
        yield
    finally:
        _thread.piece = None


@functools.cache
def _narrow_walks() -> None:
    def mark(stock: Callable[..., Any], starts: Any, reached: set[Any], graphs: Any) -> None:
        piece, _thread.piece = _thread.piece, None
        if piece is None:
            stock(starts, reached, graphs)
            return
        readers = defaultdict[tf.Operation, list[tf.Operation]](list)
        # Only now, since a hook may have put moved edges back.
        for op in _between(*piece):
            for tensor in filter(may_have_gradient, op.inputs):
                readers[tensor.op].append(op)
        for op in (pending := list(starts)):
            reached.add(op)
            pending += readers.pop(op, ())

    wrap(for_good, gradients_util, "_MarkReachedOps", mark)


def hidden_from_tapes(graph: tf.Graph) -> set[tuple[tf.Operation, int]]:
    """The tensors inside the pieces that tapes know as one op, each as its op and output."""
    return attached(graph, "hidden from tapes", set)


def may_have_gradient(tensor: tf.Tensor) -> bool:
    return bool(backprop_util.IsTrainable(tensor))


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether a tape that is recording knows the tensor."""
    return bool(record.should_record_backprop([tensor]))


def has_tangent(tensor: tf.Tensor) -> bool:
    """Whether a forward accumulator knows the tensor."""
    return bool(forwardprop_util.pack_tangents([tensor]).tangents)


def copy_gradient(source: tf.Operation, target: tf.Operation) -> None:
    target._gradient_function = source._gradient_function


def redirect_gradient(copy: tf.Operation, swap: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Makes a custom gradient read `swap(tensor)` for each tensor that it has closed over."""
    gradient = ops.get_gradient_function(copy)

    def redirected(*args: Any) -> Any:
        with intercepting_captures(tf.compat.v1.get_default_graph(), swap):
            return gradient(*args)

    copy._gradient_function = redirected
