"""Offers to open loops and conditionals, and opens those that the plan takes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..._analysis import contents, effects, recomputable
from ..._analysis.buffers import key
from ..._analysis.extract import Extraction
from ..._analysis.shapes import Shapes
from ..._analysis.step import GradientCall, find_step
from ..._analysis.trips import most_trips
from ..._ops import traits
from ..._options import Budget, Options
from ..._planner.menu import Item, Lead, Offer
from ..._planner.problem import Recompute
from ..._tensorflow import loops
from ...policies import _ask
from ..fallback import surviving
from ..protocol import Change, Context
from .backward import open_pair
from .openings import Opening, each_step, leanest
from .pairs import IsKept, pairs_in
from .replay import BodyPlanner, replay_with_gradient

logger = logging.getLogger("memory_saving_gradients")

# The default opens nothing for less than this share of the plain peak, all openings together.
_WORTHWHILE = 0.02
# A body's own plan costs a second forward pass, so the default wants this much of the peak for it.
_GOOD_MARGIN = 0.25
# What a body's own plan aims for, in turn, under a budget. 1 stands for the default's lowest peak.
_SHARES = (0.6, 0.35, 1.0)
# Of many loops and conditionals, only so many counts are offered.
_MOST_COUNTS = 9


def keeping(options: Options) -> IsKept:
    """What the options say must be kept inside a body."""

    def is_kept(op: tf.Operation) -> bool:
        if options.checkpoints == "speed":
            kinds = contents.kinds_inside([op]).get(op, frozenset()) | {op.type}
            if kinds & traits.PRODUCTS:
                return True
        elif options.checkpoints != "memory" and op in contents.marked_ops(op.graph):
            return True
        is_asked = options.policy and op.outputs and op.type not in traits.SOURCES
        return bool(is_asked and options.policy and _ask(options.policy, op) in recomputable.SAVED)

    return is_kept


class Opened(NamedTuple):
    """The part of a change that opens loops and conditionals."""

    openings: Sequence[Opening]
    carry_out: Callable[[], None]


class Openings:
    """The loops and conditionals of one step that are worth opening, and offers to open some."""

    def __init__(self, context: Context) -> None:
        step, options = context.reading.step, context.reading.options
        self._shapes, self._plan = context.reading.shapes, context.plan_body
        self._inner = Options(
            "speed" if options.checkpoints == "speed" else "memory", chunking=False
        )
        # In a body that is still being traced, a replacement's effects would come out of order.
        is_body = step.graph.building_function and step.graph.is_control_flow_graph
        pairs = [
            pair
            for pair in pairs_in([] if context.is_simple else step.backward, keeping(options))
            if pair.forward in self._shapes
            and not (is_body and effects.is_stateful(pair.gradient.type))
        ]
        self.all = [o for pair in pairs if (o := leanest(pair, self._shapes)).saved > 0]
        """The cheapest for each byte first, after those of unknown length."""
        self.all.sort(key=lambda o: (not self._is_unbounded(o), o.seconds / o.saved))
        self.unbounded = list(filter(self._is_unbounded, self.all))
        """A loop whose length is not known could break any limit in bytes."""
        self._plain = context.plain.offer
        self._offers: dict[tuple[int, ...], Offer[Change]] = {(): self._plain}

    def offer(self, chosen: Sequence[Opening]) -> Offer[Change]:
        if (name := tuple(map(id, chosen))) not in self._offers:
            self._offers[name] = self.opened(self._plain, chosen)
        return self._offers[name]

    def opened(self, offer: Offer[Change], chosen: Sequence[Opening]) -> Offer[Change]:
        """The offer, with the `chosen` openings too."""
        if not chosen:
            return offer
        extraction, more = (
            _with_open(offer.change.extraction, chosen),
            sum(o.seconds for o in chosen),
        )
        parts = (*offer.change.parts, Opened(chosen, partial(self._carry_out, chosen)))
        change = replace(offer.change, extraction=extraction, parts=parts)
        return Offer(extraction.problem, offer.seconds + more, change, offer.least_rank + more)

    def with_marks(self) -> list[Opening]:
        return self._with_plans(list(filter(_has_marks, self.all)), _SHARES[-1], 0)

    def by_rule(self, plain_peak: int) -> list[Opening]:
        """The openings that the default's peak is taken with."""
        if sum(opening.saved for opening in self.all) < _WORTHWHILE * plain_peak or not self.all:
            return []
        chosen, peak = self.all, self.offer(self.all).lowest.peak
        heavy = self._with_plans(chosen, _SHARES[-1], peak)
        if heavy != chosen and (lower := self.offer(heavy).lowest.peak) < (1 - _GOOD_MARGIN) * peak:
            chosen, peak = heavy, lower
        return chosen if peak < (1 - _WORTHWHILE) * plain_peak else []

    def items(self, least: int) -> Iterator[Item]:
        """Ever more of them, from the `least`. Below that floor, with plans for the bodies."""
        counts = np.linspace(least, len(self.all), _MOST_COUNTS).round().astype(int)
        yield from (self.offer(self.all[:count]) for count in dict.fromkeys(counts))

        def heavy(share: float, peak: int) -> list[Item]:
            return [self.offer(self._with_plans(self.all, share, peak))]

        def below() -> list[Item]:
            lowest = self.offer(self.all).lowest
            return [Lead(lowest.seconds, 0, partial(heavy, s, lowest.peak)) for s in _SHARES]

        if self.all:
            yield Lead(self.offer(self.all).seconds, 0, below)

    def _is_unbounded(self, offer: Opening) -> bool:
        return offer.pair.is_loop and most_trips(offer.pair.forward, self._shapes) is None

    def _with_plans(self, offers: list[Opening], share: float, peak: int) -> list[Opening]:
        """The openings, with a plan of its own for each body that makes up much of the peak."""
        planned = []
        for offer in offers:
            single = each_step(offer.pair, self._shapes)
            waiting = offer.saved - single.saved
            if offer.scratch - waiting > _GOOD_MARGIN * peak:
                single = replace(single, share=share, seconds=2 * single.seconds)
                single = replace(single, scratch=self._rehearse(single))
                offer = single if single.scratch + waiting < offer.scratch else offer
            planned.append(offer)
        return planned

    def _rehearse(self, opening: Opening) -> int:
        """The peak of the body's own plan, found in a graph that is thrown away."""
        peaks = [0]
        for replay in opening.replays:
            with opening.pair.gradient.graph.as_default(), loops.new_function("rehearsal"):
                read = [*(replay.body.inputs[index] for index in replay.inputs), *replay.records]
                given = {key(tensor): loops.placeholder_like(tensor) for tensor in read}
                inputs = [
                    None if index in replay.wanted else loops.placeholder_like(tensor)
                    for index, tensor in enumerate(replay.gradient_body.inputs)
                ]
                replay_with_gradient(replay, given, inputs, self._planner(opening, peaks.append))
        return max(peaks) or opening.scratch

    def _planner(self, opening: Opening, note: Callable[[int], None]) -> BodyPlanner:
        pair, share = opening.pair, opening.share
        options = replace(self._inner, budget=None if share == 1 else Budget(share or 0, True))

        def plan(call: GradientCall, models: list[tuple[tf.Tensor, tf.Tensor]]) -> None:
            hints = {}
            for tensor, model in models:
                if effects.is_data(tensor.dtype) and not tensor.shape.is_fully_defined():
                    is_forward = any(model.graph is replay.body for replay in opening.replays)
                    owner = pair.forward if is_forward else pair.gradient
                    hints[tensor.name] = self._shapes.inside(owner, model.graph).of(model)
            step = find_step(call)
            shapes = Shapes([*step.forward, *step.backward], hints, self._shapes.batch)
            note(self._plan(step, shapes, options))

        return plan

    def _carry_out(self, chosen: Sequence[Opening]) -> None:
        for opening in chosen:
            if not pairs_in([opening.pair.gradient], opening.pair.is_kept):
                logger.warning(
                    "%r keeps all its iterations, though the plan says otherwise: its gradient is "
                    "differentiated again. Take that gradient with this library too.",
                    opening.pair.forward.name,
                )
                continue
            planner = self._planner(opening, lambda _: None) if opening.share else None
            with surviving(opening.pair.gradient.graph):
                open_pair(opening, planner)


def _has_marks(opening: Opening) -> bool:
    return any(contents.marked_ops(replay.body) for replay in opening.replays)


def _with_open(extraction: Extraction, chosen: Sequence[Opening]) -> Extraction:
    """The step as the planner sees it once these are open."""
    problem, hidden = extraction.problem, dict(extraction.hidden)
    ops, overhead, pinned = list(problem.ops), list(problem.overhead), set(problem.pinned)
    sizes = list(problem.sizes)
    number = {op: index for index, op in enumerate(extraction.ops)}
    # With chunks, one that only led to an unused loss may be gone.
    for opening in (opening for opening in chosen if opening.pair.gradient in number):
        forward, at = opening.pair.forward, number[opening.pair.gradient]
        saved = min(opening.saved, hidden[forward])
        hidden[forward] -= saved
        overhead[ops[at].device] -= saved
        # Under XLA a conditional returns its intermediates as plain tensors.
        for index in {index for replay in opening.replays for index in replay.wanted}:
            if (stored := extraction.numbers.get((forward, opening.pair.slots[index]))) is not None:
                sizes[stored] = 0
        reads = (n for tensor in opening.reads if (n := extraction.number(tensor)) is not None)
        inputs = tuple(dict.fromkeys((*ops[at].inputs, *reads)))
        pinned.update(tensor for tensor in inputs if problem.producer[tensor] < problem.forward)
        ops[at] = replace(ops[at], inputs=inputs, scratch=ops[at].scratch + opening.scratch)
        if forward in number:
            ops[number[forward]] = replace(ops[number[forward]], recompute=Recompute.NEVER)
    problem = replace(
        problem,
        ops=tuple(ops),
        sizes=tuple(sizes),
        pinned=frozenset(pinned),
        overhead=tuple(overhead),
    )
    return replace(extraction, problem=problem, hidden=hidden)
