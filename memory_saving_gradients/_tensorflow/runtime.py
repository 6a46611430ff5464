"""What the native runtime reports."""

import functools
import os
import warnings
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager.polymorphic_function import compiler_ir
from tensorflow.python.util import _pywrap_determinism, _pywrap_util_port
from tensorflow.tsl.profiler.protobuf import xplane_pb2

# glibc's number for it. Python has no name for this one.
_LEVEL3_CACHE_SIZE = 194

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def is_deterministic() -> bool:
    return bool(_pywrap_determinism.is_enabled())


def compiled_blocks(
    atomic: Any, specs: list[tf.TensorSpec], captures: list[tf.Tensor]
) -> list[int]:
    """Compiles afresh, and returns the bytes of each block that a call allocates, in turn."""
    return [
        block.size
        for block in compiled(atomic, specs, captures).buffer_assignment.buffer_allocations
        if not (block.is_entry_computation_parameter or block.is_constant or block.is_thread_local)
    ]


def compiled(atomic: Any, specs: list[tf.TensorSpec], captures: list[tf.Tensor]) -> Any:
    """XLA's program for a function that was defined from a graph."""
    program = translate(atomic, specs, captures, "optimized_hlo_proto_serialized")
    return hlo_pb2.HloProto.FromString(program)


def translate(
    atomic: Any, specs: list[tf.TensorSpec], captures: list[tf.Tensor], to: str = "hlo_serialized"
) -> bytes:
    """A function in XLA's terms. That takes a tenth of the time of compiling it."""
    stand_in = SimpleNamespace(
        name=atomic.name, captured_inputs=captures, structured_input_signature=specs
    )
    with tf.init_scope(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "device_name is being deprecated")
        # With no device named, TensorFlow finds one by a draw, which moves the user's stream.
        device = tf.sin(0.0).device
        return bytes(compiler_ir.from_concrete_function(stand_in)(to, device_name=device))


def parse_trace(data: bytes) -> Any:
    return xplane_pb2.XSpace.FromString(data)


def host_memory_limit() -> int:
    """The most that TensorFlow will allocate on a CPU, for which it reports a nominal 256 MiB."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", physical)) * 2**20)


@functools.cache
def last_cache_bytes() -> int:
    """The processor's third-level cache, as Eigen reads it, or a common size if it is not known."""
    try:
        return os.sysconf(_LEVEL3_CACHE_SIZE) or 2**25
    except (AttributeError, OSError, ValueError):
        return 2**25
