"""Catches the losses that Keras layers add while a loop's body is traced."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from . import keras_classes
from .patching import Shared, wrap


@dataclass
class AddedLosses:
    graph: tf.Graph
    losses: list[tuple[Any, tf.Tensor]] = field(default_factory=list)
    """Each with its layer."""
    cleared: set[int] = field(default_factory=set)
    """The ids of the layers that forget their losses at each call, as an outermost layer does."""


class _Thread(threading.local):
    added: AddedLosses | None = None


_thread = _Thread()


@contextlib.contextmanager
def catching_losses() -> Iterator[AddedLosses]:
    """The layers do not get the losses of the current graph, which nothing outside could read."""
    outer, _thread.added = _thread.added, AddedLosses(tf.compat.v1.get_default_graph())
    try:
        with _hooks:
            yield _thread.added
    finally:
        _thread.added = outer


def _add_loss(stock: Callable[..., Any], layer: Any, loss: Any, **kwargs: Any) -> None:
    added = _thread.added
    if added is None:
        stock(layer, loss, **kwargs)
        return
    for part in tf.nest.flatten(loss):
        if tf.is_symbolic_tensor(part) and part.graph is added.graph:
            added.losses.append((layer, part))
        else:
            stock(layer, part, **kwargs)


def _clear_losses(stock: Callable[..., Any], layer: Any) -> None:
    if added := _thread.added:
        cleared = set(map(id, keras_classes.sublayers(layer)))
        added.cleared |= cleared
        added.losses[:] = [pair for pair in added.losses if id(pair[0]) not in cleared]
    stock(layer)


def _install(undo: contextlib.ExitStack) -> None:
    for package in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
        wrap(undo, package.layers.Layer, "add_loss", _add_loss)
        wrap(undo, package.layers.Layer, "_clear_losses", _clear_losses)


_hooks = Shared(_install)
