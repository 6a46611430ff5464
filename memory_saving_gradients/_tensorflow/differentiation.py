"""A hook round everything that TensorFlow differentiates.

`tf.gradients`, tapes, and the gradients of calls, conditionals and loops all pass through two
functions. They are wrapped when the library first changes a graph or runs a region, and stay so,
because that graph or tape may be differentiated at any later time. Others pass straight through.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import imperative_grad
from tensorflow.python.framework import composite_tensor_gradient
from tensorflow.python.ops import gradients_util

from .graphs import attached
from .patching import for_good, wrap


class Request(NamedTuple):
    forward: tf.Graph
    """The graph of the ops to differentiate. Their gradients go into the current one."""
    seeds: Any
    """The losses' gradients, if they were given."""
    ends: Any
    """Where the walk back through the graph stops. None for a tape, which walks its own record."""
    is_direct: bool = False
    """Whether it is a call of `tf.gradients` itself, and no part of another op's gradient."""


GraphHook = Callable[[Request, Callable[[], Any]], Any]

_HELPER = inspect.signature(gradients_util._GradientsHelper)
_TAPE = inspect.signature(imperative_grad.imperative_grad)


_hooks: list[GraphHook] = []


def surround_graph_gradients(hook: GraphHook, is_outermost: bool = False) -> None:
    """The hooks' order must not depend on which feature a process happened to use first."""
    _install()
    if hook not in _hooks:
        _hooks.insert(len(_hooks) if is_outermost else 0, hook)


def _hooked(request: Request, differentiate: Callable[[], Any]) -> Any:
    for hook in _hooks:
        differentiate = functools.partial(hook, request, differentiate)
    return differentiate()


@functools.cache
def _install() -> None:
    def helper(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = _HELPER.bind(*args, **kwargs).arguments
        _announce(given["ys"])
        forward = given.get("src_graph") or tf.compat.v1.get_default_graph()
        ends = [given["xs"], given.get("stop_gradients")]
        request = Request(forward, given.get("grad_ys"), ends, given.get("src_graph") is None)
        return _hooked(request, lambda: stock(*args, **kwargs))

    def tape(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return stock(*args, **kwargs)
        given = _TAPE.bind(*args, **kwargs).arguments
        _announce(given["target"])
        request = Request(tf.compat.v1.get_default_graph(), given.get("output_gradients"), None)
        return _hooked(request, lambda: stock(*args, **kwargs))

    wrap(for_good, gradients_util, "_GradientsHelper", helper)
    wrap(for_good, imperative_grad, "imperative_grad", tape)


def before_gradients(graph: tf.Graph) -> list[Callable[[list[tf.Tensor]], None]]:
    """The graph's listeners, which are told what is about to be differentiated before any hook."""
    return attached(graph, "before gradients", list)


def _announce(targets: Any) -> None:
    graph = tf.compat.v1.get_default_graph()
    parts = tf.nest.flatten(targets, expand_composites=True)
    for listener in before_gradients(graph):
        listener([part for part in parts if tf.is_symbolic_tensor(part) and part.graph is graph])


@functools.cache
def surround_tape_gradients(hook: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    def tape(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with hook():
            return stock(*args, **kwargs)

    wrap(for_good, imperative_grad, "imperative_grad", tape)


def differentiated_parts(values: Sequence[Any]) -> list[Any]:
    """The tensors that a tape differentiates for these, such as a ragged tensor's flat values."""
    return list(composite_tensor_gradient.get_flat_tensors_for_gradients(list(values)))
