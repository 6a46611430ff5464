"""How long an op takes on its device."""

import math
from dataclasses import dataclass
from functools import cache

import tensorflow as tf

from .._tensorflow import op_types
from .._tensorflow.host import callers_device
from .shapes import Shapes


@dataclass(frozen=True)
class _Balance:
    """Only the ratios matter. The CPU's are from two cores; the GPU's from data sheets."""

    flops: float
    bytes: float
    launch: float
    flops_per_draw: float
    transposing: float
    """How many times slower bytes move out of order."""
    least_chunk: int
    """The bytes of the smallest tensor that keeps the whole device busy."""


_CPU = _Balance(
    flops=60e9, bytes=16e9, launch=5e-6, flops_per_draw=300, transposing=4, least_chunk=2**21
)
# An H100's. Launches are queued, so only the gap between kernels counts. A kernel over 16 MiB takes
# 10 microseconds, in which the host can queue the next.
_GPU = _Balance(
    flops=60e12, bytes=3.35e12, launch=2e-6, flops_per_draw=60, transposing=1, least_chunk=2**24
)
# Its tensor cores' dense FLOPs by the data sheet, of which large products reach about two thirds.
_TENSOR_CORES = {
    tf.float32: 495e12 * 2 / 3,
    tf.float16: 989e12 * 2 / 3,
    tf.bfloat16: 989e12 * 2 / 3,
}
# About the length of Eigen's polynomial for tanh or exp.
_FLOPS_PER_TRANSCENDENTAL = 20


def device_name(device: str) -> str:
    """A short name, such as "/gpu:0"."""
    return _short_name(device or callers_device())


@cache
def _short_name(device: str) -> str:
    """Where nothing names a device, that is the first GPU, if any."""
    spec = tf.DeviceSpec.from_string(device)
    kind = spec.device_type or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU")
    task = f"/job:{spec.job}/task:{spec.task or 0}" if spec.job not in (None, "localhost") else ""
    return f"{task}/{kind.lower()}:{spec.device_index or 0}"


def is_gpu(device: str) -> bool:
    return "/cpu:" not in device_name(device)


def _balance(device: str) -> _Balance:
    return _GPU if is_gpu(device) else _CPU


def least_chunk_bytes(device: str) -> int:
    return _balance(device).least_chunk


def overhead(device: str, launches: int, moved: int) -> float:
    balance = _balance(device)
    return launches * balance.launch + moved / balance.bytes


def seconds(op: tf.Operation, shapes: Shapes) -> float:
    """Arithmetic and memory traffic, each at the device's rate."""
    balance = _balance(op.device)
    moved = sum(shapes.bytes(tensor) for tensor in (*op.inputs, *op.outputs))
    rate = balance.bytes / (balance.transposing if op.type == "Transpose" else 1)
    return balance.launch + moved / rate + _flops(op, shapes, balance) / _speed(op, balance)


def _speed(op: tf.Operation, balance: _Balance) -> float:
    if balance is not _GPU or op.type not in op_types.PRODUCTS or "Depthwise" in op.type:
        return balance.flops
    dtype = op.outputs[0].dtype
    if dtype == tf.float32 and not tf.config.experimental.tensor_float_32_execution_enabled():
        return balance.flops
    return _TENSOR_CORES.get(dtype, balance.flops)


def _flops(op: tf.Operation, shapes: Shapes, balance: _Balance) -> float:
    kind = op.type
    made = shapes.elements(op.outputs[0]) if op.outputs else 0
    if kind in op_types.CONVOLUTIONS:
        kernel = shapes.of(op.inputs[1])
        return 2 * made * math.prod(kernel[:-2] if "Depthwise" in kind else kernel[:-1])
    if kind in op_types.INPUT_GRADIENTS | op_types.FILTER_GRADIENTS:
        kernel = shapes.of(op.inputs[1] if kind in op_types.INPUT_GRADIENTS else op.outputs[0])
        summed = kernel[:-2] if "Depthwise" in kind else kernel[:-1]
        return 2 * shapes.elements(op.inputs[2]) * math.prod(summed)
    if kind in op_types.MATMULS:
        flipped = op.get_attr("adj_x" if kind.startswith("Batch") else "transpose_a")
        return 2 * made * (1, 1, *shapes.of(op.inputs[0]))[-2 if flipped else -1]
    if kind in op_types.PRODUCTS:
        return 2 * made * _contracted(op, shapes)
    if kind.startswith("Stateless") and kind not in op_types.LOOPS | op_types.BRANCHES:
        return made * balance.flops_per_draw
    if kind in op_types.FOURIER:
        return 5 * made * math.log2((2, *shapes.of(op.outputs[0]))[-1] or 1)
    return made * _FLOPS_PER_TRANSCENDENTAL if kind in op_types.TRANSCENDENTAL else 0


def _contracted(op: tf.Operation, shapes: Shapes) -> int:
    """How many terms an einsum adds up for each element of its output."""
    operands, _, output = op.get_attr("equation").decode().partition("->")
    sizes: dict[str, int] = {}
    for labels, tensor in zip(operands.split(","), op.inputs, strict=False):
        before, _, after = labels.partition("...")
        sizes.update(zip(before, shapes.of(tensor), strict=False))
        sizes.update(zip(reversed(after), reversed(shapes.of(tensor)), strict=False))
    return math.prod(size for label, size in sizes.items() if label not in output)
