"""Average and max poolings, and their gradients."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .._target import Target
from .._tensorflow import graphs
from .common import traits as t
from .common.emitting import Chunk
from .common.images import by_example, is_channels_last, padding_before, spatial_dims
from .common.readings import Planned, Probed
from .common.record import Scratch, describe, record_of
from .common.windows import Stencil, Window, dim_at


def pool_again(gradient: tf.Operation) -> tf.Tensor | None:
    """The pooled form of the input that a max pooling's gradient now reads, if it reads another.

    cuDNN finds each window's maximum by comparing the two, and finds none in a copy that is off in
    the last bit. Keeping the input would give up a convolutional network's largest tensors.
    """
    if (kind := record_of(gradient).pools) is None:
        return None
    image, pooled, _, *window = gradient.inputs
    if pooled.op.type == kind and pooled.op.inputs[0] is image:
        return None
    names = {attribute.name for attribute in graphs.op_definition(kind).attr}
    attributes = {name: value for name, value in gradient.node_def.attr.items() if name in names}
    with tf.device(gradient.device):
        again = graphs.create_op(image.graph, kind, [image, *window], [pooled], attributes)
    return again.outputs[0]


def _windows(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    # By the number of inputs: a pooling, an average's gradient, and a maximum's.
    fine = {1: [0], 2: [2], 3: [0, 3]}[len(op.inputs)]
    for dim in spatial_dims(op, sizes):
        yield Stencil(
            dim_at(op, dim, (*record_of(op).batched, len(op.inputs))),
            fine=frozenset(fine),
            stride=op.get_attr("strides")[dim],
            extent=op.get_attr("ksize")[dim],
            before=padding_before(op, dim),
            is_twice=len(op.inputs) > 1,
        )


def _maximum_gradient(chunk: Chunk) -> list[tf.Tensor]:
    (part,) = chunk.run()
    if (pooled := pool_again(part.op)) is not None:
        graphs.rewire(part.op, 1, pooled)
    return [part]


def _pooled_again(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """The pooled tensor that the rewrite makes again, and a CPU kernel's own with its indices."""
    size = shapes.bytes(op.inputs[1]) * (4 if target.has_native_cpu_kernels else 1)
    return Scratch(size, size)


def _gpu_scratch(op: tf.Operation, shapes: Planned, target: Target, is_turned: bool) -> int:
    """A pooling's scratch on a GPU. In 3-D, it turns its tensors to channels first and back."""
    both = shapes.bytes(op.inputs[-1]) + shapes.bytes(op.outputs[0])
    is_turning = "3D" in op.type and is_channels_last(op) and not is_turned
    if len(op.inputs) == 1:
        return both if is_turning else 0
    if op.type in t.POOLING_GRADIENTS:
        return 2 * both + shapes.bytes(op.inputs[1]) if is_turning else 0
    # An average's gradient gives cuDNN an input and an output that it does not read.
    return 2 * both if is_turning else both


def _pooling(types: str, *having: t.Trait, **fields: Any) -> None:
    rules: dict[str, Any] = {"labels": by_example, "windows": _windows, "gpu_scratch": _gpu_scratch}
    describe(types, t.WITH_LAYOUT, *having, **rules, **fields)


_pooling("AvgPool", t.ALIKE_UNDER_XLA, t.LINEAR, t.FUSED_READERS, batched=(0,))
_pooling("AvgPool3D", t.ALIKE_UNDER_XLA, t.LINEAR, batched=(0,))
_pooling("AvgPoolGrad AvgPool3DGrad", batched=(1,), shaped_by=0)
_pooling("MaxPool", t.ALIKE_UNDER_XLA, t.EXTREMES, t.FUSED_READERS, batched=(0,))
_pooling("MaxPool3D", t.ALIKE_UNDER_XLA, t.EXTREMES, batched=(0,))
describe("MaxPoolV2", t.WITH_LAYOUT, t.EXTREMES)

_GRADIENT: dict[str, Any] = {
    "batched": (0, 1, 2),
    "chunk": _maximum_gradient,
    "length": lambda along: along.given[0],
    "scratch": _pooled_again,
}
_pooling("MaxPoolGrad", t.POOLING_GRADIENTS, t.FUSED_READERS, pools="MaxPool", **_GRADIENT)
_pooling("MaxPool3DGrad", t.POOLING_GRADIENTS, pools="MaxPool3D", **_GRADIENT)
describe(
    "MaxPoolGradV2", t.POOLING_GRADIENTS, t.WITH_LAYOUT, pools="MaxPoolV2", scratch=_pooled_again
)
describe("MaxPoolGradGrad", t.POOLING_GRADIENTS, pools="MaxPool", scratch=_pooled_again)
describe("MaxPoolGradGradV2", t.POOLING_GRADIENTS, pools="MaxPoolV2", scratch=_pooled_again)
describe("MaxPool3DGradGrad", t.POOLING_GRADIENTS, pools="MaxPool3D", scratch=_pooled_again)

# They draw their windows at random, though TensorFlow does not count them as stateful.
describe("FractionalAvgPool FractionalMaxPool", t.HIDDEN_EFFECTS)
describe("FractionalMaxPoolGrad", t.COMPARISONS)
