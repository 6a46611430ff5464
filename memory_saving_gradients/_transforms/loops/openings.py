"""The ways to open a loop or a conditional, and what each would keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from ..._analysis import bodies, contents
from ..._analysis.shapes import Shapes
from ..._analysis.spacing import EACH, Spacing
from ..._analysis.trips import most_trips, trips
from ..._target import Target
from .pairs import Pair, Replay


@dataclass(frozen=True)
class Opening:
    pair: Pair
    replays: Sequence[Replay]
    spacing: Spacing
    saved: int
    """The bytes that no longer wait for the backward pass."""
    scratch: int
    """What the gradient op holds while it runs."""
    seconds: float
    share: float | None = None
    """If the replayed body gets a plan of its own, the share of its peak that this aims for."""

    @property
    def reads(self) -> list[tf.Tensor]:
        """The forward op's inputs that the gradient op will need."""
        pair = self.pair
        return [
            pair.outer(index)
            for replay in self.replays
            for index in replay.inputs
            if not pair.is_loop or contents.is_invariant(replay.body, index)
        ]


def each_step(pair: Pair, shapes: Shapes) -> Opening:
    replays, count = pair.replays(), trips(pair.forward, shapes)
    sizes = [_Iteration.of(pair, replay, shapes) for replay in replays]
    return Opening(
        pair,
        replays,
        EACH,
        count * max(size.freed - size.carry - size.records for size in sizes),
        max(size.freed for size in sizes),
        bodies.seconds(pair.forward, shapes, Target.of(pair.forward.graph)),
    )


def leanest(pair: Pair, shapes: Shapes) -> Opening:
    """Both ways cost one more forward pass, so the one that needs less memory is better."""
    single = each_step(pair, shapes)
    if not pair.is_loop:
        return single
    replays, count = pair.replays(is_chained=True), trips(pair.forward, shapes)
    size = _Iteration.of(pair, replays[0], shapes)
    # The kept carries and one segment's tensors are least in sum where they are equal.
    ratio = max(size.carry, 1) / max(size.freed, 1)
    if most_trips(pair.forward, Shapes([], {}, 1)) is None:
        spacing = Spacing(density=math.sqrt(2 / ratio))
    else:
        spacing = Spacing(max(round(math.sqrt(count * ratio)), 1))
    saved = count * (size.freed - size.records) - spacing.kept(count) * size.carry
    scratch = spacing.longest(count) * size.freed
    if spacing == EACH or saved - scratch <= single.saved - single.scratch:
        return single
    return Opening(pair, replays, spacing, saved, scratch, single.seconds)


@dataclass(frozen=True)
class _Iteration:
    """The bytes that one iteration frees if it is replayed, carries, and must record."""

    freed: int
    carry: int
    records: int

    @classmethod
    def of(cls, pair: Pair, replay: Replay, shapes: Shapes) -> "_Iteration":
        body = replay.body
        inner = shapes.inside(pair.forward, body)
        varying = [i for i in replay.inputs if pair.is_loop and not contents.is_invariant(body, i)]
        wanted = bodies.as_made(pair.forward, body, replay.wanted.values())
        return cls(
            bodies.distinct_bytes(wanted, inner),
            sum(inner.bytes(body.inputs[index]) for index in varying),
            bodies.distinct_bytes(replay.records, inner),
        )
