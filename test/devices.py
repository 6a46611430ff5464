"""Readies TensorFlow for the tests that run in pytest's own process."""

import os

from benchmarks import measure

import tensorflow as tf  # isort: skip

# LLVM's optimisations take most of XLA's time here, and come after it has placed its buffers.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Their thresholds are a CPU's. The tests in `gpu/` get the card, each in a process of its own.
tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
measure.device()
