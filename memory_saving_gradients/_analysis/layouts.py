"""Which ops Grappler runs with channels first on a GPU, and the transposes that it puts between."""

import tensorflow as tf

from .._ops import traits
from .._ops.common.images import is_channels_last
from .shapes import Shapes
from .step import Step

_DENSE = traits.CONVOLUTIONS & traits.ON_TENSOR_CORES


class Layouts:
    def __init__(self, step: Step, shapes: Shapes) -> None:
        self._shapes, target = shapes, step.target
        self.turned: set[tf.Operation] = set()
        ops = () if target.is_compiled else (*step.forward, *step.backward)
        leading = {op for op in ops if op.type in traits.WITH_LAYOUT and target.on(op).is_gpu}
        leading = set(filter(is_channels_last, leading))
        dtypes = [op.inputs[0].dtype for op in leading if op.type in _DENSE]
        halves = [dtype for dtype in dtypes if dtype.size == 2 and target.has_tensor_cores(dtype)]
        # Where half of the convolutions are in half precision, it leaves channels last.
        if dtypes and 2 * len(halves) >= len(dtypes):
            return
        for op in ops if leading else ():
            images = self._images(op)
            is_led = op.type in traits.FOLLOWING_LAYOUT and any(t.op in self.turned for t in images)
            if images and (op in leading or is_led):
                self.turned.add(op)

    def transposed_bytes(self, op: tf.Operation) -> int:
        """The copies of those inputs that come in the other layout."""
        others = (t for t in self._images(op) if (t.op in self.turned) != (op in self.turned))
        return sum(map(self._shapes.bytes, others)) if self.turned else 0

    def _images(self, op: tf.Operation) -> list[tf.Tensor]:
        is_filtering = op.type in traits.CONVOLUTIONS | traits.INPUT_GRADIENTS
        inputs = [t for at, t in enumerate(op.inputs) if not (is_filtering and at == 1)]
        return [tensor for tensor in inputs if tensor.shape.rank in (4, 5)]
