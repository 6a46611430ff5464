"""All that a plan needs to know of what will run its ops."""

import os
import re
from typing import NamedTuple

import tensorflow as tf

from .._tensorflow import cards, control_flow, runtime
from . import rates
from .devices import device_name

# What XLA gives cuBLAS for a product: before compute capability 9.0, and from then on.
_CUBLAS_BYTES = (4 * 2**20, 32 * 2**20)


class Target(NamedTuple):
    device: str
    """A short name. A step may use several devices, and `on` gives the target of each op."""
    is_compiled: bool
    """Whether XLA compiles the whole graph, and so orders and fuses its ops itself."""
    is_clustered: bool
    """Whether TensorFlow is set to pick parts of any graph for XLA."""
    is_session: bool
    """Whether it is a v1 graph, whose ops may have run already and whose tensors may be fetched."""
    is_island: bool = False
    """Whether it is a compiled part of a step that is not, and so must draw as stock's ops do."""

    @classmethod
    def of(cls, graph: tf.Graph) -> "Target":
        """Call it while the graph is traced or planned. Only then does it show XLA's context."""
        is_compiled = control_flow.compiled_by_xla(graph)
        return cls(device_name(""), is_compiled, _is_clustering(), not graph.building_function)

    @classmethod
    def current(cls) -> "Target":
        """The target of the graph that is being built."""
        return cls.of(tf.compat.v1.get_default_graph())

    def on(self, op: tf.Operation) -> "Target":
        return self._replace(device=device_name(op.device))

    @property
    def may_be_compiled(self) -> bool:
        """Whether XLA may get any op. It ignores control edges, so gates must then pass data."""
        return self.is_compiled or self.is_clustered

    @property
    def is_gpu(self) -> bool:
        return "/cpu:" not in self.device

    @property
    def has_native_cpu_kernels(self) -> bool:
        """Whether convolutions and poolings are TensorFlow's own, and not XLA's or oneDNN's."""
        return not (self.is_gpu or self.is_compiled or runtime.uses_onednn())

    @property
    def rates(self) -> rates.Rates:
        if not self.is_gpu:
            return rates.CPU
        return rates.GPU if self.may_be_compiled else rates.GPU_WITHOUT_XLA

    @property
    def cublas_bytes(self) -> int:
        return _CUBLAS_BYTES[cards.generation() >= (9, 0)]

    def xla_puts_channels_first(self, dtype: tf.DType, rank: int) -> bool:
        """The layout in which XLA convolves such images, whichever the user's is."""
        is_last = dtype != tf.float64 if cards.generation() >= (9, 0) else dtype.size == 2
        return self.is_gpu and not (is_last and rank <= 4 and cards.generation() >= (7, 0))

    def has_tensor_cores(self, dtype: tf.DType) -> bool:
        """Whether the card has them for this type. Only they convolve with channels last."""
        if dtype == tf.float32 and not tf.config.experimental.tensor_float_32_execution_enabled():
            return False
        is_listed = dtype in rates.GPU.tensor_cores
        return is_listed and cards.generation() >= ((7, 0) if dtype == tf.float16 else (8, 0))


def may_mix_kernels(graph: tf.Graph) -> bool:
    """Whether auto-clustering may give XLA an op and leave its copy to TensorFlow, or the reverse.

    It chooses anew for each cluster at each new shape. A Session's own setting cannot be seen.
    """
    is_for_a_session = not tf.compat.v1.executing_eagerly_outside_functions()
    return _is_clustering(is_for_a_session) and not control_flow.compiled_by_xla(graph)


def _is_clustering(is_asked: bool = False) -> bool:
    flags = dict(re.findall(r"--(\w+)(?:=(\S*))?", os.environ.get("TF_XLA_FLAGS", "")))
    level = flags.get("tf_xla_auto_jit", "0")
    is_on = level != "-1" and (level != "0" or is_asked or bool(tf.config.optimizer.get_jit()))
    # A CPU is clustered only on request, and control gates serve it better.
    has_target = "tf_xla_cpu_global_jit" in flags or bool(tf.config.get_visible_devices("GPU"))
    return is_on and has_target
