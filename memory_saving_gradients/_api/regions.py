"""`checkpoint`: a region that is recomputed under TensorFlow's own gradients."""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, overload

import tensorflow as tf

from .._options import check_policy
from .._tensorflow import autograph
from .._tensorflow.keras_classes import is_keras
from .._transforms.regions.running import region
from ..policies import Policy

logger = logging.getLogger("memory_saving_gradients")

Function = TypeVar("Function", bound=Callable[..., Any])

# Keras calls `quantized_call` in place of `call` once a layer is quantised.
_LAYER_METHODS = ("call", "quantized_call")


@overload
def checkpoint(fn: Function, *, policy: Policy | None = None) -> Function: ...
@overload
def checkpoint(
    fn: None = None, *, policy: Policy | None = None
) -> Callable[[Function], Function]: ...
@autograph.unconverted
def checkpoint(fn: Callable[..., Any] | None = None, *, policy: Policy | None = None) -> Any:
    """Wraps a function or a layer so that its activations are recomputed, not kept.

    It saves under stock tapes, `tf.gradients` and `fit`, eagerly and in graphs. The Python runs
    once a call, so random draws and other effects happen once. It also works as a decorator, with
    or without `policy`.

    Args:
        fn: Any callable. A layer or a `tf.Module` gives one that shares all its state.
        policy: Picks ops whose outputs are saved all the same.

    >>> with tf.GradientTape() as tape:
    ...     loss = msg.checkpoint(loss_fn)(msg.checkpoint(model)(x))
    >>> grads = tape.gradient(loss, model.trainable_variables)
    """
    check_policy(policy)
    if fn is None:
        return functools.partial(checkpoint, policy=policy)
    if not callable(fn):
        raise TypeError(f"checkpoint takes a function or a layer, not {fn!r}.")
    if not (is_keras(fn, "Layer") or isinstance(fn, tf.Module)):
        return _as_region(fn, policy)
    kind: Any = fn.__class__
    twin: Any = object.__new__(_twin_class(kind, is_keras(fn, "Layer")))
    object.__setattr__(twin, "__dict__", vars(fn))
    # A function, so that Keras and tf.Module do not find the original and track it.
    object.__setattr__(twin, "_checkpointed", lambda: (fn, policy))
    return twin


def _as_region(fn: Callable[..., Any], policy: Policy | None) -> Callable[..., Any]:
    @autograph.standing_in_for(fn)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        with region(policy):
            return (fn if tf.executing_eagerly() else autograph.converted(fn))(*args, **kwargs)

    return autograph.exposing(checkpointed, fn)


@functools.cache
def _twin_class(kind: type, is_layer: bool) -> type:
    """A subclass that runs as a region, and passes for `kind`.

    A wrapper layer would change the paths of the weights, and a model saved with one would need
    this library to open.
    """

    def method(name: str) -> property:
        """A property, since an attribute of the object would hide a plain method."""

        def get(twin: Any) -> Callable[..., Any]:
            original, policy = _unwrapped(twin)
            return _as_region(getattr(original, name), policy)

        return property(get, lambda twin, value: vars(twin).__setitem__(name, value))

    @autograph.standing_in_for(kind.__call__)
    def call(twin: Any, *args: Any, **kwargs: Any) -> Any:
        original, policy = _unwrapped(twin)
        return _as_region(original.__call__, policy)(*args, **kwargs)

    def deep_copy(twin: Any, memo: dict[int, Any]) -> Any:
        original, policy = _unwrapped(twin)
        return checkpoint(copy.deepcopy(original, memo), policy=policy)

    def shallow_copy(twin: Any) -> Any:
        original, policy = _unwrapped(twin)
        return checkpoint(copy.copy(original), policy=policy)

    def reduce(twin: Any, protocol: int) -> Any:
        _warn_plain(twin)
        return _unwrapped(twin)[0].__reduce_ex__(protocol)

    def get_config(twin: Any) -> Any:
        _warn_plain(twin)
        return _unwrapped(twin)[0].get_config()

    members: dict[str, Any] = {
        "__slots__": ("_checkpointed",),
        "__class__": property(lambda _: kind),
        "__module__": kind.__module__,
        "__deepcopy__": deep_copy,
        "__copy__": shallow_copy,
        "__reduce_ex__": reduce,
    }
    if is_layer:
        members |= {name: method(name) for name in _LAYER_METHODS if hasattr(kind, name)}
        members["get_config"] = functools.wraps(kind.get_config)(get_config)  # type: ignore[attr-defined]
    else:
        members["__call__"] = call
    return type(kind.__name__, (kind,), members)


def _unwrapped(twin: Any) -> tuple[Any, Policy | None]:
    result: tuple[Any, Policy | None] = object.__getattribute__(twin, "_checkpointed")()
    return result


def _warn_plain(twin: Any) -> None:
    logger.warning(
        "checkpoint is not stored with %r, so what is rebuilt from it saves no memory. That goes "
        "for a loaded or cloned model, and for the layers inside Bidirectional. Wrap it again.",
        twin.name,
    )
