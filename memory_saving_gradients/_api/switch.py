"""Routes TensorFlow's own `gradients` and `GradientTape` through the rewrite, while asked to."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from .._options import Options
from .._pipeline.stages import is_differentiating
from .._tensorflow import autograph, concrete, formulas
from .._tensorflow.patching import Shared
from .._transforms import taped_calls
from .gradients import rewritten_gradients
from .tape import rewritten_tape_gradient, stock_tape_gradient

# Options are made when a gradient is asked for, since they may name tensors of the forward pass.
Source = Callable[[], Options]


class _Thread(threading.local):
    source: Source | None = None


_everywhere: list[Source] = []
_thread = _Thread()


@contextlib.contextmanager
def everywhere(source: Source) -> Iterator[None]:
    """Turns the rewrite on in all threads. Of the sources that are still on, the newest wins."""
    with _hooks:
        _everywhere.append(source)
        try:
            yield
        finally:
            _everywhere.remove(source)


@contextlib.contextmanager
def in_this_thread(source: Source) -> Iterator[None]:
    outer, _thread.source = _thread.source, source
    try:
        with _hooks:
            yield
    finally:
        _thread.source = outer


def current_options() -> Options:
    """The options of the newest patch."""
    return _everywhere[-1]()


def is_on() -> bool:
    return bool(_thread.source or _everywhere)


def _current() -> Source | None:
    # A gradient formula that takes gradients itself is part of the rewrite already under way.
    return None if is_differentiating() else _thread.source or next(reversed(_everywhere), None)


def _hook_gradients(stock: Callable[..., Any]) -> Callable[..., Any]:
    @autograph.standing_in_for(stock)
    def gradients(*args: Any, **kwargs: Any) -> Any:
        source = _current()
        if source is None or tf.executing_eagerly():
            return stock(*args, **kwargs)
        named = inspect.signature(stock).bind(*args, **kwargs).arguments
        ys, xs, grad_ys = named.pop("ys"), named.pop("xs"), named.pop("grad_ys", None)
        return rewritten_gradients(stock, ys, xs, grad_ys, source(), named)

    return gradients


@autograph.standing_in_for(stock_tape_gradient)
def _tape_gradient(tape: tf.GradientTape, *args: Any, **kwargs: Any) -> Any:
    source = _current()
    if source is None:
        return stock_tape_gradient(tape, *args, **kwargs)
    return rewritten_tape_gradient(tape, source(), *args, **kwargs)


_HOOKED = [(s, _hook_gradients(s)) for s in (formulas.stock_gradients, formulas.stock_gradients_v2)]


def _rebind(pairs: list[Any]) -> None:
    """Replaces `gradients` in every module that has it, those of the user included."""
    for module in list(sys.modules.values()):
        bound = vars(module).get("gradients") if inspect.ismodule(module) else None
        for old, new in pairs:
            if bound is old and module is not formulas.STOCK_GRADIENTS_MODULE:
                module.gradients = new  # type: ignore[attr-defined]


def _inlined(function: Any, inputs: list[Any]) -> Any:
    return _current() and taped_calls.inlined(function, inputs)


def _install(undo: contextlib.ExitStack) -> None:
    _rebind(_HOOKED)
    undo.callback(_rebind, [(hook, stock) for stock, hook in _HOOKED])
    undo.callback(setattr, tf.GradientTape, "gradient", tf.GradientTape.gradient)
    tf.GradientTape.gradient = _tape_gradient
    undo.enter_context(concrete.substituting_other_calls(_inlined))


_hooks = Shared(_install)
