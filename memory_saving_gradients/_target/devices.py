"""Short names for devices, such as "/gpu:0"."""

from functools import cache

import tensorflow as tf

from .._tensorflow.host import callers_device


def device_name(device: str) -> str:
    """The short name of the device on which an op with this `device` string runs."""
    return _short_name(device or callers_device())


@cache
def _short_name(device: str) -> str:
    """A name such as `/gpu:0`. Where nothing names a device, it is the first GPU, if any."""
    spec = tf.DeviceSpec.from_string(device)
    kind = spec.device_type or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU")
    task = f"/job:{spec.job}/task:{spec.task or 0}" if spec.job not in (None, "localhost") else ""
    return f"{task}/{kind.lower()}:{spec.device_index or 0}"
