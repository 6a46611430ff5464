"""What the searches for chunks and for tiles know of a step, and what a set of loops offers."""

import contextlib
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import tensorflow as tf

from ..._analysis import costs, effects, recomputable
from ..._analysis.buffers import Key, is_view, key
from ..._analysis.extract import Extraction, Reading
from ..._analysis.step import parents_first, walk_back
from ..._ops import traits
from ..._planner.menu import Offer
from ..._planner.problem import Chunks
from ..._report import progress
from ..._tensorflow import functions, graphs
from ..edits import Edits
from ..protocol import Change
from .axes import Rules
from .candidates import like_weights
from .grouping import Grouping, Refusals
from .merging import Chunked, merged, merged_step
from .sizes import Sizes
from .sizing import measure

# Loops end fusions and overlaps that no price shows. So they count as this share of the step.
_UNPRICED = 0.03


class Priced(NamedTuple):
    seconds: float
    """The extra work, without the turns. It is known long before the offers are."""
    offers: Callable[[], Sequence[Offer[Change]]]


def unpriced_seconds(plain: Extraction) -> float:
    return _UNPRICED * sum(op.cost for op in plain.problem.ops)


@dataclass
class Survey:
    reading: Reading
    variants: Callable[[Offer[Change]], Sequence[Offer[Change]]]
    """As `Offers.variants`."""
    taken: Container[tf.Operation]
    """The ops that are in another plan's loops."""
    refusals: Refusals
    swaps: Mapping[Key, tf.Tensor] = field(default_factory=dict)
    """What the reading rests on. They hold only while it is looked at, until an offer is chosen."""

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        edits = Edits()
        try:
            edits.replace_all(self.swaps)
            yield
        finally:
            edits.undo()

    def priced(self, grouping: Grouping | None, allowed: float) -> Priced:
        """The rows are offered so that the loops add at most `allowed` seconds, if they can."""
        if grouping is None:
            return Priced(math.inf, tuple)
        measures = [measure(loop, grouping.rules, self.price) for loop in grouping.loops]
        spared = sum(map(self.price, grouping.gone))
        extra = max(sum(work for _, work in measures) - spared, 0)
        # Where the least efficient chunks take a little too long, larger ones may not.
        tries = [
            [replace(c, rows=_balanced(c.rows * more, c)) for c, _ in measures]
            for more in (1, 2, 4)
        ]
        times = [extra + sum(chunks.seconds(chunks.rows) for chunks in sized) for sized in tries]
        at = next((at for at, seconds in enumerate(times) if seconds <= allowed), 0)

        @cache
        def offers() -> Sequence[Offer[Change]]:
            progress.say(f"weighing {len(grouping.loops)} loops over chunks")
            works = (work for _, work in measures)
            with self.swapped():
                ops = [*map(merged, grouping.loops, tries[at], works)]
                chunked = Chunked(grouping, ops)
                extraction = self.reading.extract(
                    merged_step(self.reading.step, chunked, self.needed)
                )
                seconds = extra + unpriced_seconds(self.reading.plain)
                return self.variants(Change(extraction, (chunked,), self.swaps).offer(seconds))

        return Priced(extra, offers)

    @cached_property
    def needed(self) -> list[tf.Tensor | tf.Operation]:
        step = self.reading.step
        if not functions.is_finished(step.graph):
            return [*step.results]
        # A function's outputs cannot be swapped for a loop's, so their ops must stay outside.
        outputs = step.graph.outputs
        return [*outputs, *(tensor.op for tensor in outputs), *step.graph.control_outputs]

    @cached_property
    def ops(self) -> list[tf.Operation]:
        live = walk_back(n if isinstance(n, tf.Operation) else n.op for n in self.needed)
        return parents_first(sorted(live, key=graphs.creation_index), live)

    @cached_property
    def rules(self) -> Rules:
        step, plain = self.reading.step, self.reading.plain
        # Of the clusters that TensorFlow picks, it is not known which kernel makes a draw.
        is_mixed = step.target.is_clustered and not step.target.is_compiled
        is_philox = all(re.search("/[cg]pu:", device) for device in plain.devices)
        own = {*step.forward, *step.backward}
        # What a whole step leaves out is another phase's.
        barred = {
            op for op in self.ops if op in self.taken or (step.surroundings and op not in own)
        }
        sizes = Sizes(self.ops, self.reading.shapes)
        return Rules(sizes, step.target, is_philox and not is_mixed, barred)

    @cached_property
    def tensors(self) -> list[tf.Tensor]:
        """The step's tensors that the user has not asked to keep, and what is made of them."""
        reading, step = self.reading, self.reading.step
        own = {*step.forward, *step.backward}
        for op in () if step.surroundings else self.ops:
            is_made = any(t.op in own and t.op.type not in traits.SOURCES for t in op.inputs)
            if is_made and not effects.is_stateful(op.type):
                own.add(op)
        kept = {op for op, verdict in reading.verdicts.items() if verdict in recomputable.SAVED}
        kept.update(tensor.op for tensor in reading.selection.tensors)
        weights = like_weights(self.ops, step, self.rules.sizes.planned)
        for group, why in (
            (kept, "is a checkpoint, or saved by the policy"),
            (weights, "is like a weight"),
        ):
            self.refusals |= {key(tensor): why for op in group for tensor in op.outputs}
        ops = (op for op in self.ops if op in own and op not in kept and op not in weights)
        # A view of an input takes no memory.
        return [
            t for op in ops for t in op.outputs if effects.viewed(t).op.type not in traits.SOURCES
        ]

    @cached_property
    def _costs(self) -> dict[tf.Operation, float]:
        plain = self.reading.plain
        return {op: own.cost for op, own in zip(plain.ops, plain.problem.ops, strict=True)}

    def price(self, op: tf.Operation) -> float:
        """An op's seconds as the planner has them, and so with XLA's fusions."""
        shapes = self.rules.sizes.planned
        if op in self._costs:
            return self._costs[op]
        is_free = op not in shapes or self.reading.plain.buffers.is_view(op) or is_view(op, shapes)
        return 0.0 if is_free else costs.seconds(op, shapes, self.reading.step.target)


def _balanced(rows: int, chunks: Chunks) -> int:
    """No more rows, with a last chunk like the others, and as many chunks as the loop must have."""
    return math.ceil(chunks.length / max(math.ceil(chunks.length / rows), chunks.least_turns))
