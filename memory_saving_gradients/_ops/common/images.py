"""What the ops on batches of images share."""

import tensorflow as tf

from . import traits
from .labels import Labels, Row
from .readings import Probed
from .record import record_of


def is_channels_last(op: tf.Operation) -> bool:
    layout = op.get_attr("data_format")
    return bool(layout.endswith(b"C") or layout == b"CHANNELS_LAST")


def by_example(op: tf.Operation, sizes: Probed) -> Labels | None:
    """Labels the batch of the record's `batched` inputs. A filter's gradient adds up over it."""

    def batch(tensor: tf.Tensor) -> Row:
        return (0, *[None] * (len(sizes.of(tensor)) - 1))

    record = record_of(op)
    inputs = [batch(t) if at in record.batched else () for at, t in enumerate(op.inputs)]
    at = record.shaped_by
    # A transposed convolution may be given its height and width alone.
    if at is not None and op.inputs[at].shape != [op.outputs[0].shape.rank]:
        return None
    if op.type in traits.FILTER_GRADIENTS:
        return Labels(inputs, [(None,) * len(sizes.of(op.outputs[0]))], frozenset([0]))
    return Labels(inputs, [batch(op.outputs[0])])


def spatial_dims(op: tf.Operation, sizes: Probed) -> range:
    rank, layout = len(sizes.of(op.outputs[0])), op.node_def.attr["data_format"].s
    if layout.endswith(b"VECT_C"):
        return range(0)
    return range(2, rank) if layout.startswith(b"NC") else range(1, rank - 1)


def padding_before(op: tf.Operation, dim: int) -> int | None:
    """The rows of padding at a dimension's start, or None for "SAME"."""
    padding = op.get_attr("padding")
    if padding == b"EXPLICIT":
        return int(op.get_attr("explicit_paddings")[2 * dim])
    return None if padding == b"SAME" else 0
