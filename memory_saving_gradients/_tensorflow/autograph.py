"""Keeps AutoGraph and tf.function's arguments from unwrapping the library's functions."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.core.function.trace_type import default_types
from tensorflow.python.eager.polymorphic_function import tf_method_target

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Shields `function` from AutoGraph.

    `do_not_convert` would shield the user's functions that it calls too. It would also be peeled
    off if the function were passed to a `tf.function`, as anything with `__wrapped__` is.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def standing_in_for(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """`functools.wraps` and `unconverted` in one, with nothing to peel off."""

    def decorate(function: Function) -> Function:
        functools.update_wrapper(function, original, updated=())
        with contextlib.suppress(ValueError):  # Some built-ins have no signature.
            vars(function)["__signature__"] = inspect.signature(original)
        del vars(function)["__wrapped__"]
        return unconverted(function)

    return decorate


def exposing(wrapper: Function, original: Callable[..., Any]) -> Function:
    """Gives `wrapper` a `__wrapped__`, which a `tf.function` argument would be replaced by."""
    reference = weakref.ref(wrapper)
    vars(wrapper).update(
        __wrapped__=original, __tf_tracing_type__=lambda _: default_types.Weakref(reference)
    )
    return wrapper


def python_function(traced: Any) -> Callable[..., Any]:
    """What a `tf.function` was made of. Of a method, it has a stand-in that only it can call."""
    function: Callable[..., Any] = traced.python_function
    method = getattr(function, "__original_wrapped__", None)
    if method and isinstance(method.__self__, tf_method_target.TfMethodTarget):
        return types.MethodType(method.__func__, method.__self__.target)
    return function


def is_staging(graph: tf.Graph) -> bool:
    """Whether AutoGraph traces a loop's body there only to learn what it defines. It never runs."""
    return bool(
        graph.building_function and graph.name == "tmp" and not graph._add_control_dependencies
    )


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as AutoGraph would have run it, had the user called it here."""
    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    result: Callable[..., Any] = autograph.tf_convert(function, status, convert_by_default=False)
    return result
