"""cuDNN's fused layers: batch normalisation, and whole recurrent layers."""

import tensorflow as tf

from .._target import Target
from .common import traits as t
from .common.images import is_channels_last
from .common.readings import Planned, Shape
from .common.record import Scratch, describe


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
    equations need: each gate, and the states.
    """
    if tensor.value_index != 3:
        return None
    op = tensor.op
    # A state is layers x batch x units, or has the batch first if the input does.
    is_time_major = op.type != "CudnnRNNV3" or op.get_attr("time_major")
    state, count = shapes.of(op.inputs[1]), {b"lstm": 6, b"gru": 5}.get(op.get_attr("rnn_mode"), 2)
    layers = state[:1] if is_time_major else state[1:2]
    return (*shapes.of(op.inputs[0])[:2], *layers, *state[2:], count)


def _workspace(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """cuDNN works on all steps at once, and so holds their gates and states a second time.

    On an H100, a step of an LSTM took 11.2 states for each of its steps, and this plans 13.
    """
    given = (argument.name for argument in op.op_def.input_arg)
    reserve = dict(zip(given, op.inputs, strict=True)).get("reserve_space", op.outputs[3])
    return Scratch(shapes.bytes(reserve), shapes.bytes(reserve))


describe(
    "CudnnRNN CudnnRNNV2 CudnnRNNV3", t.RECURRENT, through_handles=_reserve, scratch=_workspace
)
describe("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3", scratch=_workspace)
