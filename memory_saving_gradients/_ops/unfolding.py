"""What a convolution's gradients take on a CPU, and chunks of them that unfold no image.

TensorFlow's own kernels unfold an image to 9 or 27 times its size. The filter's also takes 30 MiB,
or the processor's last cache, however few the rows are. In 3-D it runs seven times slower instead
if that is far more than its operands. Stock products and convolutions need none of this.
"""

import math
from itertools import product
from typing import Any

import tensorflow as tf

from .._target import Target
from .._tensorflow import loops, runtime
from .common import traits
from .common.emitting import Chunk
from .common.images import is_channels_last
from .common.readings import Planned
from .common.record import LoopScratch, Scratch
from .common.spans import maximum

# In 2-D, TensorFlow's kernels unfold as many images as fit in this.
_UNFOLD_BYTES = 30 * 2**20
# In 3-D they fill the processor's last cache instead, unless that is over this many times their
# operands. Then they use Eigen's kernel, which takes nothing from TensorFlow's allocator.
_MOST_UNFOLDED = 25
# Each tap of a filter is one product in the graph.
_MOST_TAPS = 125
# A slice is a view only if it starts at a multiple of this many bytes.
_ALIGNMENT = 64
# Products that may run side by side.
_AT_ONCE = 2


def scratch(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """What the op's own kernel takes. oneDNN's copies the operands into a layout of its own."""
    operands = sum(map(shapes.bytes, op.inputs))
    if not _is_volume(op):
        is_native = target.has_native_cpu_kernels
        return Scratch(_unfolded(op, shapes, _UNFOLD_BYTES) if is_native else operands)
    if not target.has_native_cpu_kernels:
        return Scratch(operands, operands)
    size = _unfolded(op, shapes, 1 if _is_single(op, shapes) else runtime.last_cache_bytes())
    is_unfolded = size <= _MOST_UNFOLDED * (operands + shapes.bytes(op.outputs[0]))
    return Scratch(size, size) if is_unfolded else Scratch()


def loop_scratch(op: tf.Operation, shapes: Planned, target: Target, is_tiled: bool) -> LoopScratch:
    if _is_avoided(op):
        # Every chunk makes the kernel reversed and turned, or its taps and their stack.
        copies = int(2 * _kernel(op).num_elements() * op.outputs[0].dtype.size)
        return LoopScratch(copies, _padded_bytes(op, shapes), copies)
    if not is_tiled:
        return LoopScratch(scratch(op, shapes, target).size, 0)
    one = _unfolded(op, shapes, 1)
    if _is_single(op, shapes):
        return LoopScratch(0, one)
    if not _is_volume(op):
        return LoopScratch(_UNFOLD_BYTES, one)
    most = _MOST_UNFOLDED * sum(map(shapes.bytes, (*op.inputs, *op.outputs)))
    return LoopScratch(0 if one > most else runtime.last_cache_bytes(), min(one, most))


def chunk(chunk: Chunk) -> list[tf.Tensor]:
    op, inputs = chunk.op, chunk.inputs
    if not (chunk.target.has_native_cpu_kernels and _is_avoided(op)):
        return chunk.run()
    if op.type in traits.FILTER_GRADIENTS:
        return [_filter_gradient(op, inputs[0], inputs[2])]
    part = _input_gradient(op, *inputs[1:])
    part.set_shape(chunk.static[0])
    return [part]


def _is_volume(op: tf.Operation) -> bool:
    return bool(op.type.startswith("Conv3D"))


def _is_single(op: tf.Operation, shapes: Planned) -> bool:
    """Whether it is the input's gradient for one image, which takes just that image's room."""
    return op.type in traits.INPUT_GRADIENTS and shapes.of(op.inputs[2])[:1] == (1,)


def _unfolded(op: tf.Operation, shapes: Planned, room: int) -> int:
    """The bytes of as many unfolded images as it takes to fill the room."""
    kernel = shapes.of(op.outputs[0] if op.type in traits.FILTER_GRADIENTS else op.inputs[1])
    pixels = math.prod(shapes.of(op.inputs[2])[1:-1])
    patch, filters = math.prod(kernel[:-1]), math.prod(kernel[-1:])
    item = int(op.outputs[0].dtype.size)
    image = (pixels * patch + pixels * filters + patch * filters) * item
    return math.ceil(room / max(image, 1)) * pixels * patch * item


def _is_avoided(op: tf.Operation) -> bool:
    """Whether its chunks are made of other ops, where TensorFlow's own kernel would run."""
    kernel, is_filter = _kernel(op), op.type in traits.FILTER_GRADIENTS
    image = op.inputs[0] if is_filter else op.outputs[0]
    is_plain = (
        is_channels_last(op)
        and image.dtype in (tf.float32, tf.float64)
        and kernel.is_fully_defined()
        # A CPU has no gradients for a grouped convolution, and should go on saying so.
        and (image.shape.rank is None or image.shape[-1] in (None, kernel[-2]))
        and set(op.get_attr("dilations")) == {1}
        and op.get_attr("padding") != b"EXPLICIT"
    )
    if not is_plain or is_filter:
        return is_plain and math.prod(kernel[:-2]) <= _MOST_TAPS
    is_centred = op.get_attr("padding") == b"VALID" or all(width % 2 for width in kernel[:-2])
    return is_centred and set(op.get_attr("strides")) == {1}


def _padded_bytes(op: tf.Operation, shapes: Planned) -> int:
    """The copies that those other ops take, for a chunk that has every row."""
    padded = shapes.bytes(op.inputs[2])
    if op.type in traits.INPUT_GRADIENTS:
        return padded * (op.get_attr("padding") == b"VALID")
    image, strides = op.inputs[0], math.prod(op.get_attr("strides"))
    is_aligned = _kernel(op)[-2] * image.dtype.size % _ALIGNMENT == 0
    copies = 1 + (strides > 1) + _AT_ONCE * (not is_aligned) / strides
    return padded + int(copies * shapes.bytes(image))


def _input_gradient(op: tf.Operation, kernel: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """A convolution with the kernel turned about."""
    widths, padding = _kernel(op)[:-2], op.get_attr("padding").decode()
    axes = [*range(len(widths))]
    # Or every layer's kernel would be turned as soon as the chunk starts.
    with tf.control_dependencies([gradient]):
        backwards = tf.reverse(kernel, axes)
    turned = tf.transpose(backwards, [*axes, len(axes) + 1, len(axes)])
    if padding == "VALID":
        gradient = tf.pad(gradient, [(0, 0), *((n - 1, n - 1) for n in widths), (0, 0)])
    convolve = tf.raw_ops.Conv2D if len(widths) == 2 else tf.raw_ops.Conv3D
    return convolve(input=gradient, filter=turned, strides=op.get_attr("strides"), padding=padding)


def _filter_gradient(op: tf.Operation, image: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Both are padded to one grid and flattened. Each tap is then a product at some offset.

    With a stride, the image is first parted into one such grid for each remainder.
    """
    kernel, strides = _kernel(op), op.get_attr("strides")[1:-1]
    grid, pads, reaches = [], [], []
    for at, (width, stride) in enumerate(zip(kernel, strides, strict=False), 1):
        given, made = _dim(image, at), _dim(gradient, at)
        reaches.append((width - 1) // stride)
        grid.append(made + reaches[-1])
        is_same = op.get_attr("padding") == b"SAME"
        before = maximum((made - 1) * stride + width - given, 0) // 2 if is_same else 0
        pads.append((before, maximum(grid[-1] * stride - given - before, 0)))
    steps = [math.prod(grid[at + 1 :]) for at in range(len(grid))]

    def offset(rows: Any) -> Any:
        return sum(row * step for row, step in zip(rows, steps, strict=True))

    image = tf.pad(image, [(0, 0), *pads, (0, 0)])
    made = tf.shape(gradient)
    padded = tf.pad(gradient, [(0, 0), *((0, reach) for reach in reaches), (0, 0)])
    count = maximum(_dim(padded, 0) * math.prod(grid) - offset(reaches), 0)
    gradient = tf.reshape(padded, [-1, kernel[-1]])[:count]
    phases, taps = dict[tuple[int, ...], tf.Tensor](), list[tf.Tensor]()
    for tap in product(*map(range, kernel[:-2])):
        rows, phase = zip(*map(divmod, tap, strides), strict=True)
        if phase not in phases:
            own = (slice(p, n * s, s) for p, n, s in zip(phase, grid, strides, strict=True))
            phases[phase] = tf.reshape(image[(slice(None), *own)], [-1, kernel[-2]])
        with tf.control_dependencies(taps[-_AT_ONCE:][:1]):
            shifted = phases[phase][offset(rows) : offset(rows) + count]
        taps.append(tf.matmul(shifted, gradient, transpose_a=True))
    return _mended(op, tf.reshape(tf.stack(taps), kernel), image, padded, made)


def _mended(
    op: tf.Operation, result: tf.Tensor, image: tf.Tensor, padded: tf.Tensor, made: tf.Tensor
) -> tf.Tensor:
    """A filter's gradient, with each tap that is not finite worked out again by selection.

    On the common grid, a tap also meets pixels that it does not read, and multiplies them by the
    gradient's padding. That adds nothing, unless such a pixel is NaN or infinite. Selecting takes a
    copy for each tap, and 15% to 40% more time, so it is kept for the taps that need it.
    """
    kernel, strides = _kernel(op), op.get_attr("strides")
    spoiled = tf.where(~tf.reduce_all(tf.math.is_finite(result), [-2, -1]))

    def mend(at: tf.Tensor, result: tf.Tensor) -> list[tf.Tensor]:
        begin = tf.pad(tf.cast(spoiled[at], tf.int32), [(1, 1)])
        end = begin + made * strides
        pixels = tf.strided_slice(image, begin, end, strides, end_mask=1 << len(strides) - 1)
        gradient = tf.reshape(tf.slice(padded, begin * 0, made), [-1, kernel[-1]])
        tap = tf.matmul(tf.reshape(pixels, [-1, kernel[-2]]), gradient, transpose_a=True)
        return [at + 1, tf.tensor_scatter_nd_update(result, [spoiled[at]], [tap])]

    return loops.loop(lambda at, _: at < tf.shape(spoiled)[0], mend, [tf.constant(0), result])[1]


def _kernel(op: tf.Operation) -> tf.TensorShape:
    return (op.outputs[0] if op.type in traits.FILTER_GRADIENTS else op.inputs[1]).shape


def _dim(tensor: tf.Tensor, at: int) -> Any:
    known = None if tensor.shape.rank is None else tensor.shape[at]
    return tf.shape(tensor)[at] if known is None else known
