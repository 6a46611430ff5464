"""How the rows that a tile makes follow from other rows of an op's operands.

An op's *places* are its inputs and then its outputs. Told which rows are needed at one place, a
window gives a *frame* for each place: the rows that the op is given there, or that it makes. This
is Halide's bounds inference (Ragan-Kelley et al., 2013), along one axis.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import tensorflow as tf

from .spans import Span, ceil_div, clipped, evened, hull, least, maximum, minimum, where

Frames = dict[int, Span]
Lengths = Mapping[int, Any]


@dataclass(frozen=True)
class Window:
    dims: tuple[int | None, ...]
    """The dimension that has the axis, at each place."""
    entries: tuple[tuple[int, int], ...] = ()
    """The run-time numbers that it depends on, each as an input and a flat index into that."""

    def frames(self, needs: Frames, lengths: Lengths, numbers: Sequence[Any]) -> Frames:
        raise NotImplementedError


@dataclass(frozen=True)
class Stencil(Window):
    """Row `j` of the coarse side touches `extent` fine rows, from `j * stride - before` on.

    The op runs as it stands, on tensors that have lost whole strides at either end. So its own
    padding is right at a true edge. At a false one it spoils only rows that are cropped after.

    Take a convolution of width 3 over 100 rows. For rows 40 to 50 of its result, it is given rows
    39 to 51, and makes as many. For rows 0 to 10 it is given 0 to 12, to keep that size.
    """

    fine: frozenset[int] = frozenset()
    """The places of a convolution's image, or of the larger side of a resizing."""
    stride: int | None = 1
    """None is the ratio of the two lengths."""
    extent: int = 1
    before: int | None = 0
    """None is "SAME" padding. If there are `entries`, the first gives it instead."""
    is_exact: bool = False
    """Whether it holds only if the fine length is the coarse one times the stride."""
    is_twice: bool = False
    """Whether making fine rows works the coarse ones out again, as a pooling's gradient does."""

    def sides(self, lengths: Lengths) -> tuple[Any, Any]:
        """The fine length and the coarse one."""
        by_side = {at in self.fine: length for at, length in lengths.items()}
        return by_side[True], by_side[False]

    def frames(self, needs: Frames, lengths: Lengths, numbers: Sequence[Any]) -> Frames:
        ((at, need),), (fine, coarse) = needs.items(), self.sides(lengths)
        stride = self.stride or maximum(fine // maximum(coarse, 1), 1)
        before, extent, fewest = self._reach(at in self.fine, fine, coarse, stride, numbers)
        first, last = need.start, need.stop
        if at in self.fine:
            first = ceil_div(first + before - extent + 1, stride)
            last = (last - 1 + before) // stride + 1
        front, back = first, coarse - last
        if at in self.fine:
            front = minimum(front, need.start // stride)
            back = minimum(back, (fine - need.stop) // stride)
        if at not in self.fine or self.is_twice:
            front = minimum(front, first - ceil_div(before, stride))
            back = minimum(back, (fine - ((last - 1) * stride - before + extent)) // stride)
        front, back = maximum(front, 0), maximum(back, 0)
        lost = clipped(least(front + back), 0, minimum(coarse - 1, (fine - fewest) // stride))
        front = minimum(front, lost)
        spans = Span.sized(front, coarse - lost), Span.sized(front * stride, fine - lost * stride)
        return {place: spans[place in self.fine] for place in lengths}

    def _reach(
        self, makes_fine: bool, fine: Any, coarse: Any, stride: Any, numbers: Sequence[Any]
    ) -> tuple[Any, Any, Any]:
        """`before`, `extent`, and the fewest fine rows that the op may be given."""
        extent = self.extent if self.stride else stride
        if self.before is None:
            return maximum((coarse - 1) * stride + extent - fine, 0) // 2, extent, 1
        return numbers[0] if numbers else self.before, extent, 1


@dataclass(frozen=True)
class Mirror(Stencil):
    """The padded side is the coarse one."""

    def _reach(
        self, makes_fine: bool, fine: Any, coarse: Any, stride: Any, numbers: Sequence[Any]
    ) -> tuple[Any, Any, Any]:
        front, back = numbers[0], coarse - fine - numbers[0]
        fewest = maximum(front, back) + 1
        if not makes_fine:
            return front, 1, fewest
        # At a false edge, the gradient would fold real rows back onto their neighbours.
        return front + 2 * back + 1, 2 * (front + back) + 3, fewest


@dataclass(frozen=True)
class Placed(Window):
    """Parts that lie along one longer tensor. Row `j` of a part is at `offset + j * stride`.

    One part has its offset in `entries`, or else starts at 0. Several follow each other.
    """

    whole: int = 0
    """The longer tensor's place."""
    stride: int = 1
    slot: int = 0
    """Where the axis is among a strided slice's bounds."""
    is_alone: bool = False
    """Whether such a slice leaves all other dimensions as they are."""

    def offsets(self, lengths: Lengths, numbers: Sequence[Any]) -> dict[int, Any]:
        parts = [at for at in lengths if at != self.whole]
        first = from_the_start(numbers[0], lengths[self.whole]) if numbers else 0
        ends = accumulate((lengths[at] for at in parts), initial=first)
        return dict(zip(parts, ends, strict=False))

    def frames(self, needs: Frames, lengths: Lengths, numbers: Sequence[Any]) -> Frames:
        frames = {at: evened(need, lengths[at]) for at, need in needs.items()}
        offsets, stride = self.offsets(lengths, numbers), self.stride
        if (whole := frames.get(self.whole)) is None:
            spans = [
                Span.sized(
                    offsets[at] + own.start * stride, maximum((own.size - 1) * stride + 1, 0)
                )
                for at, own in frames.items()
            ]
            return frames | {self.whole: evened(hull(spans), lengths[self.whole])}
        for at, offset in offsets.items():
            size = minimum(ceil_div(whole.size, stride), lengths[at])
            start = clipped(ceil_div(whole.start - offset, stride), 0, lengths[at] - size)
            frames[at] = Span.sized(start, size)
        return frames


@dataclass(frozen=True)
class Indexed(Window):
    """A gather from the rows, or a scatter into them. Each tile looks through all the indices."""

    may_merge: bool = False
    """Whether the dimension may be several runs of the axis."""

    def frames(self, needs: Frames, lengths: Lengths, numbers: Sequence[Any]) -> Frames:
        return {at: evened(need, lengths[at]) for at, need in needs.items()}


def from_the_start(index: Any, length: Any) -> Any:
    """A slice's bound, which counts from the end if it is negative."""
    return clipped(where(index < 0, index + length, index), 0, length)


def dims_at(op: tf.Operation, places: Mapping[int, int]) -> tuple[int | None, ...]:
    """A window's `dims`, from the places that have the axis."""
    return tuple(map(places.get, range(len(op.inputs) + len(op.outputs))))


def dim_at(op: tf.Operation, dim: int, places: Iterable[int]) -> tuple[int | None, ...]:
    """A window's `dims`, where these places all have the axis in one dimension."""
    return dims_at(op, dict.fromkeys(places, dim))
