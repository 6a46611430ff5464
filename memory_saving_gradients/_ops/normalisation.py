"""cuDNN's fused layers: batch normalisation, and whole recurrent layers."""

import tensorflow as tf

from .._target import Target
from .common import traits as t
from .common.images import is_channels_last
from .common.readings import Planned, Shape
from .common.record import describe


def _turned_copies(op: tf.Operation, shapes: Planned, target: Target, is_turned: bool) -> int:
    """The kernels turn their images to channels first, and their result back."""
    images = 3 if "Grad" in op.type else 2
    return images * shapes.bytes(op.inputs[0]) if is_channels_last(op) and not is_turned else 0


describe(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    *(t.NORMALISATIONS, t.IN_PLACE),
    gpu_scratch=_turned_copies,
)
describe(
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
    t.NORMALISATIONS,
    gpu_scratch=_turned_copies,
)


def _reserve(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape | None:
    """What the recurrent kernel keeps of each step for its gradient, as so many states.

    cuDNN's manual gives a function for this and no formula. So this counts what the manual's
    equations need: each gate, and the states. It has not been measured.
    """
    if tensor.value_index != 3:
        return None
    op = tensor.op
    # A state is layers x batch x units, or has the batch first if the input does.
    is_time_major = op.type != "CudnnRNNV3" or op.get_attr("time_major")
    state, count = shapes.of(op.inputs[1]), {b"lstm": 6, b"gru": 5}.get(op.get_attr("rnn_mode"), 2)
    layers = state[:1] if is_time_major else state[1:2]
    return (*shapes.of(op.inputs[0])[:2], *layers, *state[2:], count)


describe("CudnnRNN CudnnRNNV2 CudnnRNNV3", t.RECURRENT, through_handles=_reserve)
