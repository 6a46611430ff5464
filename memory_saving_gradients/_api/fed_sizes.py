"""Follows the sizes that a Keras model is fed, for traces that leave the batch or length open."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .._analysis.shapes import Shape
from .._tensorflow import graphs
from .._tensorflow.keras_classes import keras_package

# An axis that outgrows its plan is planned this much larger. A length that grows a hundredfold then
# costs 12 traces, and no plan is for more than half again the largest batch.
_GROWTH = 1.5

# A tensor's position in the flattened batch, and its rank.
Place = tuple[int, int]
TrainFunction = Callable[[Any], Any]


class _OneBatch(NamedTuple):
    """Passes into a `tf.function` as a structure, and serves there as an iterator."""

    batch: Any

    def __next__(self) -> Any:
        return self.batch


class FedSizes:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._largest: dict[Place, Shape] = {}
        self._planned: dict[tuple[Place, int], int] = {}
        """The size of each open axis in the plans of the present train function."""
        self.has_trained = False
        self.is_following = False
        """Whether the batch now being trained on was seen first."""

    def watch(
        self, function: TrainFunction, remake: Callable[[], TrainFunction | None]
    ) -> TrainFunction:
        """Looks at each batch before the step does, and makes a new function if it is too large."""
        self._planned.clear()

        def watching(iterator: Any) -> Any:
            nonlocal function
            if not tf.executing_eagerly():
                return function(iterator)
            iterator = self._looked_at(iterator, function)
            if self._grow():
                function = remake() or function
            try:
                logs = function(iterator)
                self.has_trained = True
                return logs
            finally:
                self.is_following = False

        return watching

    def hints(self, data: Any, given: Sequence[tuple[Any, Shape]]) -> tuple[tuple[Any, Shape], ...]:
        """Shape hints for a trace of `train_step(data)`: the largest of those given and fed."""
        self._see(data)
        graph, others = tf.compat.v1.get_default_graph(), []
        for key, shape in given:
            if (position := self._position(key, data)) is None:
                others.append((key, shape))
            else:
                self._note((position, len(shape)), shape)
        fitting = []
        for position, part in enumerate(tf.nest.flatten(data)):
            is_here = tf.is_symbolic_tensor(part) and part.graph is graph
            if not is_here or (place := (position, part.shape.rank)) not in self._largest:
                continue
            sizes = list(part.shape)
            for axis in (axis for axis, size in enumerate(part.shape) if size is None):
                sizes[axis] = self._largest[place][axis]
                self._planned.setdefault((place, axis), sizes[axis])
            if not part.shape.is_fully_defined():
                fitting.append((part, tuple(sizes)))
        return (*fitting, *others)

    def _position(self, key: Any, data: Any) -> int | None:
        """A key is one of the model's inputs, its name, or a key of a dict in the batch."""
        wanted = key.deref() if hasattr(key, "deref") else key
        inputs = getattr(self._model, "inputs", None) or []
        name = wanted if isinstance(wanted, str) else None
        keyed = (i for i, (key, _) in enumerate(graphs.leaf_keys(data)) if name and key == name)
        named = (i for i, t in enumerate(inputs) if t is wanted or t.name == name)
        return next(itertools.chain(keyed, named), None)

    def _see(self, batch: Any) -> None:
        for position, part in enumerate(tf.nest.flatten(batch)):
            if (
                isinstance(part, tf.Tensor | tf.TensorSpec | np.ndarray)
                and tf.TensorShape(part.shape).is_fully_defined()
            ):
                self._note((position, len(part.shape)), tuple(part.shape))

    def _note(self, place: Place, shape: Shape) -> None:
        self._largest[place] = tuple(map(max, shape, self._largest.get(place, shape)))

    def _grow(self) -> bool:
        """Whether a plan is outgrown. If so, the next will be for more than was seen."""
        outgrown = [
            (p, axis) for (p, axis), n in self._planned.items() if self._largest[p][axis] > n
        ]
        for place, axis in outgrown:
            shape = list(self._largest[place])
            shape[axis] = math.ceil(self._planned[place, axis] * _GROWTH)
            self._note(place, tuple(shape))
        if outgrown:
            self._planned.clear()
        return bool(outgrown)

    def _looked_at(self, iterator: Any, function: TrainFunction) -> Any:
        """Takes one execution's batches, and returns an iterator over them for `function`."""
        strategy, count = self._model.distribute_strategy, self._model.steps_per_execution or 1
        count = int(tf.convert_to_tensor(count))
        is_python = keras_package(self._model) == "keras" and not isinstance(
            function, tf.types.experimental.GenericFunction
        )
        if isinstance(iterator, tf.distribute.DistributedIterator):
            # Workers see different batches, and their collectives would not match if one retraced.
            is_local = len(strategy.extended.worker_devices) == strategy.num_replicas_in_sync
            is_local = is_local and strategy.cluster_resolver is None
            if not is_local or not (is_python or count == 1):
                return iterator
        elif isinstance(iterator, tf.data.Iterator):
            self._see(iterator.element_spec)
            if not any(map(_is_open, tf.nest.flatten(iterator.element_spec))):
                self.is_following = True
                return iterator
        elif not isinstance(iterator, Iterator):
            return iterator

        self.is_following = True
        batches = list(itertools.islice(iterator, count))
        for batch in batches:
            for local in strategy.experimental_local_results(batch):
                self._see(local)
        if not batches:
            return iterator
        if isinstance(iterator, tf.data.Iterator) and not (is_python and count == 1):
            return _replayed(batches, iterator.element_spec)
        return iter(batches) if is_python else _OneBatch(batches[0])


def _is_open(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and not spec.shape.is_fully_defined()


def _replayed(batches: list[Any], spec: Any) -> Any:
    """An iterator of the same type, so that no new trace is made for it."""
    variants = (tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(b)) for b in batches)
    parts = [tf.data.experimental.from_variant(variant, spec) for variant in variants]
    return iter(functools.reduce(tf.data.Dataset.concatenate, parts))
