"""The rows of a tensor that each tile covers, and arithmetic on them.

A number here is an int or a scalar of int32, and a vector has an entry for each tile. Where the
sizes are fixed, all is worked out in NumPy, and so the same code prices a loop and builds it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import tensorflow as tf

# No chunk has more entries, and no axis more rows or turns. Many kernels count in int32, as a
# softmax does, and so does a loop. Half of that range leaves room for sums, halos and open sizes.
MOST_ENTRIES = 2**30


@dataclass(frozen=True, eq=False)
class Span:
    start: Any
    stop: Any
    size: Any = None
    """Set if every tile has so many rows. XLA needs that, and cuDNN then tunes a kernel once."""

    @classmethod
    def sized(cls, start: Any, size: Any) -> "Span":
        return cls(start, start + size, size)


def is_open(number: Any) -> bool:
    """Whether it is known only at run time."""
    return not isinstance(number, int | np.ndarray | np.generic)


def _either(fixed: Callable[..., Any], open_: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*parts: Any) -> Any:
        if any(map(is_open, parts)):
            return open_(*parts)
        result = fixed(*parts)
        return result.astype(np.int32) if np.ndim(result) else int(result)

    return apply


maximum, minimum = _either(np.maximum, tf.maximum), _either(np.minimum, tf.minimum)
largest, least = _either(np.max, tf.reduce_max), _either(np.min, tf.reduce_min)
where, count_to = _either(np.where, tf.where), _either(np.arange, tf.range)
_narrowed = _either(np.asarray, lambda number: tf.cast(number, tf.int32))


def _widened(number: Any) -> Any:
    return tf.cast(number, tf.int64) if is_open(number) else np.asarray(number, np.int64)


def clipped(value: Any, low: Any, high: Any) -> Any:
    return maximum(minimum(value, high), low)


def ceil_div(whole: Any, part: Any) -> Any:
    return (whole + part - 1) // part


def times(factor: Any, number: Any) -> Any:
    """The product, with no op for a factor of 1."""
    return number if is_same(factor, 1) else factor * number


def is_same(first: Any, second: Any) -> bool:
    """Whether that is known before the step runs."""
    if first is second or is_open(first) or is_open(second):
        return first is second
    return bool(np.array_equal(first, second))


def are_same(first: Span, second: Span) -> bool:
    return first is second or (
        is_same(first.start, second.start) and is_same(first.stop, second.stop)
    )


def shares(length: Any, tiles: Any) -> Span:
    """The rows that each tile owns. Each row has one owner, and shares differ by a row at most."""
    steps, length, tiles = map(_widened, (count_to(tiles + 1), length, tiles))
    ends = _narrowed(steps * length // tiles)
    return Span(ends[:-1], ends[1:])


def hull(spans: Sequence[Span]) -> Span:
    if all(are_same(span, spans[0]) for span in spans):
        return spans[0]
    starts, stops = zip(*((span.start, span.stop) for span in spans), strict=True)
    return Span(reduce(minimum, starts), reduce(maximum, stops))


def evened(span: Span, length: Any) -> Span:
    """Widened to one size, within the tensor."""
    if span.size is not None:
        return span
    size = largest(span.stop - span.start)
    return Span.sized(minimum(span.start, length - size), size)
