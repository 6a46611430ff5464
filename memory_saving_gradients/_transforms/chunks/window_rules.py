"""The windows of each op family, and the sizes that it makes along them.

All here follows from an op's attributes and constants, but for a resizing's ratio. That is read
from the planned sizes, and tested at run time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..._tensorflow import op_types
from .labels import labels_of, slice_slots, static_axes
from .sizes import Sizes
from .spans import ceil_div, maximum, where
from .windows import Indexed, Mirror, Placed, Stencil, Window, from_the_start

Rule = Callable[[tf.Operation, Sizes], Iterable[Window]]
_RULES: dict[str, Rule] = {}
# How many coarse rows to either side a row is mixed with. A cubic one also rescales near an edge.
_MARGINS = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 3}


def windows_of(op: tf.Operation, sizes: Sizes) -> list[Window]:
    found = _RULES[op.type](op, sizes) if op.type in _RULES and sizes.are_sure(op) else ()
    return [w for w in found if all(sizes.value(op.inputs[at]) is not None for at, _ in w.entries)]


def _rule(types: Iterable[str] | str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(types.split() if isinstance(types, str) else types, rule))
        return rule

    return register


def _dims(op: tf.Operation, places: Mapping[int, int]) -> tuple[int | None, ...]:
    return tuple(map(places.get, range(len(op.inputs) + len(op.outputs))))


def _at(op: tf.Operation, dim: int, places: Iterable[int]) -> tuple[int | None, ...]:
    return _dims(op, dict.fromkeys(places, dim))


def _spatial(op: tf.Operation, sizes: Sizes) -> range:
    rank, layout = len(sizes.of(op.outputs[0])), op.node_def.attr["data_format"].s
    if layout.endswith(b"VECT_C"):
        return range(0)
    return range(2, rank) if layout.startswith(b"NC") else range(1, rank - 1)


def _before(op: tf.Operation, dim: int) -> int | None:
    padding = op.get_attr("padding")
    if padding == b"EXPLICIT":
        return int(op.get_attr("explicit_paddings")[2 * dim])
    return None if padding == b"SAME" else 0


@_rule(op_types.ALL_CONVOLUTIONS - {"Conv"})
def _convolution(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    if op.type in op_types.FILTER_GRADIENTS:
        kernel, fine, coarse = op.outputs[0], 0, 2
    else:
        kernel, (fine, coarse) = op.inputs[1], (0, 2) if len(op.inputs) == 2 else (3, 2)
    for dim, width in zip(_spatial(op, sizes), kernel.shape, strict=False):
        if width:
            yield Stencil(
                _at(op, dim, (fine, coarse)),
                fine=frozenset([fine]),
                stride=op.get_attr("strides")[dim],
                extent=(width - 1) * op.get_attr("dilations")[dim] + 1,
                before=_before(op, dim),
            )


@_rule("AvgPool AvgPool3D MaxPool MaxPool3D AvgPoolGrad AvgPool3DGrad MaxPoolGrad MaxPool3DGrad")
def _pooling(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    fine = {1: [0], 2: [2], 3: [0, 3]}[len(op.inputs)]
    for dim in _spatial(op, sizes):
        yield Stencil(
            _at(op, dim, (*op_types.BATCHED[op.type], len(op.inputs))),
            fine=frozenset(fine),
            stride=op.get_attr("strides")[dim],
            extent=op.get_attr("ksize")[dim],
            before=_before(op, dim),
            is_twice=len(op.inputs) > 1,
        )


@_rule([name + end for name in _MARGINS for end in ("", "Grad")])
def _resizing(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    margin, places = _MARGINS[op.type.removesuffix("Grad")], (*op_types.BATCHED[op.type], 2)
    for dim in () if op.get_attr("align_corners") else (1, 2):
        given, made = (sizes.of(tensor)[dim][0] for tensor in (op.inputs[0], op.outputs[0]))
        stride, rest = divmod(max(given, made), max(min(given, made), 1))
        # The kernels scale an index by a float32, which for some ratios falls short of a row.
        if stride and not rest and float(np.float32(1 / stride)) * stride >= 1:
            yield Stencil(
                _at(op, dim, places),
                fine=frozenset(places[:1] if given > made else places[1:]),
                stride=stride,
                extent=(1 + 2 * margin) * stride,
                before=margin * stride,
                is_exact=True,
            )


@_rule("DepthToSpace SpaceToDepth")
def _shuffle(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    block, fine = op.get_attr("block_size"), frozenset([int(op.type == "DepthToSpace")])
    for dim in _spatial(op, sizes):
        yield Stencil(_at(op, dim, (0, 1)), fine=fine, stride=block, extent=block)


@_rule("BatchToSpaceND SpaceToBatchND")
def _blocks(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    """A dilated convolution runs between these two, where its kernel has no dilation."""
    blocks, fine = tf.get_static_value(op.inputs[1]), 0 if op.type.startswith("Space") else 3
    for at, block in enumerate([] if blocks is None else blocks.tolist()):
        yield Stencil(_at(op, at + 1, (0, 3)), ((2, 2 * at),), frozenset([fine]), block, block)


@_rule("MirrorPad MirrorPadGrad")
def _mirror(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    fine = frozenset([0 if op.type == "MirrorPad" else 2])
    for dim in range(len(sizes.of(op.inputs[0]))):
        yield Mirror(_at(op, dim, (0, 2)), ((1, 2 * dim),), fine)


@_rule("Pad PadV2 Slice")
def _pad_or_slice(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    made, is_slice = len(op.inputs), op.type == "Slice"
    for dim in range(len(sizes.of(op.inputs[0]))):
        entry = 1, dim if is_slice else 2 * dim
        yield Placed(_at(op, dim, (0, made)), (entry,), whole=0 if is_slice else made)


@_rule("ConcatV2 Split SplitV")
def _joined_or_split(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    rank, count = len(sizes.of(op.outputs[0])), len(op.inputs)
    if op.type == "ConcatV2":
        whole, parts = count, range(count - 1)
    else:
        whole, parts = int(op.type == "Split"), range(count, count + len(op.outputs))
    for dim in static_axes(op.inputs[0 if op.type == "Split" else -1], rank) or ():
        yield Placed(_at(op, dim, (whole, *parts)), whole=whole)


@_rule("StridedSlice StridedSliceGrad")
def _strided(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    whole, strides = 5 if op.type.endswith("Grad") else 0, tf.get_static_value(op.inputs[3])
    labels = labels_of(op, sizes)
    is_alone = (
        labels is not None and sum(r.count(None) for r in (*labels.inputs, *labels.outputs)) == 2
    )
    for slot, dim, own in slice_slots(op, sizes):
        if slot is not None and dim is not None and own is not None and strides[slot] > 0:
            entries = () if op.get_attr("begin_mask") >> slot & 1 else ((1, slot),)
            dims = _dims(op, {whole: dim, 4: own})
            yield Placed(dims, entries, whole, int(strides[slot]), slot, is_alone)


@_rule("GatherNd GatherV2 ScatterNd UnsortedSegmentSum")
def _indexed(op: tf.Operation, sizes: Sizes) -> Iterator[Window]:
    dims: Iterable[int] = [0]
    if op.type == "GatherV2":
        axes = static_axes(op.inputs[2], len(sizes.of(op.inputs[0])))
        dims = () if op.get_attr("batch_dims") else axes or ()
    elif op.type.endswith("Nd"):
        dims = range(op.inputs[op.type == "GatherNd"].shape[-1] or 0)
    for dim in dims if op.outputs[0].dtype.is_floating else ():
        yield Indexed(_at(op, dim, [0 if op.type.startswith("Gather") else 3]))


def made_length(
    tensor: tf.Tensor,
    window: Window,
    given: Mapping[int, Any],
    values: Callable[..., Sequence[Any]],
) -> tuple[Any, ...]:
    """A formula and its arguments, from the inputs' lengths and the `values` of other inputs."""
    op, made = tensor.op, len(tensor.op.inputs) + tensor.value_index
    dim, first = window.dims[made], next(iter(given.values()), None)
    assert dim is not None
    if op.type in ("ResizeBicubicGrad", "ResizeBilinearGrad", *op_types.POOLING_GRADIENTS):
        return _total, given[op.type.startswith("Resize")]
    if op.type.startswith("Resize"):
        return _total, values(1)[dim - 1]
    if op.type == "UnsortedSegmentSum":
        return _total, values(2)[0]
    if op.type == "ConcatV2":
        return _total, *given.values()
    if op.type == "Split":
        return _passes, first, len(op.outputs), len(op.outputs)
    if op.type == "SplitV":
        return _piece, first, tensor.value_index, *values(1)
    if isinstance(window, Placed):
        is_open = op.get_attr("end_mask") >> window.slot & 1
        begin = values(1)[window.slot] if window.entries else 0
        return _sliced, first, begin, first if is_open else values(2)[window.slot], window.stride
    assert isinstance(window, Stencil)
    pads = [values(at)[index + side] for at, index in window.entries for side in (0, 1)]
    if made in window.fine:
        return _spread, first, window.stride, *pads
    if window.before is None:
        return (_total, first) if window.stride == 1 else (_passes, first, 1, window.stride)
    if op.node_def.attr["padding"].s == b"EXPLICIT":
        pads = op.get_attr("explicit_paddings")[2 * dim : 2 * dim + 2]
    return _passes, first, window.extent, window.stride, *pads


def _total(*lengths: Any) -> Any:
    return sum(lengths[1:], lengths[0])


def _passes(length: Any, extent: int, stride: int, *pads: Any) -> Any:
    return maximum((_total(length, *pads) - extent) // stride + 1, 0)


def _spread(length: Any, stride: int, *crops: Any) -> Any:
    return length * stride - sum(crops)


def _piece(length: Any, at: int, *sizes: Any) -> Any:
    """One size may be -1, and takes what the others leave."""
    return where(sizes[at] < 0, length - _total(*sizes) + sizes[at], sizes[at])


def _sliced(length: Any, begin: Any, end: Any, stride: int) -> Any:
    return maximum(ceil_div(from_the_start(end, length) - from_the_start(begin, length), stride), 0)
