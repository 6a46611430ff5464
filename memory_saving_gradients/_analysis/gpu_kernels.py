"""What TensorFlow's GPU kernels hold only while they run. A test holds this to the mock GPU."""

import math

import tensorflow as tf

from .._tensorflow import cards, op_types
from .layouts import has_half_tensor_cores, is_channels_last
from .shapes import Shapes

# From this many entries on, the top ones are found by sorting them all.
_SORTED_TOP = 100
# Each maps to how many tensors of its first input's size it takes.
_LIKE_INPUT = {
    "MirrorPadGrad": 1,
    "ScatterNd": 1,
    "SoftmaxCrossEntropyWithLogits": 1,
    # These turn their tensors to channels first, and their results back.
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), 2),
    **dict.fromkeys(("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3"), 3),
}


def temporaries(op: tf.Operation, shapes: Shapes, is_turned: bool) -> int:
    """Without cuDNN's workspace, which only a card can tell.

    `is_turned` says whether Grappler has the op run with channels first.
    """
    kind = op.type
    if kind in op_types.ALL_CONVOLUTIONS:
        return _convolution(op, shapes, is_turned)
    if not op.inputs or not op.outputs:
        return 0
    given, made = shapes.bytes(op.inputs[0]), shapes.bytes(op.outputs[0])
    entries = shapes.elements(op.inputs[0])
    must_turn = kind in op_types.WITH_LAYOUT and is_channels_last(op) and not is_turned
    if kind in _LIKE_INPUT:
        return _LIKE_INPUT[kind] * given * (must_turn or kind not in op_types.WITH_LAYOUT)
    if kind in ("LogSoftmax", "Softmax"):
        # The rows' maxima and sums each get a whole tensor, and the sums are at least float32.
        return given + max(given, 4 * entries)
    if kind == "InTopKV2":
        return 8 * entries
    if kind == "TopKV2":
        wanted, width = (shapes.of(t)[-1:] for t in (op.outputs[0], op.inputs[0]))
        is_sorted = wanted == width or wanted >= (_SORTED_TOP,)
        return (8 * entries + given + (4 * entries + given) * (wanted != width)) * is_sorted
    if kind == "ResizeBilinearGrad":
        return 4 * shapes.elements(op.outputs[0]) * (op.outputs[0].dtype.size < 4)
    if kind in ("AvgPool3D", "MaxPool3D"):
        return (given + made) * must_turn
    if kind in ("AvgPool3DGrad", "AvgPoolGrad", "MaxPool3DGrad"):
        both = made + shapes.bytes(op.inputs[-1])
        # An average's gradient gives cuDNN an input and an output that it does not read.
        return both * (2 if must_turn and kind != "AvgPoolGrad" else kind != "MaxPool3DGrad")
    return 0


def _convolution(op: tf.Operation, shapes: Shapes, is_turned: bool) -> int:
    if op.type in op_types.INPUT_GRADIENTS:
        image, kernel, result = op.outputs[0], op.inputs[1], op.inputs[2]
    elif op.type in op_types.FILTER_GRADIENTS:
        image, kernel, result = op.inputs[0], op.outputs[0], op.inputs[2]
    else:
        image, kernel, result = op.inputs[0], op.inputs[1], op.outputs[0]
    is_last, window = is_channels_last(op), shapes.of(kernel)[:-2]
    spatial = slice(-len(window) - 1, -1) if is_last else slice(-len(window), None)
    sizes, strides = shapes.of(image)[spatial], op.get_attr("strides")[spatial]
    is_dense = shapes.of(kernel)[-2:-1] == shapes.of(image)[-1:]
    is_product = is_last and not is_turned and is_dense and {*window, *strides} == {1}
    if "Depthwise" in op.type:
        # In half precision, cuDNN takes over from TensorFlow's own kernel.
        return shapes.bytes(image) * (op.type in op_types.INPUT_GRADIENTS and image.dtype.size == 2)
    if is_product or len(sizes) != len(window):
        return 0
    # cuDNN pads both sides alike, so an odd row is added to a copy.
    dilations = (op.get_attr("dilations") or [1] * len(shapes.of(image)))[spatial]
    odd = [
        max((math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0) % 2
        for size, stride, width, dilation in zip(sizes, strides, window, dilations, strict=True)
    ]
    is_padded = op.get_attr("padding") == b"SAME" and any(odd)
    growth = math.prod(1 + more / max(size, 1) for size, more in zip(sizes, odd, strict=True))
    padded = int(shapes.bytes(image) * (growth if is_padded else 1))
    size = shapes.bytes(kernel) + padded * is_padded
    if op.type in op_types.INPUT_GRADIENTS:
        size += shapes.bytes(image)
    if is_last and not is_turned and not _runs_channels_last(image.dtype):
        size += shapes.bytes(result) + (0 if op.type in op_types.INPUT_GRADIENTS else padded)
        # The forward kernel lets go of the padded copy once it has turned it.
        size -= min(padded, shapes.bytes(result)) * (is_padded and result.op is op)
    return size


def _runs_channels_last(dtype: tf.DType) -> bool:
    """Only tensor cores do."""
    if dtype == tf.float32:
        is_allowed = tf.config.experimental.tensor_float_32_execution_enabled()
        return bool(is_allowed) and cards.generation() >= (8, 0)
    return has_half_tensor_cores(dtype)
