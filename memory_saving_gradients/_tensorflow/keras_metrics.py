"""Puts each Keras metric's ops under its name, so that plans and profiles can name it."""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .patching import Shared, wrap


def _update_state(stock: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", metric.name)
    # A metric's method calls its base class's.
    if not tf.inside_function() or tf.get_current_name_scope().endswith(name):
        return stock(metric, *args, **kwargs)
    with tf.name_scope(f"metric_{name}"):
        return stock(metric, *args, **kwargs)


def _install(undo: contextlib.ExitStack) -> None:
    """tf-keras binds a metric's method when the metric is made, so only Keras 3's are named."""
    kinds = [sys.modules["keras"].metrics.Metric] if "keras" in sys.modules else []
    for kind in kinds:
        kinds += [sub for sub in kind.__subclasses__() if sub not in kinds]
        is_container = kind.__module__.endswith("compile_utils")
        if "update_state" in vars(kind) and not is_container:
            wrap(undo, kind, "update_state", _update_state)


named_metrics = Shared(_install)
