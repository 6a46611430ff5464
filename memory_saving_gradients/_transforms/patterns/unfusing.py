"""Spells a fused batch normalisation out, so that loops can sum its statistics over tiles.

The variance is taken round the mean, in a second pass, and so stays accurate at a large mean.
"""

from collections.abc import Sequence

import tensorflow as tf

from ..._analysis.extract import Reading
from ..._tensorflow import graphs
from ..edits import Edits
from .scopes import beside


def spell_out(reading: Reading, least_bytes: int, edits: Edits) -> None:
    step = reading.step
    ops = {*step.forward, *step.backward}
    fused = [op for op in step.forward if op.type == "FusedBatchNormV3"]
    for op in (op for op in fused if reading.shapes.bytes(op.inputs[0]) >= least_bytes):
        # Outputs 3 to 5 are the kernel's own, for its gradient.
        readers = {r for tensor in op.outputs[3:] for r in tensor.consumers() if r in ops}
        is_plain = all(_is_gradient(reader, op) for reader in readers)
        if is_plain and op.inputs[0].shape.rank and not graphs.control_readers(op):
            _spell_out(op, sorted(readers, key=graphs.creation_index), edits)


def _is_gradient(reader: tf.Operation, op: tf.Operation) -> bool:
    return reader.type == "FusedBatchNormGradV3" and reader.inputs[1] is op.inputs[0]


def _spell_out(op: tf.Operation, gradients: Sequence[tf.Operation], edits: Edits) -> None:
    rank, is_training = op.inputs[0].shape.rank, op.get_attr("is_training")
    channels = rank - 1 if op.get_attr("data_format").endswith(b"C") else 1
    axes = [at for at in range(rank) if at != channels]

    def spread(vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, [-1 if at == channels else 1 for at in range(rank)])

    def replace(own: tf.Operation, results: Sequence[tf.Tensor]) -> None:
        for old, new in zip(own.outputs, results, strict=False):
            new = tf.cast(new, old.dtype)
            new.set_shape(old.shape)
            edits.replace(old, new)

    with beside(op):
        x, scale, offset, mean, variance = op.inputs
        wide, moving = tf.cast(x, scale.dtype), [mean, variance]
        if is_training:
            mean = tf.reduce_mean(wide, axes)
        centred = wide - spread(mean)
        if is_training:
            # What the mean lost to rounding is found again here.
            rest = tf.reduce_mean(centred, axes)
            variance = tf.maximum(tf.reduce_mean(tf.square(centred), axes) - tf.square(rest), 0)
            centred -= spread(rest)
            count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(x), axes), scale.dtype))
            own = mean + rest, variance * count / tf.maximum(count - 1, 1)
            rate = op.get_attr("exponential_avg_factor")
            moving = [
                b if rate == 1 else (1 - rate) * a + rate * b
                for a, b in zip(moving, own, strict=True)
            ]
        inverse = tf.math.rsqrt(variance + op.get_attr("epsilon"))
        replace(op, [centred * spread(scale * inverse) + spread(offset), *moving])
    for gradient in gradients:
        with beside(gradient):
            slope = tf.cast(gradient.inputs[0], scale.dtype)
            total, moment = tf.reduce_sum(slope, axes), tf.reduce_sum(slope * centred, axes)
            if is_training:
                slope -= spread(total / count) + centred * spread(moment * inverse**2 / count)
            replace(gradient, [slope * spread(scale * inverse), moment * inverse, total])
