"""Looks at the batches of a Keras step before it runs, and loses none."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from .._tensorflow.keras_classes import keras_package, steps_per_execution


class Seen(NamedTuple):
    batches: list[Any] | None
    """Each replica's, as values or as specs. None if they cannot be seen."""
    feed: Callable[[], Any]
    """Gives an iterator over them, anew for each try."""
    argument: Any
    """What stock Keras would call its `tf.function` with."""
    spec: Any = None
    """What to trace for first, where the feed alone would get a trace for each of its shapes."""


class _OneBatch(NamedTuple):
    """Passes into a `tf.function` as a structure, and serves there as an iterator."""

    batch: Any

    def __next__(self) -> Any:
        return self.batch


def look_at(model: Any, iterator: Any, is_python: bool) -> Seen:
    """Takes one execution's batches. `is_python` says that the step's function is not traced."""
    strategy, count = model.distribute_strategy, steps_per_execution(model)
    unseen = Seen(None, lambda: iterator, iterator)
    is_python = is_python and keras_package(model) == "keras"
    if isinstance(iterator, tf.distribute.DistributedIterator):
        # Workers see different batches, and their collectives would not match if one retraced.
        is_local = len(strategy.extended.worker_devices) == strategy.num_replicas_in_sync
        if not (is_local and strategy.cluster_resolver is None and (is_python or count == 1)):
            return unseen
    elif isinstance(iterator, tf.data.Iterator):
        if not any(map(_is_open, leaves(iterator.element_spec))):
            return unseen._replace(batches=[iterator.element_spec])
    elif not isinstance(iterator, Iterator | list):
        return unseen

    batches = list(itertools.islice(iterator, count))
    local = [part for batch in batches for part in strategy.experimental_local_results(batch)]
    if not batches or isinstance(iterator, list):
        return unseen._replace(batches=local)
    if isinstance(iterator, tf.data.Iterator) and not (is_python and count == 1):
        return Seen(local, functools.partial(_replayed, batches, iterator.element_spec), iterator)
    if is_python:
        return Seen(local, lambda: iter(batches), batches[0])
    spec = _OneBatch(iterator.element_spec) if hasattr(iterator, "element_spec") else None
    return Seen(local, lambda: _OneBatch(batches[0]), iterator, spec)


def leaves(batch: Any) -> list[Any]:
    """A ragged tensor counts as its values and its row splits."""
    return list(tf.nest.flatten(batch, expand_composites=True))


def _is_open(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and not spec.shape.is_fully_defined()


def _replayed(batches: list[Any], spec: Any) -> Any:
    """An iterator of the same type, so that no new trace is made for it."""
    variants = (tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(b)) for b in batches)
    parts = [tf.data.experimental.from_variant(variant, spec) for variant in variants]
    return iter(functools.reduce(tf.data.Dataset.concatenate, parts))
