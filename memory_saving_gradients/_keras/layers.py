"""Turns the layers in a list of checkpoints into what they return in a trace."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from .._tensorflow import autograph, keras_classes
from .._tensorflow.keras_classes import is_keras
from .._tensorflow.patching import Shared, override


class LayerCheckpoints:
    def __init__(self, model: Any, given: tuple[Any, ...]) -> None:
        self._model, self._given = model, given
        self._items: list[Any] = []
        # MirroredStrategy traces each replica in a thread of its own, and interleaves them.
        self._thread = threading.local()
        self._hooks = Shared(self._watch_layers)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._thread.outputs = []
        try:
            with self._hooks:
                yield
        finally:
            del self._thread.outputs

    def _watch_layers(self, undo: contextlib.ExitStack) -> None:
        named = {layer.name: layer for layer in keras_classes.sublayers(self._model)}
        self._items = [named.get(i, i) if isinstance(i, str) else i for i in self._given]
        for layer in {id(item): item for item in self._items if is_keras(item, "Layer")}.values():
            override(undo, layer, "call", self._recording(layer))

    def _recording(self, layer: Any) -> Callable[..., Any]:
        call = layer.call

        @autograph.standing_in_for(call)
        def recording(*args: Any, **kwargs: Any) -> Any:
            result = autograph.converted(call)(*args, **kwargs)
            getattr(self._thread, "outputs", []).append((layer, result))
            return result

        return recording

    def resolved(self) -> tuple[Any, ...]:
        if tf.executing_eagerly():
            return self._given
        graph, resolved = tf.compat.v1.get_default_graph(), []
        for item in self._items:
            if not is_keras(item, "Layer"):
                resolved.append(item)
                continue
            results = [result for layer, result in self._thread.outputs if layer is item]
            parts = tf.nest.flatten(results, expand_composites=True)
            tensors = [t for t in parts if tf.is_symbolic_tensor(t) and t.graph is graph]
            if not tensors:
                warnings.warn(
                    f"The checkpoint layer {item.name!r} is not called by the training step, or "
                    "only inside a loop or a nested function. Remove it from the list.",
                    stacklevel=2,
                )
            resolved += tensors
        return tuple(resolved)
