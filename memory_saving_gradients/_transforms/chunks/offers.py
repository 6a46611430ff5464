"""Offers to compute sets of large tensors in chunks."""

import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise, product
from typing import NamedTuple

import tensorflow as tf

from ..._analysis import costs, effects, recomputable
from ..._analysis.buffers import Key, key
from ..._analysis.constants import folded_ops
from ..._analysis.extract import Extraction, Reading
from ..._analysis.step import parents_first, walk_back
from ..._analysis.xla import needs_data_gates
from ..._planner.menu import Candidate, Item, Lead, Offer
from ..._report import progress
from ..._report.units import format_bytes
from ..._tensorflow import functions, graphs, op_types, runtime
from ..change import Change
from ..edits import Edits
from .axes import Axis, Rules
from .candidates import find_masks, levels, like_weights, with_masks
from .cuts import Cuts
from .merging import Chunked, merged, merged_step
from .regions import Refusals, Regions, find_regions, spread
from .sizes import Sizes
from .sizing import is_view, measure
from .sums import taken_apart

# A tensor is a candidate if this many of it would make up the peak.
_FEW = 10
# For a limit below that floor, the candidates are this many times smaller again.
_FURTHER = 4
# By the default's rule, each further set must leave at most this share of the peak, and all the
# extra work may come to this many forward passes.
_GOOD_MARGIN, _FORWARD_PASSES = 0.7, 1.3
# The same for a step with no backward pass, which only pays for turns. With twice this and chunks
# half the size, a language model's evaluation took up to 1.36x the time, for little less memory.
_WITHOUT_GRADIENTS = 0.15
# Loops end fusions and overlaps that no price shows. So they count as this share of the step.
_UNPRICED = 0.03
_MOST_TRIES = 4
# An op's input and its output, and a gradient.
_HELD_AT_ONCE = 3
# The convolutions in a run of tiles. Each further try must leave at most this share of the floor.
_SPANS, _BETTER = (2, 4, 8, 16), 0.9


class _Tiles(NamedTuple):
    level: int
    """How many resolutions are tiled beyond the highest."""
    span: int
    keeps_skips: bool


Wish = int | _Tiles | None


# An offer with each choice of open loops that goes with chunks. The last is the rule's.
WithLoops = Callable[[Offer[Change]], Sequence[Offer[Change]]]


def why_off(reading: Reading) -> str | None:
    options, selection, step = reading.options, reading.selection, reading.step
    if options.chunking is False:
        return "chunking=False"
    if options.chunking is None and runtime.is_deterministic():
        return "op determinism is on, and chunks add up in another order. Pass chunking=True"
    if selection.strategy == "speed":
        return 'checkpoints="speed" recomputes no product'
    if not (options.has_limit or selection.is_automatic):
        return "checkpoints are given, with no limit"
    if step.shadows.calls:
        return "the step calls another tf.function. Call its Python function instead"
    if not (functions.is_finished(step.graph) or functions.will_finish(step.graph)):
        return "a Session may fetch or feed any tensor"
    return None


def least_bytes(extraction: Extraction) -> int:
    """A smaller tensor has not two chunks that keep the device busy."""
    return 2 * costs.least_chunk_bytes(extraction.devices[0])


class Chunking:
    def __init__(
        self,
        reading: Reading,
        start: Offer[Change],
        with_loops: WithLoops,
        taken: Container[tf.Operation],
        edits: Edits,
    ) -> None:
        """`start` is the rule's offer without chunks. The `taken` ops are in another plan's loops.

        The offers may rest on `edits`, which are to be taken back if none is chosen.
        """
        self._given, self._start, self._with_loops, self._taken = reading, start, with_loops, taken
        self._least = least_bytes(reading.plain)
        self._unpriced = _UNPRICED * sum(op.cost for op in reading.plain.problem.ops)
        self._found: dict[Wish, tuple[float, Callable[[], Sequence[Offer[Change]]]]] = {}
        """By the least bytes of a candidate, or None for the batch: the seconds, and the offers."""
        self.refusals: Refusals = {}
        self._edits = edits

    def lead(self) -> Lead:
        return Lead(self._unpriced, 0, self._items)

    @cached_property
    def by_rule(self) -> Candidate[Change]:
        """Ever more of the largest tensors, while that pays. Then the batch of a whole model."""
        best, tried = self._start.lowest, list[int]()

        def better(least: Wish) -> Candidate[Change]:
            seconds, offers = self._find(least)
            if seconds > self._allowed or not offers():
                return best
            lowest = offers()[-1].lowest
            is_quick = lowest.seconds - self._unpriced <= self._allowed
            return lowest if is_quick and lowest.peak <= _GOOD_MARGIN * best.peak else best

        for _ in range(_MOST_TRIES):
            # If the smallest did not help, it may have joined what should stay apart.
            least = next((n for n in self._classes if n * _FEW >= best.peak and n not in tried), 0)
            if not least or (tried and least > min(tried) and best.offer is not self._start):
                break
            tried.append(least)
            best = better(least)
        best = better(None)
        # Recomputation cannot help where a few of an image's tensors make up the peak.
        if best.offer.problem.least_peak * _HELD_AT_ONCE >= best.peak and self._levels:
            best = better(_Tiles(0, 1, keeps_skips=False))
            best = better(_Tiles(0, _SPANS[0], keeps_skips=True))
        return best

    def _items(self) -> Iterator[Item]:
        """The rule's sets, fewer tensors for a loose limit, and more for a tight one."""
        floor, tried = self.by_rule, [least for least in self._found if isinstance(least, int)]
        for seconds, offers in list(self._found.values()):
            yield Lead(seconds, 0, offers)
        for left, least in pairwise(self._classes):
            if least not in tried and least > min(tried, default=math.inf) and least >= 2 * left:
                yield Lead(self._unpriced, left, partial(self._offers, least))
        yield Lead(floor.seconds, 0, partial(self._further, min(tried, default=None), math.inf))
        yield Lead(floor.seconds, 0, partial(self._tile_leads, floor.seconds))

    def _further(self, last: int | None, before: float) -> Iterator[Item]:
        floor = (self._offers(last) if last else ()) or [self._start]
        lowest = floor[-1].lowest
        least = next((n for n in self._classes if n * _FEW * _FURTHER >= lowest.peak), math.inf)
        if least < (last or math.inf) and lowest.peak <= _GOOD_MARGIN * before:
            yield from self._offers(int(least))
            yield Lead(lowest.seconds, 0, partial(self._further, int(least), lowest.peak))

    def _offers(self, least: int) -> Sequence[Offer[Change]]:
        return self._find(least)[1]()

    def _find(self, least: Wish) -> tuple[float, Callable[[], Sequence[Offer[Change]]]]:
        if least not in self._found:
            regions = self._regions(least)
            self._found[least] = self._priced(regions) if regions else (math.inf, tuple)
        return self._found[least]

    def _regions(self, least: Wish) -> Regions | None:
        find, size = partial(find_regions, self._ops, self._needed), self._rules.sizes.planned.bytes
        if isinstance(least, _Tiles):
            progress.say(f"finding tiles over {least.span} convolutions")
            large = self._levels[least.level]
            return find(large, self._windowed, {}, None, self._cuts_for(least)[1])
        progress.say(f"finding chunks of {format_bytes(least) if least else 'the batch'}")
        if least:
            large = [t for t in self._tensors if self._rules.sizes.planned.bytes(t) >= least]
            large, before = with_masks(large, self._masks), dict(self.refusals)
            found = find(large, self._rules, self.refusals)
            if not self._stops_at_a_window(found, large):
                return found
            shifted = find(large, self._windowed, before)
            if self._spared(shifted, large) <= self._spared(found, large):
                return found
            self.refusals = before
            return shifted
        axes = self._batch_axes()
        batched = [tensor for tensor in self._tensors if key(tensor) in axes]
        return find(batched, self._rules, {}, axes) if axes else None

    def _stops_at_a_window(self, regions: Regions | None, large: Sequence[tf.Tensor]) -> bool:
        """Whether a large tensor stays whole beside a slice or a gather, and no convolution."""
        whole = (t for t in large if not regions or t.op not in regions.gone)
        ops = {op for tensor in whole for op in (tensor.op, *tensor.consumers())}
        has_images = any(op.type in op_types.ALL_CONVOLUTIONS for op in ops)
        return not has_images and any(map(self._windowed.windows, ops))

    def _spared(self, regions: Regions | None, large: Sequence[tf.Tensor]) -> int:
        size = self._rules.sizes.planned.bytes
        return sum(size(tensor) for tensor in large if regions and tensor.op in regions.gone)

    def _tile_leads(self, seconds: float) -> Iterator[Item]:
        """Tiles recompute a forward pass and their halos, so they count as `seconds` at least."""
        seen = set[tuple[int, frozenset[Key]]]()
        for (least, large), keeps_skips in product(enumerate(self._levels), (False, True)):
            whole = set(map(key, self._tensors)).difference(map(key, large))
            left = self._cuts.largest(whole)
            for spans in ([1] * (not keeps_skips), _SPANS):
                chain = {
                    self._cuts_for(t): t for n in spans for t in [_Tiles(least, n, keeps_skips)]
                }
                own = [(t, self._cuts.largest(k[1])) for k, t in chain.items() if k not in seen]
                seen.update(chain)
                if own:
                    peak = max(2 * left, 2 * min(size for _, size in own))
                    rest = [tiles for tiles, _ in own]
                    yield Lead(seconds, peak, partial(self._longer, rest, seconds, peak, math.inf))

    def _longer(
        self, chain: Sequence[_Tiles], seconds: float, peak: int, before: float
    ) -> Iterator[Item]:
        """Longer runs keep fewer tensors whole and have wider halos. They are tried while that pays."""
        extra, offers = self._find(chain[0])
        seconds = max(seconds, extra)

        def follow() -> Iterator[Item]:
            yield from (replace(offer, seconds=max(offer.seconds, seconds)) for offer in offers())
            if chain[1:] and (floor := offers()[-1].floor) <= _BETTER * before:
                yield Lead(seconds, peak, partial(self._longer, chain[1:], seconds, peak, floor))

        if extra < math.inf:
            yield Lead(seconds, peak, follow)

    def _cuts_for(self, tiles: "_Tiles") -> tuple[int, frozenset[Key]]:
        large = set(map(key, self._levels[tiles.level]))
        cuts = self._cuts.every(tiles.span, large, tiles.keeps_skips)
        if tiles.level > 1:
            # So far down, a whole tensor is cheap and a halo is dear. Runs there are the shortest.
            cuts |= self._cuts.every(1, large, False).difference(map(key, self._levels[0]))
        return tiles.level, self._cuts.that_matter(cuts, large)

    @cached_property
    def _windowed(self) -> Rules:
        return self._rules.with_windows()

    @cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._reading.step, set(map(key, self._tensors)), self._windowed)

    @cached_property
    def _levels(self) -> list[list[tf.Tensor]]:
        return levels(self._tensors, self._rules.sizes.planned, self._least)

    @cached_property
    def _sizes(self) -> list[int]:
        return sorted(set(map(self._rules.sizes.planned.bytes, self._tensors)))

    def _priced(self, regions: Regions) -> tuple[float, Callable[[], Sequence[Offer[Change]]]]:
        is_compiled = self._start.problem.is_serial
        measures = [
            measure(loop, regions.rules, self._price, is_compiled) for loop in regions.loops
        ]
        spared = sum(map(self._price, regions.gone))
        extra = max(sum(work for _, work in measures) - spared, 0)
        # Where the least efficient chunks take a little too long, larger ones may not.
        tries = [
            [replace(c, rows=_balanced(c.rows * more, c.length)) for c, _ in measures]
            for more in (1, 2, 4)
        ]
        times = [extra + sum(chunks.seconds(chunks.rows) for chunks in sized) for sized in tries]
        at = next((at for at, seconds in enumerate(times) if seconds <= self._allowed), 0)

        @cache
        def offers() -> Sequence[Offer[Change]]:
            progress.say(f"weighing {len(regions.loops)} loops over chunks")
            works = (work for _, work in measures)
            chunked = Chunked(regions, [*map(merged, regions.loops, tries[at], works)])
            step = merged_step(self._reading.step, chunked, self._needed)
            return self._with_loops(
                Change(self._reading.extract(step), chunked).offer(extra + self._unpriced)
            )

        return extra, offers

    @cached_property
    def _reading(self) -> Reading:
        return taken_apart(self._given, self._edits)

    @cached_property
    def _allowed(self) -> float:
        step, problem = self._given.step, self._given.plain.problem
        forward = sum(op.cost for op in problem.ops[: problem.forward] if not op.early)
        # A loop makes its part of a large constant anew, so that counts as the forward pass's work.
        forward += sum(
            self._price(op)
            for op in folded_ops(step)
            if op.inputs and any(2 * self._given.shapes.bytes(t) >= self._least for t in op.outputs)
        )
        passes = _WITHOUT_GRADIENTS if step.is_forward_only else _FORWARD_PASSES
        return max(self._start.lowest.seconds, passes * forward)

    @cached_property
    def _classes(self) -> list[int]:
        return [size for size in self._sizes if size >= self._least]

    def _batch_axes(self) -> dict[Key, Axis]:
        """Follows the first axis of the step's inputs from its largest tensor."""
        sizes, best = self._rules.sizes, dict[Key, Axis]()
        biggest = max(self._tensors, key=sizes.planned.bytes, default=None)
        if biggest is None:
            return best
        fed = (t for op in self._ops if op.type in op_types.FED for t in op.outputs)
        for batch in {size for t in fed if effects.is_data(t.dtype) for size in sizes.of(t)[:1]}:
            # The largest tensor's first dimension may be the batch merged with a length.
            pairs = list(zip((*sizes.of(biggest), sizes.one)[0], batch, strict=True))
            if batch[0] > 1 and not any(merged % size for merged, size in pairs):
                axis = Axis(0, batch, tuple(merged // size for merged, size in pairs))
                best = max(best, spread(biggest, axis, self._rules, None), key=len)
        return best

    @cached_property
    def _needed(self) -> list[tf.Tensor | tf.Operation]:
        step = self._reading.step
        if not functions.is_finished(step.graph):
            return [*step.results]
        # A function's outputs cannot be swapped for a loop's, so their ops must stay outside.
        outputs = step.graph.outputs
        return [*outputs, *(tensor.op for tensor in outputs), *step.graph.control_outputs]

    @cached_property
    def _ops(self) -> list[tf.Operation]:
        live = walk_back(n if isinstance(n, tf.Operation) else n.op for n in self._needed)
        return parents_first(sorted(live, key=graphs.creation_index), live)

    @cached_property
    def _rules(self) -> Rules:
        step, plain = self._reading.step, self._reading.plain
        # Of the clusters that TensorFlow picks, it is not known which kernel makes a draw.
        is_mixed = needs_data_gates(step.graph) and not plain.problem.is_serial
        is_philox = all(re.search("/[cg]pu:", device) for device in plain.devices)
        own = {*step.forward, *step.backward}
        # What a whole step leaves out is another phase's.
        barred = {
            op for op in self._ops if op in self._taken or (step.surroundings and op not in own)
        }
        return Rules(Sizes(self._ops, self._reading.shapes), is_philox and not is_mixed, barred)

    @cached_property
    def _tensors(self) -> list[tf.Tensor]:
        """Those of the step that the user has not asked to keep, and what is made of them."""
        reading, step = self._reading, self._reading.step
        own = {*step.forward, *step.backward}
        for op in () if step.surroundings else self._ops:
            is_made = any(t.op in own and t.op.type not in op_types.SOURCES for t in op.inputs)
            if is_made and not effects.is_stateful(op.type):
                own.add(op)
        kept = {op for op, verdict in reading.verdicts.items() if verdict in recomputable.SAVED}
        kept.update(tensor.op for tensor in reading.selection.tensors)
        weights = like_weights(self._ops, step, self._rules.sizes.planned)
        for group, why in (
            (kept, "is a checkpoint, or saved by the policy"),
            (weights, "is like a weight"),
        ):
            self.refusals |= {key(tensor): why for op in group for tensor in op.outputs}
        ops = (op for op in self._ops if op in own and op not in kept and op not in weights)
        # A view of an input takes no memory.
        return [
            t for op in ops for t in op.outputs if effects.viewed(t).op.type not in op_types.SOURCES
        ]

    @cached_property
    def _masks(self) -> set[Key]:
        return find_masks(self._tensors, self._rules.sizes.planned, self._least)

    @cached_property
    def _costs(self) -> dict[tf.Operation, float]:
        plain = self._reading.plain
        return {op: own.cost for op, own in zip(plain.ops, plain.problem.ops, strict=True)}

    def _price(self, op: tf.Operation) -> float:
        """As the planner has it, and so with XLA's fusions."""
        shapes = self._rules.sizes.planned
        if op in self._costs:
            return self._costs[op]
        is_free = op not in shapes or self._reading.plain.buffers.is_view(op) or is_view(op, shapes)
        return 0.0 if is_free else costs.seconds(op, shapes)


def _balanced(rows: int, length: int) -> int:
    """No more rows, with a last chunk like the others, and two chunks at least."""
    return math.ceil(length / max(math.ceil(length / rows), 2))
