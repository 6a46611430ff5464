"""Readies TensorFlow for the tests that run in pytest's own process."""

from benchmarks import measure

import tensorflow as tf  # isort: skip

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
measure.device()
