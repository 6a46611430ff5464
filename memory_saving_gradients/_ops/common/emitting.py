"""One op in one turn of a loop, as the emitter in its record sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from ..._target import Target
from ..._tensorflow.copies import copy_op
from ..._tensorflow.host import on_host
from .windows import Lengths, Placed, Window


class Rows(NamedTuple):
    """The rows of one tensor that this turn has. Each is a number, or a scalar of int32."""

    start: Any
    size: Any


@dataclass(frozen=True)
class Chunk:
    """An op whose inputs have been cut to the rows that it needs."""

    op: tf.Operation
    inputs: list[tf.Tensor]
    target: Target
    dims: tuple[int | None, ...]
    """The dimension that has the axis, for each input and then each output."""
    start: Any
    size: Any
    static: Sequence[tf.TensorShape]
    """What is known of each output's chunk before the step runs."""
    shape: Callable[[], list[Any]]
    """Gives the sizes of the first output's chunk."""
    runs: Callable[[], tuple[Any, Any, Any]]
    """Gives the whole first output as runs of the axis, its length, and the entries in a row."""
    shaped_by: int | None
    holds: Any
    """Whether the sizes fed allow chunks. If not, this is the only one, and has every row."""
    is_placed: bool
    """Whether the axis has one of the `placed` labels."""
    turned: Sequence[bool]
    """Whether each input comes transposed."""
    is_thin: bool
    """Whether a product is quicker with its operands swapped."""
    each_turn: Callable[[tf.Tensor], tf.Tensor] | None
    """In a tile, hides a scalar from Grappler, which would fold a tile of it and hold that."""

    @property
    def dim(self) -> int | None:
        """The first output's dimension that has the axis, or None if its chunks add up."""
        return self.dims[len(self.inputs)]

    def run(self) -> list[tf.Tensor]:
        """Runs the op itself. An input that gives its output's shape gives the chunk's."""
        if self.dim is not None and (at := self.shaped_by) is not None:
            self.inputs[at] = self.shape_like(self.inputs[at])
        pairs = zip(self.static, self.op.outputs, strict=True)
        return _run(self.op, self.inputs, [tf.TensorSpec(shape, t.dtype) for shape, t in pairs])

    def shape_like(self, operand: tf.Tensor) -> tf.Tensor:
        """The first output's chunk's shape, in the operand's type."""
        sizes = self.shape()
        if operand.dtype == tf.int32:
            return tf.stack(sizes)
        with on_host():
            return tf.cast(tf.stack(sizes), operand.dtype)


@dataclass(frozen=True)
class Tile:
    """An op that moves rows, such as a slice or a gather, with the rows at each of its places."""

    op: tf.Operation
    inputs: list[tf.Tensor]
    window: Window
    rows: Mapping[int, Rows]
    """An output that no one needs has none."""
    lengths: Lengths
    numbers: Sequence[Any]
    """The values of the window's `entries`."""
    owned: tuple[Any, Any] | None
    """For an op whose tiles add up: the start and the end of the rows that count in this one."""
    shape: Callable[[], list[Any]]
    """Gives the sizes of the first output's tile."""

    def run(self) -> tf.Tensor:
        """Runs the op itself on `inputs`, whatever shape that gives."""
        made = self.op.outputs[0]
        return _run(self.op, self.inputs, [tf.TensorSpec([None] * made.shape.rank, made.dtype)])[0]

    @property
    def placed(self) -> Placed:
        assert isinstance(self.window, Placed)
        return self.window

    @property
    def dim(self) -> int:
        """The dimension that has the axis. Under a `Placed` window, that of the longer tensor."""
        at = self.window.whole if isinstance(self.window, Placed) else min(self.lengths)
        dim = self.window.dims[at]
        assert dim is not None
        return dim

    def offsets(self) -> dict[int, Any]:
        return self.placed.offsets(self.lengths, self.numbers)

    def spread(self, packed: tf.Tensor) -> tf.Tensor:
        """The longer tensor's tile, from its parts' tiles end to end and one row of padding."""
        rows, stride, offsets = self.rows, self.placed.stride, self.offsets()
        whole, first = rows[self.placed.whole], 0
        with on_host():
            wanted = tf.range(whole.size) + whole.start
            indices = sum(rows[at].size for at in offsets)
            for at, offset in offsets.items():
                own = (wanted - offset) // stride
                is_there = tf.equal(own * stride + offset, wanted)
                is_there &= (own >= 0) & (own < self.lengths[at])
                indices = tf.where(is_there, own - rows[at].start + first, indices)
                first += rows[at].size
        return tf.gather(packed, indices, axis=self.dim)


def _run(op: tf.Operation, inputs: list[tf.Tensor], like: list[tf.TensorSpec]) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    return list(copy_op(op, inputs, graph, op.name.rpartition("/")[2], like).outputs)


def with_entry(numbers: tf.Tensor, index: int, number: Any) -> tf.Tensor:
    """`numbers` with one flat entry changed."""
    if (fixed := tf.get_static_value(numbers)) is not None and not tf.is_tensor(number):
        fixed = fixed.copy()
        fixed.flat[index] = number
        return tf.constant(fixed)
    shape = tf.shape(numbers)
    with on_host():
        is_there = tf.reshape(tf.equal(tf.range(tf.reduce_prod(shape)), index), shape)
        return tf.where(is_there, tf.cast(number, numbers.dtype), numbers)


def masked(tensor: tf.Tensor, is_kept: tf.Tensor, dim: int, rank: int) -> tf.Tensor:
    """`tensor` with zeros where `is_kept` is false, which has its dimensions from `dim` on."""
    for _ in range(rank - dim - is_kept.shape.rank):
        is_kept = tf.expand_dims(is_kept, -1)
    return tf.where(is_kept, tensor, tf.zeros([], tensor.dtype))
