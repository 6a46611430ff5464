"""Labels for an op's dimensions, as an einsum has them. A matrix product is `ik, kj -> ij`.

Dimensions with one label run in step if their sizes are equal, which a loop proves or tests. So a
rule may guess at that from the planned sizes, if it says so: the record then needs a `shape`. All
else in a rule must follow from the op's attributes, ranks and constants.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from ..._tensorflow import graphs
from .readings import Probed

Row = tuple[Hashable | None, ...]


@dataclass(frozen=True)
class Labels:
    inputs: Sequence[Row]
    """A label for each dimension, or None. Inputs that are left out are read whole."""
    outputs: Sequence[Row]
    summed: frozenset[Hashable] = frozenset()
    """Labels that the outputs lack, and whose chunks' results add up."""
    mixed: frozenset[Hashable] = frozenset()
    """Labels along which the op mixes entries, as a softmax does along its last."""
    guessed: frozenset[Hashable] = frozenset()
    """Labels that hold at the planned sizes, and perhaps at no others. No size follows from one."""
    placed: frozenset[Hashable] = frozenset()
    """Labels along which a chunk's result depends on where the chunk starts."""
    plain: frozenset[Hashable] = frozenset()
    """Labels that take only an axis which no reshape has merged with another."""


def from_right(tensor: tf.Tensor, sizes: Probed) -> Row:
    """Labels that end with -1, as broadcasting lines dimensions up."""
    return tuple(range(-len(sizes.of(tensor)), 0))


def from_left(tensor: tf.Tensor, sizes: Probed) -> Row:
    return tuple(range(len(sizes.of(tensor))))


def without(row: Row, axes: Iterable[int]) -> Row:
    return tuple(label for at, label in enumerate(row) if at not in set(axes))


def static_axes(tensor: tf.Tensor, rank: int) -> list[int] | None:
    """The dimensions that an operand names, counted from 0, if they are known before the run."""
    value = tf.get_static_value(tensor)
    value = graphs.evaluate(tensor) if value is None else value
    return None if value is None or not rank else [int(axis) % rank for axis in value.reshape(-1)]


def where_unchanged(op: tf.Operation, sizes: Probed, may_spread: bool = False) -> Labels:
    """Labels the dimensions that keep their size, and with `may_spread` those of size 1 too."""
    pairs = zip(sizes.of(op.inputs[0]), sizes.of(op.outputs[0]), strict=True)
    row = tuple(
        at if old == new or (may_spread and old == sizes.one) else None
        for at, (old, new) in enumerate(pairs)
    )
    known = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    guessed = frozenset(at for at, pair in enumerate(known) if None in pair)
    return Labels([row], [row], guessed=guessed, plain=frozenset(row if may_spread else ()))
