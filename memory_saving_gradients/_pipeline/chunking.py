"""Chooses which tensors to compute in chunks, and how large the chunks are."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import tensorflow as tf

from .._analysis import costs, effects, recomputable
from .._analysis.buffers import Key, key
from .._analysis.checkpoints import Selection
from .._analysis.chunks.axes import Axis, Rules
from .._analysis.chunks.candidates import find_masks, like_weights, with_masks
from .._analysis.chunks.regions import Regions, find_regions, spread, untransposed
from .._analysis.chunks.sizes import Sizes
from .._analysis.chunks.sizing import Measure, is_view, measure
from .._analysis.constants import folded_ops
from .._analysis.extract import PIECES, Extraction
from .._analysis.step import parents_first, walk_back
from .._analysis.verdicts import ask_policy
from .._analysis.xla import needs_data_gates
from .._options import Options
from .._planner.problem import Recompute
from .._planner.simulator import simulate
from .._tensorflow import functions, graphs, op_types, runtime
from .._transforms.chunks.sums import take_apart
from .._transforms.edits import Edits
from .limits import Limit
from .openings import Trial

# A tensor is a candidate if this many of it would make up the peak.
_FEW = 10
# Without a limit, each further step of chunking must leave at most this share of the peak.
_GOOD_MARGIN = 0.7
# Without a limit, all the extra work may come to this many forward passes.
_FORWARD_PASSES = 1.3
# Chunks are efficient while their launches and sums add at most this share to a loop's time.
_OVERHEAD = 0.15
# Where recomputation alone fits, chunks must save this share of the step's time.
_QUICKER = 0.03
# The shares of a limit that are tried for one loop, where the rest of the step must recompute too.
# A loop's sums alone may fill such a share, so each comes with the most that efficient chunks may
# be divided by. A row at a time is hundreds of times slower, for next to no memory.
_ROOMS = ((0.25, 1), (0.05, 1), (0.05, 4), (0.05, 32), (0.05, sys.maxsize))
# The allocator's rounding and the plan's own margin take the rest of a limit.
_USED = 0.8
# The shares of the hungriest loop's memory that are tried for the others, and what that may add.
_GROWTH, _SAME_PEAK = (1, 0.7, 0.4), 1.1
_MOST_TRIES = 4
# Where nothing fits, chunks that take twice the time must leave at most this share of the peak.
_WORTH_A_CRAWL = 0.98
# tf.distribute unpacks its inputs in a cond.
_FED = op_types.BRANCHES | {"IteratorGetNext", "OptionalGetValue", "Placeholder"}


@dataclass(frozen=True)
class Proposal:
    regions: Regions
    rules: Rules
    sized: Sequence[tuple[int, int, float]]
    """Each loop's rows in a chunk, its scratch space and its seconds."""
    seconds: float
    """What the loops take beyond the ops that they stand for."""
    trial: Trial


def may_chunk(options: Options, selection: Selection, has_limit: bool) -> bool:
    is_on = not runtime.is_deterministic() if options.chunking is None else options.chunking
    return is_on and selection.strategy != "speed" and (has_limit or selection.is_automatic)


class Chunking:
    def __init__(
        self,
        extraction: Extraction,
        selection: Selection,
        options: Options,
        attempt: Callable[[Extraction], Trial],
    ) -> None:
        self._extraction, self._attempt = extraction, attempt
        self._selection, self._options = selection, options
        self._least = costs.least_chunk_bytes(extraction.devices[0])
        # Until then it only matters whether there is any proposal.
        self._is_finished = functions.is_finished(extraction.step.graph)
        self._first_made = graphs.next_creation_index(extraction.step.graph)
        self._peak = 0.0
        """The lowest so far, or the limit. It says which tensors are large."""
        self.stops: list[tuple[tf.Operation, tf.Tensor]] = []
        """What needed a large tensor whole."""

    def choose(self, base: Trial, limit: Limit | None, edits: Edits) -> Proposal | None:
        """A proposal holds only with the `edits` that were made for it."""
        problem = self._extraction.problem
        if max(problem.sizes, default=0) < 2 * self._least:
            return None
        step, size = self._extraction.step, self._extraction.shapes.bytes
        largest = max(problem.sizes)
        take_apart(step.backward, lambda t: 2 * size(t) >= largest, edits)
        total = sum(op.cost for op in problem.ops)
        if limit and limit.bytes:
            return self._within(base, limit.bytes, _QUICKER * total)
        forward = sum(op.cost for op in problem.ops[: problem.forward] if not op.early)
        # A loop makes its part of a large constant anew, so that counts as the forward pass's work.
        forward += sum(
            self._price(op)
            for op in folded_ops(step)
            if op.inputs and any(size(tensor) >= self._least for tensor in op.outputs)
        )
        allowed = math.inf if limit else max(base.seconds, _FORWARD_PASSES * forward)
        best, self._peak = None, base.peak
        for regions in self._candidates():
            measures = self._measures(regions)
            efficient = [(m, self._efficient(m)) for m in measures]
            # Where the least chunks take a little too long, larger ones may not.
            tries = ([_balanced(n * more, m.length) for m, n in efficient] for more in (2, 4))
            proposals = (
                self._propose(regions, measures, rows, allowed)
                for rows in ([n for _, n in efficient], *tries)
            )
            proposal = next(filter(None, proposals), None)
            if (
                proposal
                and proposal.trial.peak <= _GOOD_MARGIN * self._peak
                and proposal.trial.seconds <= allowed
            ):
                best, self._peak = proposal, proposal.trial.peak
                if not self._is_finished:
                    return best
        return best and self._grown(best)

    def _grown(self, proposal: Proposal) -> Proposal:
        """One loop sets the peak. The others are quicker with chunks that use the room under it."""
        measures = self._measures(proposal.regions)
        most = max(scratch for _, scratch, _ in proposal.sized)
        least = [rows for rows, _, _ in proposal.sized]
        for share in _GROWTH:
            rows = [
                max(n, _balanced(m.rows_within(share * most), m.length))
                for m, n in zip(measures, least, strict=True)
            ]
            grown = rows != least and self._propose(proposal.regions, measures, rows, math.inf)
            if grown and grown.trial.peak <= _SAME_PEAK * proposal.trial.peak:
                return grown
        return proposal

    def _within(self, base: Trial, limit: float, margin: float) -> Proposal | None:
        if base.fits and base.seconds <= margin:
            return None
        best, trial = None, replace(base, seconds=base.seconds - margin)
        self._peak = limit if base.fits else base.peak
        for regions in self._candidates():
            measures = self._measures(regions)
            bare = self._estimate(regions, [(1, 0, 0.0)] * len(measures)).problem
            left = _USED * limit - simulate(bare, bare.least).peak
            for rows in self._ever_smaller(measures, left, limit):
                proposal = self._propose(
                    regions, measures, rows, trial.seconds if trial.fits else math.inf
                )
                if proposal and _is_better(proposal.trial, trial):
                    best, trial = proposal, proposal.trial
                    self._peak = limit
                if not proposal or proposal.trial.fits:
                    break
            if best and not self._is_finished:
                break
        return best

    def _ever_smaller(
        self, measures: list[Measure], left: float, limit: float
    ) -> Iterator[list[int]]:
        """Each loop's rows in a chunk, from the quickest to the leanest."""
        efficient = list(map(self._efficient, measures))
        roomy = [m.rows_within(left) for m in measures]
        if all(2 * n >= least for n, least in zip(roomy, efficient, strict=True)):
            yield [_balanced(n, m.length) for m, n in zip(measures, roomy, strict=True)]
        last = None
        for share, shrink in _ROOMS:
            rows = [
                _balanced(max(m.rows_within(share * limit), least // shrink), m.length)
                for m, least in zip(measures, efficient, strict=True)
            ]
            if rows != last:
                yield rows
            last = rows

    def _candidates(self) -> Iterator[Regions]:
        """Ever more of the largest tensors, as the peak falls. Then the batch of a whole model."""
        size, tried, before = self._rules.sizes.planned.bytes, set[int](), self._peak
        classes = sorted({size(t) for t in self._tensors if size(t) >= 2 * self._least})
        for _ in range(_MOST_TRIES):
            # If the smallest did not help, it may have joined what should stay apart.
            least = next((n for n in classes if n * _FEW >= self._peak and n not in tried), None)
            if least is None or (tried and least > min(tried) and self._peak < before):
                break
            tried.add(least)
            large = [t for t in self._tensors if size(t) >= least]
            if regions := self._find(with_masks(large, self._masks)):
                yield regions
        axes = self._batch_axes()
        if axes and (regions := self._find([t for t in self._tensors if key(t) in axes], axes)):
            yield regions

    def _find(self, large: list[tf.Tensor], axes: dict[Key, Axis] | None = None) -> Regions | None:
        stops = self.stops if axes is None else []
        return find_regions(self._ops, self._needed, large, self._rules, stops, axes)

    def _batch_axes(self) -> dict[Key, Axis]:
        """Follows the first axis of the step's inputs from its largest tensor."""
        sizes, best = self._rules.sizes, dict[Key, Axis]()
        biggest = max(self._tensors, key=sizes.planned.bytes, default=None)
        if biggest is None:
            return best
        fed = (t for op in self._ops if op.type in _FED for t in op.outputs)
        for batch in {size for t in fed if effects.is_data(t.dtype) for size in sizes.of(t)[:1]}:
            # The largest tensor's first dimension may be the batch merged with a length.
            pairs = list(zip((*sizes.of(biggest), sizes.one)[0], batch, strict=True))
            if batch[0] > 1 and not any(merged % size for merged, size in pairs):
                axis = Axis(0, batch, tuple(merged // size for merged, size in pairs))
                best = max(best, spread(biggest, axis, self._rules, None), key=len)
        return best

    @cached_property
    def _needed(self) -> list[tf.Tensor | tf.Operation]:
        step = self._extraction.step
        if not self._is_finished:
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
        step = self._extraction.step
        # Of the clusters that TensorFlow picks, it is not known which kernel makes a draw.
        is_mixed = needs_data_gates(step.graph) and not self._extraction.problem.is_serial
        is_philox = all(re.search("/[cg]pu:", device) for device in self._extraction.devices)
        return Rules(Sizes(self._ops, self._extraction.shapes), is_philox and not is_mixed)

    @cached_property
    def _tensors(self) -> list[tf.Tensor]:
        """Those of the step that the user has not asked to keep, and what is made of them."""
        step = self._extraction.step
        own = {*step.forward, *step.backward}
        # What a whole step leaves out is another phase's, but for the ops that were made just now.
        later = {
            op
            for op in self._ops
            if step.surroundings and graphs.creation_index(op) < self._first_made
        }
        for op in self._ops:
            is_made = any(t.op in own and t.op.type not in op_types.SOURCES for t in op.inputs)
            if is_made and not effects.is_stateful(op.type) and op not in later:
                own.add(op)
        verdicts = ask_policy(self._options.policy, step.forward, warn=False)
        kept = {op for op, verdict in verdicts.items() if verdict in recomputable.SAVED}
        kept.update(tensor.op for tensor in self._selection.tensors)
        kept |= like_weights(self._ops, step.gradients, self._rules.sizes.planned)
        ops = (op for op in self._ops if op in own and op not in kept)
        # A view of an input takes no memory.
        return [
            t for op in ops for t in op.outputs if effects.viewed(t).op.type not in op_types.SOURCES
        ]

    @cached_property
    def _masks(self) -> set[Key]:
        return find_masks(self._tensors, self._rules.sizes.planned, 2 * self._least)

    def _measures(self, regions: Regions) -> list[Measure]:
        shapes, is_compiled = self._rules.sizes.planned, self._extraction.problem.is_serial
        return [measure(loop, shapes, self._price, is_compiled) for loop in regions.loops]

    @cached_property
    def _costs(self) -> dict[tf.Operation, float]:
        extraction = self._extraction
        return {
            op: own.cost for op, own in zip(extraction.ops, extraction.problem.ops, strict=True)
        }

    def _price(self, op: tf.Operation) -> float:
        """As the planner has it, and so with XLA's fusions."""
        shapes = self._rules.sizes.planned
        if op in self._costs:
            return self._costs[op]
        is_free = op not in shapes or self._extraction.buffers.is_view(op) or is_view(op, shapes)
        return 0.0 if is_free else costs.seconds(op, shapes)

    def _efficient(self, loop: Measure) -> int:
        """The fewest rows that keep the device busy."""
        turns = min(_OVERHEAD * loop.work / loop.turn, loop.largest / self._least)
        return math.ceil(loop.length / max(int(turns), 1))

    def _propose(
        self, regions: Regions, measures: list[Measure], rows: list[int], allowed: float
    ) -> Proposal | None:
        sized = [(n, m.scratch(n), m.seconds(n)) for m, n in zip(measures, rows, strict=True)]
        spared = sum(map(self._price, regions.gone))
        seconds = max(sum(loop[2] for loop in sized) - spared, 0)
        if seconds > allowed:
            return None
        trial = self._attempt(self._estimate(regions, sized))
        return Proposal(
            regions, self._rules, sized, seconds, replace(trial, seconds=trial.seconds + seconds)
        )

    def _estimate(self, regions: Regions, sized: Sequence[tuple[int, int, float]]) -> Extraction:
        """The planner's problem, as if each loop ran in the place of the last op that it ends."""
        extraction, problem = self._extraction, self._extraction.problem
        ops, sizes = list(problem.ops), list(problem.sizes)
        number = {op: index for index, op in enumerate(extraction.ops)}
        exits = [split.op.outputs[at] for loop in regions.loops for split, at in loop.exits]
        lasting = {extraction.number(tensor) for tensor in exits}
        # A loss that is not returned is part of the step, and never runs.
        gone = regions.gone | (number.keys() - set(self._ops))
        for at in (number[op] for op in gone if op in number):
            for tensor in set(ops[at].outputs) - lasting:
                sizes[tensor] = 0
            is_exit = not lasting.isdisjoint(ops[at].outputs)
            recompute = Recompute.NEVER if is_exit or at >= problem.forward else Recompute.MAY
            ops[at] = replace(
                ops[at], inputs=(), cost=0.0, scratch=0, workspace=0, recompute=recompute
            )
        for loop, (_, scratch, seconds) in zip(regions.loops, sized, strict=True):
            places = [number[split.op] for split in loop.splits if split.op in number]
            if places:
                entries = (t for t, _ in loop.entries if untransposed(loop, t) is None)
                at, reads = max(places), map(extraction.number, entries)
                made = (n for n in reads if n is not None and problem.producer[n] < at)
                inputs = tuple(dict.fromkeys((*ops[at].inputs, *made)))
                sums = sum(
                    extraction.shapes.bytes(s.op.outputs[i])
                    for s, i in loop.exits
                    if s.op in number and not s.outputs[i] and number[s.op] < at
                )
                ops[at] = replace(
                    ops[at], inputs=inputs, scratch=scratch + sums, pieces=PIECES, in_place=False
                )
                # Under a limit a forward loop may run again. One op can stand for that only if
                # it makes all the loop's results.
                is_alone = all(number.get(split.op) == at for split, _ in loop.exits)
                if is_alone and self._options.has_limit:
                    ops[at] = replace(ops[at], cost=seconds, recompute=problem.ops[at].recompute)
        return replace(extraction, problem=replace(problem, ops=tuple(ops), sizes=tuple(sizes)))


def _balanced(rows: int, length: int) -> int:
    """No more rows, and no more chunks either, but with a last chunk like the others."""
    return math.ceil(length / math.ceil(length / min(max(rows, 1), length)))


def _is_better(trial: Trial, other: Trial) -> bool:
    if trial.fits or other.fits:
        return trial.fits and (not other.fits or trial.seconds < other.seconds)
    is_crawling = trial.seconds > 2 * other.seconds > 0
    return trial.peak < (_WORTH_A_CRAWL if is_crawling else 1) * other.peak
