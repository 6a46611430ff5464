"""A rule for each op family, which labels dimensions as an einsum does.

Dimensions with one label run in step if their sizes are equal, which `guard` sees to. So a rule may
guess at that from the planned sizes, if it says so: `whole_shapes` then needs the op's formula. All
else in a rule must follow from the op's attributes, ranks and constants. An op without a rule ends
a region, which is always safe.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import tensorflow as tf

from ..._tensorflow import graphs, op_types
from .sizes import Size, Sizes

Row = tuple[Hashable | None, ...]
Rule = Callable[[tf.Operation, Sizes], "Labels | None"]


@dataclass(frozen=True)
class Labels:
    inputs: Sequence[Row]
    """A label for each dimension, or None. Inputs that are left out are read whole."""
    outputs: Sequence[Row]
    summed: frozenset[Hashable] = frozenset()
    """Labels that the outputs lack, and whose chunks' results add up."""
    mixed: frozenset[Hashable] = field(default_factory=frozenset)
    """Labels along which the op mixes entries, as a softmax does along its last."""
    guessed: frozenset[Hashable] = frozenset()
    """Labels that hold at the planned sizes, and perhaps at no others. No size follows from one."""


_RULES: dict[str, Rule] = {}


def labels_of(op: tf.Operation, sizes: Sizes) -> Labels | None:
    """With a row for every input."""
    rule = _RULES.get(op.type)
    labels = rule(op, sizes) if rule and sizes.are_sure(op) else None
    if labels is None:
        return None
    rows = [
        *zip(labels.inputs, op.inputs, strict=False),
        *zip(labels.outputs, op.outputs, strict=True),
    ]
    if any(len(row) != len(sizes.of(tensor)) for row, tensor in rows if row):
        return None
    dims = [pair for row, t in rows for pair in zip(row, sizes.of(t), strict=False)]
    full: dict[Hashable, Size] = {label: size for label, size in dims if size != sizes.one}
    if any(label is not None and size not in (full.get(label), sizes.one) for label, size in dims):
        return None
    return replace(labels, inputs=[*labels.inputs, *[()] * (len(op.inputs) - len(labels.inputs))])


def _rule(types: Iterable[str] | str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(types.split() if isinstance(types, str) else types, rule))
        return rule

    return register


def _from_right(tensor: tf.Tensor, sizes: Sizes) -> Row:
    return tuple(range(-len(sizes.of(tensor)), 0))


def _from_left(tensor: tf.Tensor, sizes: Sizes) -> Row:
    return tuple(range(len(sizes.of(tensor))))


def static_axes(tensor: tf.Tensor, rank: int) -> list[int] | None:
    value = tf.get_static_value(tensor)
    value = graphs.evaluate(tensor) if value is None else value
    return None if value is None or not rank else [int(axis) % rank for axis in value.reshape(-1)]


def _without(row: Row, axes: Iterable[int]) -> Row:
    return tuple(label for at, label in enumerate(row) if at not in set(axes))


def _is_channels_last(op: tf.Operation) -> bool:
    return bool(op.get_attr("data_format").endswith(b"C"))


@_rule(op_types.ELEMENTWISE)
def _elementwise(op: tf.Operation, sizes: Sizes) -> Labels | None:
    if op.type == "BiasAdd" and not _is_channels_last(op):
        image = _from_left(op.inputs[0], sizes)
        return Labels([image, (1,)], [image])
    if op.type == "Bitcast" and op.inputs[0].dtype.size != op.outputs[0].dtype.size:
        return None
    # The older select broadcasts a vector of conditions along the first axis.
    is_first = op.type == "Select" and len(sizes.of(op.inputs[0])) == 1
    row = _from_left if is_first else _from_right
    return Labels([row(t, sizes) for t in op.inputs], [row(op.outputs[0], sizes)])


@_rule("BroadcastTo")
def _broadcast(op: tf.Operation, sizes: Sizes) -> Labels:
    return Labels([_from_right(op.inputs[0], sizes)], [_from_right(op.outputs[0], sizes)])


@_rule("Fill StatelessRandomUniformV2")
def _made_from_a_shape(op: tf.Operation, sizes: Sizes) -> Labels:
    return Labels([], [_from_left(op.outputs[0], sizes)])


@_rule("BiasAddGrad")
def _bias_gradient(op: tf.Operation, sizes: Sizes) -> Labels:
    row = _from_left(op.inputs[0], sizes)
    channels = row[-1:] if _is_channels_last(op) else (1,)
    return Labels([row], [channels], frozenset(row) - set(channels))


@_rule(op_types.MATMULS - {"SparseMatMul"})
def _matrix_product(op: tf.Operation, sizes: Sizes) -> Labels:
    flags = ("adj_x", "adj_y") if op.type.startswith("Batch") else ("transpose_a", "transpose_b")
    rows = [
        (*_from_right(tensor, sizes)[:-2], *(last[::-1] if op.get_attr(flag) else last))
        for tensor, flag, last in zip(op.inputs, flags, ("ik", "kj"), strict=True)
    ]
    return Labels(rows, [(*_from_right(op.outputs[0], sizes)[:-2], *"ij")], frozenset("k"))


@_rule("Einsum")
def _einsum(op: tf.Operation, sizes: Sizes) -> Labels | None:
    given, _, result = op.get_attr("equation").decode().partition("->")
    rows: list[Row] = []
    for letters, tensor in zip((*given.split(","), result), (*op.inputs, *op.outputs), strict=True):
        before, _, after = letters.partition("...")
        rows.append((*before, *range(len(before + after) - len(sizes.of(tensor)), 0), *after))
    if any(len(set(row)) < len(row) for row in rows):
        return None
    return Labels(rows[:-1], rows[-1:], frozenset().union(*rows[:-1]) - set(rows[-1]))


@_rule("Transpose")
def _transpose(op: tf.Operation, sizes: Sizes) -> Labels | None:
    row = _from_left(op.inputs[0], sizes)
    order = static_axes(op.inputs[1], len(row))
    return None if order is None else Labels([row], [tuple(order)])


@_rule(op_types.ALL_REDUCTIONS)
def _reduction(op: tf.Operation, sizes: Sizes) -> Labels | None:
    row = _from_left(op.inputs[0], sizes)
    axes, is_kept = static_axes(op.inputs[1], len(row)), len(sizes.of(op.outputs[0])) == len(row)
    # A mean of integers is rounded, so those of its chunks do not add up to it.
    adds_up = op.type == "Sum" or (op.type == "Mean" and not op.outputs[0].dtype.is_integer)
    if axes is None:
        # The gradient of a broadcast finds its axes at run time. What it sums has size 1 after.
        return Labels([row], [row], frozenset(row if adds_up else ())) if is_kept else None
    result = tuple(None if at in axes else at for at in row) if is_kept else _without(row, axes)
    return Labels([row], [result], frozenset(axes if adds_up else ()))


@_rule("LogSoftmax Softmax")
def _softmax(op: tf.Operation, sizes: Sizes) -> Labels:
    row = _from_right(op.inputs[0], sizes)
    return Labels([row], [row], mixed=frozenset([-1]))


@_rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: tf.Operation, sizes: Sizes) -> Labels:
    labels = (-2,) if op.type.startswith("Sparse") else _from_right(op.inputs[1], sizes)
    rows = [_from_right(op.inputs[0], sizes), labels]
    return Labels(rows, [(-2,), (-2, -1)], mixed=frozenset([-1]))


@_rule("InTopKV2")
def _is_in_top(op: tf.Operation, sizes: Sizes) -> Labels:
    return Labels([(0, None), (0,)], [(0,)])


@_rule("TopKV2")
def _top(op: tf.Operation, sizes: Sizes) -> Labels:
    row = (*_from_left(op.inputs[0], sizes)[:-1], None)
    return Labels([row], [row, row])


@_rule("Cumprod Cumsum ReverseV2")
def _along_axes(op: tf.Operation, sizes: Sizes) -> Labels | None:
    row = _from_left(op.inputs[0], sizes)
    axes = static_axes(op.inputs[1], len(row))
    if axes is None:
        return None
    return Labels([row], [row], mixed=frozenset(() if counted_value(op) is not None else axes))


def counted_value(op: tf.Operation) -> tf.Tensor | None:
    """The one value that a running sum counts up in, as Keras's causal mask does."""
    if op.type != "Cumsum" or op.get_attr("reverse") or not op.outputs[0].dtype.is_integer:
        return None
    source = op.inputs[0].op
    return (
        source.inputs[1]
        if source.type == "Fill"
        else source.outputs[0]
        if source.type == "OnesLike"
        else None
    )


@_rule("MatrixBandPart")
def _matrices(op: tf.Operation, sizes: Sizes) -> Labels:
    """A chunk of a matrix's rows or columns is masked by their places in the whole."""
    row = _from_right(op.inputs[0], sizes)
    return Labels([row], [row])


@_rule(op_types.PADS | {"MirrorPadGrad", "Slice", "Tile"})
def _resized(op: tf.Operation, sizes: Sizes) -> Labels:
    """A dimension that keeps its size is left alone. Tiling one of size 1 broadcasts it."""
    pairs = zip(sizes.of(op.inputs[0]), sizes.of(op.outputs[0]), strict=True)
    row = tuple(
        at if old == new or (op.type == "Tile" and old == sizes.one) else None
        for at, (old, new) in enumerate(pairs)
    )
    known = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    guessed = (at for at, pair in enumerate(known) if None in pair)
    return Labels([row], [row], guessed=frozenset(guessed))


@_rule("ConcatV2 Split SplitV")
def _joined_or_split(op: tf.Operation, sizes: Sizes) -> Labels | None:
    rank = len(sizes.of(op.outputs[0]))
    axis = static_axes(op.inputs[0 if op.type == "Split" else -1], rank)
    if axis is None:
        return None
    row = tuple(None if at in axis else at for at in range(rank))
    count = len(op.inputs) - 1 if op.type == "ConcatV2" else 1
    return Labels([(), row] if op.type == "Split" else [row] * count, [row] * len(op.outputs))


@_rule("Pack Unpack OneHot")
def _one_more_dimension(op: tf.Operation, sizes: Sizes) -> Labels:
    is_unpack = op.type == "Unpack"
    short = _from_left(op.outputs[0] if is_unpack else op.inputs[0], sizes)
    axis = op.get_attr("axis") % (len(short) + 1)
    long = (*short[:axis], None, *short[axis:])
    if is_unpack:
        return Labels([long], [short] * len(op.outputs))
    return Labels([short] * (len(op.inputs) if op.type == "Pack" else 1), [long])


@_rule("StridedSlice StridedSliceGrad")
def _strided(op: tf.Operation, sizes: Sizes) -> Labels | None:
    """A dimension that is taken with a bare colon or an ellipsis is left alone."""
    if not (slots := slice_slots(op, sizes)):
        return None
    strides, bare = tf.get_static_value(op.inputs[3]), op.get_attr("begin_mask")
    bare &= op.get_attr("end_mask") & ~op.get_attr("shrink_axis_mask")
    labels = [
        dim if at is None or (bare >> at & 1 and strides[at] == 1) else None for at, dim, _ in slots
    ]
    whole, part = (
        tuple(label for label, slot in zip(labels, slots, strict=True) if slot[side] is not None)
        for side in (1, 2)
    )
    return (
        Labels([(), (), (), (), part], [whole])
        if op.type.endswith("Grad")
        else Labels([whole], [part])
    )


def slice_slots(op: tf.Operation, sizes: Sizes) -> list[tuple[int | None, int | None, int | None]]:
    """Each index among a strided slice's bounds, with its dimensions in the whole and in the part.

    The bounds of a dimension that an ellipsis skips are None, and so is one that a side lacks.
    """
    rank = len(sizes.of(op.outputs[0] if op.type.endswith("Grad") else op.inputs[0]))
    if (strides := tf.get_static_value(op.inputs[3])) is None:
        return []
    ellipsis, new, shrink = (
        op.get_attr(f"{n}_mask") for n in ("ellipsis", "new_axis", "shrink_axis")
    )
    slots: list[int | None] = []
    skipped = [None] * (rank - sum(not (new | ellipsis) >> at & 1 for at in range(len(strides))))
    for at in range(len(strides)):
        slots += skipped if ellipsis >> at & 1 else [at]
    slots += [] if ellipsis else skipped
    whole, part = itertools.count(), itertools.count()
    return [
        (
            at,
            None if at is not None and new >> at & 1 else next(whole),
            None if at is not None and (shrink & ~new) >> at & 1 else next(part),
        )
        for at in slots
    ]


@_rule("GatherV2")
def _gather(op: tf.Operation, sizes: Sizes) -> Labels | None:
    table, shared = _from_left(op.inputs[0], sizes), op.get_attr("batch_dims")
    axes = static_axes(op.inputs[2], len(table))
    if axes is None or shared < 0:
        return None
    (axis,), own = axes, _from_right(op.inputs[1], sizes)[shared:]
    rows = (*table[:axis], None, *table[axis + 1 :]), (*table[:shared], *own)
    return Labels(rows, [(*table[:axis], *own, *table[axis + 1 :])])


@_rule("GatherNd ScatterNd")
def _by_coordinates(op: tf.Operation, sizes: Sizes) -> Labels | None:
    is_gather = op.type == "GatherNd"
    indices, table = (op.inputs[1], op.inputs[0]) if is_gather else (op.inputs[0], op.outputs[0])
    if (
        not indices.shape.rank
        or indices.shape.rank < 2 - is_gather
        or not (depth := indices.shape[-1])
    ):
        return None
    own, rest = _from_right(indices, sizes)[:-1], _from_left(table, sizes)[depth:]
    rows = (*[None] * depth, *rest), (*own, None), (*own, *rest)
    return Labels(rows[:2], rows[2:]) if is_gather else Labels(rows[1:], rows[:1], frozenset(own))


@_rule("BatchToSpaceND SpaceToBatchND")
def _blocks(op: tf.Operation, sizes: Sizes) -> Labels | None:
    if (count := op.inputs[1].shape.num_elements()) is None:
        return None
    row = (*[None] * (count + 1), *_from_left(op.inputs[0], sizes)[count + 1 :])
    return Labels([row], [row])


@_rule("UnsortedSegmentSum")
def _segment_sum(op: tf.Operation, sizes: Sizes) -> Labels:
    data, ids = (_from_left(tensor, sizes) for tensor in op.inputs[:2])
    return Labels([data, ids], [(None, *data[len(ids) :])], frozenset(ids))


@_rule(op_types.BATCHED)
def _images(op: tf.Operation, sizes: Sizes) -> Labels | None:
    def batch(tensor: tf.Tensor) -> Row:
        return (0, *[None] * (len(sizes.of(tensor)) - 1))

    inputs = [batch(t) if at in op_types.BATCHED[op.type] else () for at, t in enumerate(op.inputs)]
    at = op_types.SHAPED_BY.get(op.type)
    # A transposed convolution may be given its height and width alone.
    if at is not None and op.inputs[at].shape != [op.outputs[0].shape.rank]:
        return None
    if op.type in op_types.FILTER_GRADIENTS:
        return Labels(inputs, [(None,) * len(sizes.of(op.outputs[0]))], frozenset([0]))
    return Labels(inputs, [batch(op.outputs[0])])
