"""Keeps arithmetic on sizes and counters off the card, for whose results the host would wait."""

import contextlib
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

HOST = "/device:CPU:0"


def on_host() -> Any:
    """A scope for the ops that a GPU has no host kernel for, such as `where` and casts.

    Do not take a tensor's shape in it, or the tensor is copied to the host.
    """
    has_card = tf.config.get_visible_devices("GPU")
    return tf.device(HOST) if has_card else contextlib.nullcontext()


def callers_device() -> str:
    """The eager device scope round the trace. A function's ops that name no device run there.

    In a cluster, the strategy places the ops and the caller's scope says nothing of them.
    """
    name = str(context.context().device_name or "")
    return name if tf.DeviceSpec.from_string(name).job in (None, "localhost") else ""
