"""Learns the sizes that a Keras model is fed, for traces that leave the batch or length open."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._analysis.shapes import Shape


class FedSizes:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._largest: dict[tuple[int, int], Shape] = {}
        """By position in the batch and rank."""

    def watch(self, train_function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Looks at the first batches of each kind of iterator, without taking any from the step."""
        seen = []

        def watching(iterator: Any) -> Any:
            if isinstance(iterator, tf.data.Iterator):
                if tf.executing_eagerly() and iterator.element_spec not in seen:
                    seen.append(iterator.element_spec)
                    iterator = self._peek_dataset(iterator)
            elif isinstance(iterator, Iterator) and not hasattr(iterator, "element_spec"):
                iterator = map(self._see, iterator)
            return train_function(iterator)

        return watching

    def hints(self, data: Any, given: Sequence[tuple[Any, Shape]]) -> tuple[tuple[Any, Shape], ...]:
        """Shape hints for a trace of `train_step(data)`. The user's replace the sizes fed."""
        self._see(data)
        graph = tf.compat.v1.get_default_graph()
        parts = [
            part if tf.is_symbolic_tensor(part) and part.graph is graph else None
            for part in tf.nest.flatten(data)
        ]
        sizes = [] if given else [(at, shape) for (at, _), shape in self._largest.items()]
        others = []
        for key, shape in given:
            position = self._position(key)
            if position is None:
                others.append((key, shape))
            else:
                sizes.append((position, shape))
        fitting = [
            (part, tuple(s if n is None else n for n, s in zip(part.shape, shape, strict=True)))
            for at, shape in sizes
            if at < len(parts) and (part := parts[at]) is not None
            if part.shape.rank == len(shape) and not part.shape.is_fully_defined()
        ]
        return (*fitting, *others)

    def _position(self, key: Any) -> int | None:
        inputs = getattr(self._model, "inputs", None) or []
        wanted = key.deref() if hasattr(key, "deref") else key
        name = wanted if isinstance(wanted, str) else None
        return next((i for i, t in enumerate(inputs) if t is wanted or t.name == name), None)

    def _see(self, batch: Any) -> Any:
        for position, part in enumerate(tf.nest.flatten(batch)):
            if (
                isinstance(part, tf.Tensor | np.ndarray)
                and tf.TensorShape(part.shape).is_fully_defined()
            ):
                key = position, len(part.shape)
                self._largest[key] = tuple(map(max, part.shape, self._largest.get(key, part.shape)))
        return batch

    def _peek_dataset(self, iterator: Any) -> Any:
        """Takes one execution's batches, and returns an iterator of the same type over them."""
        spec = iterator.element_spec
        if not any(
            isinstance(part, tf.TensorSpec) and not part.shape.is_fully_defined()
            for part in tf.nest.flatten(spec)
        ):
            return iterator
        steps = int(self._model.steps_per_execution or 1)
        batches = [self._see(batch) for batch in itertools.islice(iterator, steps)]
        if not batches:
            return iterator
        parts = [_with_spec(tf.data.Dataset.from_tensors(batch), spec) for batch in batches]
        return iter(functools.reduce(tf.data.Dataset.concatenate, parts))


def _with_spec(dataset: Any, spec: Any) -> Any:
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(dataset), spec)
