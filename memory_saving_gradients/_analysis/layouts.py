"""Which ops Grappler runs with channels first on a GPU, and the transposes that it puts between."""

from collections.abc import Sequence

import tensorflow as tf

from .._tensorflow import cards, op_types
from .costs import is_gpu
from .shapes import Shapes

# They take the layout that their input comes in.
_FOLLOWING = (op_types.ELEMENTWISE - {"SelectV2"}) | op_types.REDUCTIONS | op_types.PADS
_FOLLOWING |= {"ConcatV2", "IdentityN", "ReverseV2", "Slice", "Split", "SplitV", "StridedSlice"}
_FOLLOWING |= {"MirrorPadGrad", "Tile"}


class Layouts:
    def __init__(self, ops: Sequence[tf.Operation], shapes: Shapes) -> None:
        """`ops` come after their inputs."""
        self._shapes = shapes
        self.turned: set[tf.Operation] = set()
        leading = {op for op in ops if op.type in op_types.WITH_LAYOUT and is_gpu(op.device)}
        leading = set(filter(is_channels_last, leading))
        dtypes = [op.inputs[0].dtype for op in leading if op.type in ("Conv2D", "Conv3D")]
        # Where half of the convolutions are in half precision, it leaves channels last.
        if dtypes and 2 * sum(map(has_half_tensor_cores, dtypes)) >= len(dtypes):
            return
        for op in ops if leading else ():
            images = self._images(op)
            is_led = op.type in _FOLLOWING and any(t.op in self.turned for t in images)
            if images and (op in leading or is_led):
                self.turned.add(op)

    def transposed_bytes(self, op: tf.Operation) -> int:
        """The copies of those inputs that come in the other layout."""
        others = (t for t in self._images(op) if (t.op in self.turned) != (op in self.turned))
        return sum(map(self._shapes.bytes, others)) if self.turned else 0

    def _images(self, op: tf.Operation) -> list[tf.Tensor]:
        is_filtering = op.type in op_types.CONVOLUTIONS | op_types.INPUT_GRADIENTS
        inputs = [t for at, t in enumerate(op.inputs) if not (is_filtering and at == 1)]
        return [tensor for tensor in inputs if tensor.shape.rank in (4, 5)]


def is_channels_last(op: tf.Operation) -> bool:
    layout = op.get_attr("data_format")
    return bool(layout.endswith(b"C") or layout == b"CHANNELS_LAST")


def has_half_tensor_cores(dtype: tf.DType) -> bool:
    return dtype.size == 2 and cards.generation() >= ((7, 0) if dtype == tf.float16 else (8, 0))
