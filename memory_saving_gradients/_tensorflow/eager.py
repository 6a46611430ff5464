"""Watches eager ops as they run, runs them again, and edits what tapes have recorded of them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context, execute, forwardprop_util, record
from tensorflow.python.framework import op_def_registry, ops

from .patching import Shared, wrap

Gradient = Callable[..., Any]


class EagerOp(NamedTuple):
    type: str
    attributes: tuple[Any, ...]
    """Names and values in turn."""
    device: str
    output_count: int

    def run(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Unseen by tapes and by observers."""
        pairs = zip(self.attributes[::2], self.attributes[1::2], strict=True)
        given = tuple(part for pair in pairs if pair[1] is not None for part in pair)
        handle = context.context()._handle
        try:
            return list(
                pywrap_tfe.TFE_Py_Execute(
                    handle, self.device, self.type, list(inputs), given, self.output_count
                )
            )
        except execute.core._NotOkStatusException as error:
            raise execute.core._status_to_exception(error) from None


class Observer(Protocol):
    def on_op(
        self, op: EagerOp, name: str | None, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Called once the op has run, and the tapes have recorded it."""

    def on_custom_gradient(self, gradient: Gradient) -> Gradient:
        """Returns what the tapes record in its place."""


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Shows `observer` this thread's eager ops."""
    _thread.observer = observer
    context.context().add_op_callback(_on_fast_op)
    try:
        with _slow_paths:
            yield
    finally:
        context.context().remove_op_callback(_on_fast_op)
        _thread.observer = None


def _on_fast_op(
    op_type: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> None:
    observer = _thread.observer
    if observer and graph is None and outputs and tf.executing_eagerly():
        op = EagerOp(op_type, tuple(attributes or ()), context.context().device_name, len(outputs))
        observer.on_op(op, op_name, inputs, outputs)


def _on_slow_op(stock: Gradient, op_type: str, inputs: Any, attributes: Any, outputs: Any) -> None:
    """An op whose arguments need converting is run and recorded from Python."""
    stock(op_type, inputs, attributes, outputs)
    _on_fast_op(op_type, inputs, attributes, outputs)


def _on_recorded(
    stock: Gradient, name: str, outputs: Any, inputs: Any, backward_function: Gradient, **more: Any
) -> None:
    if _thread.observer and tf.executing_eagerly():
        backward_function = _thread.observer.on_custom_gradient(backward_function)
    stock(name, outputs, inputs, backward_function, **more)


def _watch_slow_paths(undo: contextlib.ExitStack) -> None:
    wrap(undo, execute, "record_gradient", _on_slow_op)
    wrap(undo, record, "record_operation", _on_recorded)


_slow_paths = Shared(_watch_slow_paths)


def tensor_id(tensor: tf.Tensor) -> int:
    """The number by which tapes know an eager tensor. It is never used again."""
    return int(tensor._id)


def element_count(tensor: tf.Tensor) -> int:
    return int(tensor._num_elements())


def name_scope() -> str:
    return str(context.context().scope_name or "")


def attribute_as_in_graphs(op_type: str, name: str, value: Any) -> Any:
    """An eager op's attribute, in the form that `tf.Operation.get_attr` gives."""
    for attribute in op_def_registry.get(op_type).attr:
        if attribute.name == name:
            if value is None:
                field = attribute.default_value.WhichOneof("value")
                value = getattr(attribute.default_value, field) if field else None
            kind = pywrap_tfe.TFE_OpNameGetAttrType(context.context()._handle, op_type, name)
            return backprop.make_attr(kind, value)
    raise ValueError(f"The op {op_type} has no attribute {name!r}.")


def in_forward_mode() -> bool:
    return bool(forwardprop_util.pack_tangents([]).indices)


class Alias:
    """Passes for an eager tensor on a tape, and holds none of its memory."""

    __slots__ = ("__weakref__", "_id", "dtype", "shape")

    def __init__(self, number: int, dtype: tf.DType, shape: tuple[int, ...]) -> None:
        self._id, self.dtype, self.shape = number, dtype, shape

    def _shape_tuple(self) -> tuple[int, ...]:
        return self.shape

    def tensor(self) -> tf.Tensor:
        """What a gradient formula reads in its place."""
        raise NotImplementedError


def record_again(op: EagerOp, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Replaces the tapes' entries for the op that has just run, with aliases for some tensors.

    A tape keeps only the aliases that the op's gradient formula reads.
    """
    for output in outputs:
        pywrap_tfe.TFE_Py_TapeSetDeleteTrace(output._id)
    pywrap_tfe.TFE_Py_RecordGradient(op.type, tuple(inputs), op.attributes, tuple(outputs), None)
    # A tape forgets a tensor that dies unread, but a second derivative may yet pass through it.
    aliases = [Alias(t._id, t.dtype, t.shape) for t in outputs if isinstance(t, Alias)]
    if aliases:
        reader = Alias(ops.uid(), tf.float32, ())
        record.record_operation_backprop_only("NoOp", [reader], aliases, _identity)


def record_as_same(copy: tf.Tensor, original: Alias) -> None:
    """Has the tapes that are recording send the copy's gradient to the original."""
    record.record_operation_backprop_only("Identity", [copy], [original], _identity)


def _identity(gradient: Any) -> list[Any]:
    return [gradient]


@functools.cache
def serve_aliases() -> None:
    """Makes tapes give gradient formulas an alias's tensor from now on."""

    def gradient(op_type: str, attributes: Any, count: int, *rest: Any) -> Any:
        inputs, outputs, *others = rest
        return backprop._gradient_function(
            op_type, attributes, count, _tensors(inputs), _tensors(outputs), *others
        )

    pywrap_tfe.TFE_Py_RegisterGradientFunction(gradient)


def _tensors(held: Any) -> Any:
    if held is None or not any(isinstance(item, Alias) for item in held):
        return held
    return [item.tensor() if isinstance(item, Alias) else item for item in held]
