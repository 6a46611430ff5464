"""Runs a region or a scan eagerly, as a traced function.

Running the Python again in the backward pass would draw new random numbers and repeat every
effect. A trace can be replayed without them.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from .._graph import private
from .fingerprint import fingerprint

_MOST_TRACES = 1024
_TENSOR = object()


@dataclass(frozen=True)
class _Trace:
    function: Any
    template: "_Template"
    values: list[Any]
    watchers: list[weakref.ref[Any]]


# Shared by all regions, since `checkpoint(block)(x)` is often written out anew at each step.
_traces: dict[Hashable, _Trace] = {}


class _Template:
    """A structure with its tensors, and their Keras masks, taken out."""

    def __init__(self, structure: Any) -> None:
        leaves = tf.nest.flatten(structure)
        self._hollow = tf.nest.pack_sequence_as(
            structure, [_TENSOR if _is_value(x) else x for x in leaves]
        )

    @staticmethod
    def tensors(structure: Any) -> list[tuple[Any, Any]]:
        values = filter(_is_value, tf.nest.flatten(structure))
        return [(value, getattr(value, "_keras_mask", None)) for value in values]

    def fill(self, tensors: list[tuple[Any, Any]]) -> Any:
        for tensor, mask in tensors:
            if mask is not None:
                tensor._keras_mask = mask
        remaining = iter(tensors)
        return tf.nest.map_structure(
            lambda x: next(remaining)[0] if x is _TENSOR else x, self._hollow
        )

    def outline(self) -> tuple[str, list[Any]]:
        """The nesting, and the leaves that are not tensors."""
        nesting = repr(tf.nest.map_structure(lambda x: x is _TENSOR, self._hollow))
        return nesting, [x for x in tf.nest.flatten(self._hollow) if x is not _TENSOR]


def call_traced(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `fn`, which builds graph ops, through a trace that is reused while it holds."""
    arguments, tensors = _Template((args, kwargs)), _Template.tensors((args, kwargs))
    nesting, others = arguments.outline()
    specs = tf.nest.map_structure(tf.type_spec_from_value, tensors)
    found = fingerprint(fn, others)
    # The usual Python arguments, such as `training`, get a trace for each value.
    flags = tuple(x for x in others if isinstance(x, bool | int | str | None))
    key = found.key, nesting, flags, tuple(tf.nest.flatten(specs)), private.calling_context()

    trace = _traces.pop(key, None)
    if trace is None or trace.values != found.values:
        function, template = _trace(fn, arguments, tensors)
        # The key holds the objects' ids, which are reused once they die.
        watchers = [weakref.ref(owner, lambda _: _traces.pop(key, None)) for owner in found.owners]
        trace = _Trace(function, template, found.values, watchers)
    _traces[key] = trace
    if len(_traces) > _MOST_TRACES:
        _traces.pop(next(iter(_traces)), None)
    return trace.template.fill(trace.function(tensors))


def _trace(fn: Callable[..., Any], arguments: _Template, tensors: Any) -> tuple[Any, _Template]:
    templates, pending = [], [fn]

    @private.unconverted
    def checkpointed(tensors: Any) -> Any:
        args, kwargs = arguments.fill(tensors)
        result = pending[0](*args, **kwargs)
        templates.append(_Template(result))
        return _Template.tensors(result)

    function = tf.function(checkpointed).get_concrete_function(tensors)
    pending.clear()  # The trace must not keep the user's model alive.
    return function, templates[-1]


def _is_value(item: Any) -> bool:
    kinds = tf.Tensor, tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices
    return isinstance(item, (*kinds, tf.experimental.ExtensionType))
