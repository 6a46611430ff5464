"""The fields of an op's record, and the table of all records.

Every field may be left out. The op then costs its bytes, takes no scratch space, and ends any loop
over chunks, which is always safe.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from ..._target import Target
from . import formulas, traits
from .emitting import Chunk, Tile
from .labels import Labels
from .readings import Exact, Planned, Probed, Shape
from .symbols import Dim, Fact
from .traits import Trait
from .windows import Window

Op: TypeAlias = tf.Operation
# From an output, what is known of its shape, and the planned shapes of its op's inputs.
Guess = Callable[[tf.Tensor, tf.TensorShape, Planned], Shape | None]


class Scratch(NamedTuple):
    """The bytes that a kernel holds only while it runs."""

    size: int = 0
    workspace: int = 0
    """The part that depends on the kernel's inner workings, and so may be off."""


class LoopScratch(NamedTuple):
    """The scratch space of an op that runs on some of its rows."""

    fixed: int
    growing: int
    """The part that shrinks with the chunk, were the chunk whole."""
    copied: int = 0
    """The bytes that each turn writes, however few its rows."""


@dataclass(frozen=True)
class Record:
    # How it runs in chunks and tiles.
    labels: Callable[[Op, Probed], Labels | None] | None = None
    windows: Callable[[Op, Probed], Iterable[Window]] | None = None
    batched: tuple[int, ...] = ()
    """The inputs that are batches of images, if it treats their examples apart."""
    chunk: Callable[[Chunk], Sequence[tf.Tensor]] = Chunk.run
    tile: Callable[[Tile], Sequence[tf.Tensor | None]] | None = None
    """Takes the place of `chunk` along a window whose rows the op cannot find by itself."""
    check: Callable[[Op, int, Exact, Target], Iterable[Fact]] | None = None
    """Raises the op's own error for sizes along a dimension, where its chunks would not."""

    # The shapes of its outputs at run time. What these leave open follows from its labels.
    shaped_by: int | None = None
    """The input that gives the output's shape."""
    shape: Callable[[Op, int, Exact], Sequence[Dim | None]] | None = None
    """Is given the output's rank."""
    length: Callable[[formulas.Along], Dim] = formulas.through_a_stencil
    """The length that it makes along a window."""

    # Its planned shapes, where TensorFlow cannot infer them.
    through_handles: Guess | None = None
    bound: Guess | None = None
    """The largest shape, where that depends on the data."""
    likely: Guess | None = None
    """A shape with the right number of entries in all, spread evenly."""

    # What it costs.
    flops: Callable[[Op, Planned, Target], float] | None = None
    is_view: Callable[[Op, Planned], bool] | None = None
    """For an op whose output shares its input's buffer only at times."""
    scratch: Callable[[Op, Planned, Target], Scratch] | None = None
    """Without XLA. On a GPU it counts only if `gpu_scratch` gives nothing."""
    widened: Callable[[Op], int] | None = None
    """The bytes of an entry in TensorFlow's own CPU kernel, which copies narrower tensors first."""
    gpu_scratch: Callable[[Op, Planned, Target, bool], int] | None = None
    """Is told whether Grappler has the op run with channels first."""
    loop_scratch: Callable[[Op, Planned, Target, bool], LoopScratch] | None = None
    """For TensorFlow's own CPU kernel, if not all of `scratch` shrinks. Is told if in tiles."""

    # What it computes.
    on_numbers: Callable[[Any, Any], Any] | None = None
    """The same function of two Python numbers."""
    value: int | None = None
    pools: str | None = None
    stateless: str | None = None
    """The type that makes a stateful draw's numbers from a seed. With "V2", from a counter."""


RECORDS: dict[str, Record] = {}
_UNKNOWN = Record()


def record_of(op: Op) -> Record:
    return RECORDS.get(op.type, _UNKNOWN)


def describe(types: str, *having: Trait, lacks: Sequence[Trait] = (), **fields: Any) -> None:
    """Gives each of the `types` its one record, and these traits with those that they imply."""
    record, names, pending = Record(**fields), types.split(), list(having)
    assert RECORDS.keys().isdisjoint(names), RECORDS.keys() & names
    RECORDS.update(dict.fromkeys(names, record))
    if record.shaped_by is not None:
        pending.append(traits.SIZED_BY_VALUES)
    for trait in pending:
        if not any(trait is lacking for lacking in lacks):
            trait.update(names)
            pending += trait.implied


def others(pattern: str) -> str:
    """The types in TensorFlow's registry that match, and that have no record yet."""
    names = filter(re.compile(pattern).search, dir(tf.raw_ops))
    return " ".join(name for name in names if name not in RECORDS)


def checks_entries(op: Op) -> bool:
    """Whether the op's kernel may raise an error for the value of one entry."""
    is_dividing = op.type in traits.DIVIDING and op.outputs[0].dtype.is_integer
    return op.type in traits.INDEXING or is_dividing
