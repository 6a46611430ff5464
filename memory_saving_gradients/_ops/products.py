"""Matrix products, einsums and Fourier transforms."""

import math
from typing import Any

import tensorflow as tf

from .._target import Target
from .common import traits as t
from .common.emitting import Chunk
from .common.labels import Labels, Row, from_right
from .common.readings import Planned, Probed
from .common.record import Scratch, describe


def _are_transposed(op: tf.Operation) -> list[bool]:
    flags = ("adj_x", "adj_y") if op.type.startswith("Batch") else ("transpose_a", "transpose_b")
    return list(map(op.get_attr, flags))


def _matrix_labels(op: tf.Operation, sizes: Probed) -> Labels:
    rows = [
        (*from_right(tensor, sizes)[:-2], *(last[::-1] if flag else last))
        for tensor, flag, last in zip(op.inputs, _are_transposed(op), ("ik", "kj"), strict=True)
    ]
    return Labels(rows, [(*from_right(op.outputs[0], sizes)[:-2], *"ij")], frozenset("k"))


def _matrix_flops(op: tf.Operation, shapes: Planned, target: Target) -> float:
    terms = (1, 1, *shapes.of(op.inputs[0]))[-2 if _are_transposed(op)[0] else -1]
    return 2 * shapes.elements(op.outputs[0]) * terms


def _matrix_chunk(chunk: Chunk) -> list[tf.Tensor]:
    flags = [
        own != turned for own, turned in zip(_are_transposed(chunk.op), chunk.turned, strict=True)
    ]
    if flags[1] and chunk.is_thin:
        return [tf.transpose(tf.matmul(*chunk.inputs[::-1], False, not flags[0]))]
    return [tf.matmul(*chunk.inputs, *flags)] if any(chunk.turned) else chunk.run()


def _widened(op: tf.Operation) -> int:
    """A CPU multiplies half precision in float32, and integers in the result's type."""
    made = op.outputs[0].dtype
    return int(max(made.size, tf.float32.size) if made.is_floating else made.size)


_MATRIX = t.MATMULS, t.ALIKE_UNDER_XLA, t.DISTRIBUTIVE
_RULES: dict[str, Any] = {"labels": _matrix_labels, "flops": _matrix_flops, "widened": _widened}
describe("MatMul", *_MATRIX, t.TURNING, **_RULES, chunk=_matrix_chunk)
describe("BatchMatMul", *_MATRIX, **_RULES)
describe("BatchMatMulV2 BatchMatMulV3", *_MATRIX, t.BROADCASTING, **_RULES)
describe("SparseMatMul", *_MATRIX, flops=_matrix_flops)


def _equation(op: tf.Operation) -> tuple[list[str], str]:
    """The letters of each operand, and of the result."""
    given, _, result = op.get_attr("equation").decode().partition("->")
    return given.split(","), result


def _einsum_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    (given, result), rows = _equation(op), list[Row]()
    for letters, tensor in zip((*given, result), (*op.inputs, *op.outputs), strict=True):
        before, _, after = letters.partition("...")
        rows.append((*before, *range(len(before + after) - len(sizes.of(tensor)), 0), *after))
    if any(len(set(row)) < len(row) for row in rows):
        return None
    return Labels(rows[:-1], rows[-1:], frozenset().union(*rows[:-1]) - set(rows[-1]))


def _einsum_flops(op: tf.Operation, shapes: Planned, target: Target) -> float:
    (given, result), sizes = _equation(op), dict[str, int]()
    for letters, tensor in zip(given, op.inputs, strict=False):
        before, _, after = letters.partition("...")
        sizes.update(zip(before, shapes.of(tensor), strict=False))
        sizes.update(zip(reversed(after), reversed(shapes.of(tensor)), strict=False))
    terms = math.prod(size for letter, size in sizes.items() if letter not in result)
    return 2 * shapes.elements(op.outputs[0]) * terms


def _einsum_scratch(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """An einsum is a batched matrix product. What is not in that order is copied into it."""
    given, result = _equation(op)
    *operands, output = (letters.replace("...", ".") for letters in (*given, result))
    labels = list(dict.fromkeys("".join(operands)))
    shared = [label for label in labels if all(label in operand for operand in operands)]
    batch = [label for label in labels if label == "." or (label in shared and label in output)]
    summed = [label for label in shared if label not in output]
    size, product = 0, list(batch)
    for operand, tensor in zip(operands, op.inputs, strict=True):
        own = [label for label in batch if label in operand]
        free = [label for label in labels if label in operand and label not in batch + summed]
        product += free
        if list(operand) not in (own + free + summed, own + summed + free):
            size += shapes.bytes(tensor)
    size += shapes.bytes(op.outputs[0]) if list(output) != product else 0
    return Scratch(size, max(size - sum(map(shapes.bytes, op.inputs)), 0))


describe("Einsum", *_MATRIX, labels=_einsum_labels, flops=_einsum_flops, scratch=_einsum_scratch)
describe("XlaEinsum", t.PRODUCTS, t.ON_TENSOR_CORES, flops=_einsum_flops)


def _fourier_flops(op: tf.Operation, shapes: Planned, target: Target) -> float:
    made = op.outputs[0]
    return 5 * shapes.elements(made) * math.log2((2, *shapes.of(made))[-1] or 1)


describe(
    "FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D",
    flops=_fourier_flops,
)
