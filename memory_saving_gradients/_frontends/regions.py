"""`checkpoint`: a region that is recomputed under TensorFlow's own gradients."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._graph import private
from .._graph.region import call_as_region
from .._keras_classes import is_keras
from .._options import check_policy
from ..policies import Policy
from .eager_regions import call_traced


@private.unconverted
def checkpoint(fn: Callable[..., Any] | None = None, *, policy: Policy | None = None) -> Any:
    """Wraps a function or a layer so that its activations are recomputed, not kept.

    It saves under stock tapes, `tf.gradients` and `fit`, eagerly and in graphs. Random draws and
    other effects happen once. It also works as a decorator, with or without `policy`.

    Args:
        fn: Any callable. A layer or a `tf.Module` gives one that shares all its state.
        policy: Picks ops whose outputs are saved all the same.
    """
    check_policy(policy)
    if fn is None:
        return functools.partial(checkpoint, policy=policy)
    if not callable(fn):
        raise TypeError(f"checkpoint takes a function or a layer, not {fn!r}.")
    if not (is_keras(fn, "Layer") or isinstance(fn, tf.Module)):
        return _region(fn, policy)
    method = "call" if is_keras(fn, "Layer") else "__call__"
    kind: Any = fn.__class__
    twin: Any = object.__new__(_twin_class(kind, method))
    object.__setattr__(twin, "__dict__", vars(fn))
    object.__setattr__(twin, "_as_region", _region(getattr(fn, method), policy))
    object.__setattr__(twin, "_twin_of", lambda: fn)
    return twin


def _region(fn: Callable[..., Any], policy: Policy | None) -> Callable[..., Any]:
    @private.standing_in_for(fn)
    def region(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return _in_graph(fn, policy, *args, **kwargs)
        if not private.is_recording():
            return fn(*args, **kwargs)
        return call_traced(functools.partial(_in_graph, fn, policy), args, kwargs)

    return region


def _in_graph(fn: Callable[..., Any], policy: Policy | None, /, *args: Any, **kwargs: Any) -> Any:
    return call_as_region(lambda: private.converted(fn)(*args, **kwargs), policy)


@functools.cache
def _twin_class(kind: type, method: str) -> type:
    """A subclass that differs in one method, and passes for `kind`.

    A wrapper layer would change the paths of the weights, and a model saved with one would need
    this library to open.
    """

    @private.standing_in_for(getattr(kind, method))
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._as_region(*args, **kwargs)

    members = {
        method: call,
        "__slots__": ("_as_region", "_twin_of"),
        "__class__": property(lambda _: kind),
        "__module__": kind.__module__,
    }
    return type(kind.__name__, (kind,), members)
