"""Tells whether XLA will run a graph. It ignores control edges, so gates there must pass data."""

import os
import re

import tensorflow as tf

from .._tensorflow import control_flow


def needs_data_gates(graph: tf.Graph) -> bool:
    """Whether XLA may compile the graph, whole or in clusters that TensorFlow picks."""
    flags = dict(re.findall(r"--(\w+)(?:=(\S*))?", os.environ.get("TF_XLA_FLAGS", "")))
    level = flags.get("tf_xla_auto_jit", "0")
    is_on = level != "-1" and (level != "0" or bool(tf.config.optimizer.get_jit()))
    # A CPU is clustered only on request, and control gates serve it better.
    has_target = "tf_xla_cpu_global_jit" in flags or bool(tf.config.get_visible_devices("GPU"))
    return control_flow.compiled_by_xla(graph) or (is_on and has_target)
