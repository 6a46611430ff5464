"""What a rule may ask about the tensors of the op that it is given."""

from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from .symbols import Dim, Symbols

Shape = tuple[int, ...]
# One dimension's size at the planned shapes, and then at other shapes if any is open.
Size = tuple[int, ...]
Dims = Sequence[Dim]


class Planned(Protocol):
    """The shapes that a plan is made for. A cost may rest on them, and a result may not."""

    def of(self, tensor: tf.Tensor) -> Shape: ...

    def elements(self, tensor: tf.Tensor) -> int: ...

    def bytes(self, tensor: tf.Tensor) -> int: ...

    def value(self, tensor: tf.Tensor) -> Any: ...


class Probed(Protocol):
    """The planned shapes beside a second set, by which two sizes that only happen to agree part."""

    one: Size

    def of(self, tensor: tf.Tensor) -> tuple[Size, ...]: ...


class Exact(Protocol):
    """The shapes at run time, as numbers or symbols. They hold for all that the ops accept."""

    symbols: Symbols

    def of(self, tensor: tf.Tensor) -> Dims: ...

    def values(self, tensor: tf.Tensor, count: int) -> Dims: ...

    def integers(self, tensor: tf.Tensor) -> Dims: ...
