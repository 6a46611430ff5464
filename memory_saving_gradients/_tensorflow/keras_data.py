"""Keeps whole datasets and predictions off the card, where Keras would put them."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .host import on_host
from .patching import Shared, wrap

# By package: each module, with a class or none, and a function there that handles all the data.
_WHOLE = {
    "keras": [
        ("trainers.data_adapters.array_data_adapter", "ArrayDataAdapter", "__init__"),
        ("trainers.data_adapters.array_data_adapter", "ArrayDataAdapter", "get_tf_dataset"),
        ("trainers.data_adapters.array_slicing", None, "train_validation_split"),
        ("backend.tensorflow.trainer", None, "potentially_ragged_concat"),
    ],
    "tf_keras": [
        ("engine.data_adapter", "TensorLikeDataAdapter", "__init__"),
        ("engine.data_adapter", None, "train_validation_split"),
        ("engine.training", None, "potentially_ragged_concat"),
    ],
}


def to_host(results: Any) -> Any:
    def moved(part: Any) -> Any:
        return tf.identity(part) if isinstance(part, tf.Tensor) else part

    with on_host():
        return tf.nest.map_structure(moved, results, expand_composites=True)


def _on_host(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with on_host():
        return stock(*args, **kwargs)


def _install(undo: contextlib.ExitStack) -> None:
    for package in filter(sys.modules.__contains__, _WHOLE):
        for module, kind, name in _WHOLE[package]:
            owner = importlib.import_module(f"{package}.src.{module}")
            wrap(undo, getattr(owner, kind) if kind else owner, name, _on_host)


data_on_host = Shared(_install)
