"""Chooses which loops and conditionals to open, and how, together with what to recompute."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import tensorflow as tf

from .._analysis import bodies, contents, effects, recomputable
from .._analysis.buffers import key
from .._analysis.checkpoints import Selection
from .._analysis.extract import Extraction
from .._analysis.openings import Opening, each_step, leanest
from .._analysis.pairs import IsKept, pairs_in
from .._analysis.shapes import Shapes
from .._analysis.step import GradientCall, Step, find_step
from .._options import Budget, Options
from .._planner.problem import Recompute
from .._tensorflow import loops, op_types
from .._transforms.fallback import surviving
from .._transforms.loops.backward import open_pair
from .._transforms.loops.replay import BodyPlanner, replay_with_gradient
from ..policies import _ask
from .limits import Limit

logger = logging.getLogger("memory_saving_gradients")

# The default opens nothing for less than this share of the plain peak, all openings together.
_WORTHWHILE = 0.02
# A body's own plan costs a second forward pass, so the default wants this much of the peak for it.
_GOOD_MARGIN = 0.25
# What a body's own plan aims for, in turn, under a budget. 1 stands for the default's lowest peak.
_SHARES = (0.6, 0.35, 1.0)

# Plans and rewrites a step, and returns its peak. It may open what the step holds.
PlanStep = Callable[[Step, Shapes, Options], int]


@dataclass(frozen=True)
class Trial:
    """A plan for one choice of openings."""

    peak: int
    seconds: float
    fits: bool


def keeping(options: Options) -> IsKept:
    """What the options say must be kept inside a body."""

    def is_kept(op: tf.Operation) -> bool:
        if options.checkpoints == "speed":
            kinds = contents.kinds_inside([op]).get(op, frozenset()) | {op.type}
            if kinds & op_types.PRODUCTS:
                return True
        elif options.checkpoints != "memory" and op in contents.marked_ops(op.graph):
            return True
        is_asked = options.policy and op.outputs and op.type not in op_types.SOURCES
        return bool(is_asked and options.policy and _ask(options.policy, op) in recomputable.SAVED)

    return is_kept


class Openings:
    def __init__(self, step: Step, shapes: Shapes, options: Options, plan: PlanStep) -> None:
        self._shapes, self._plan = shapes, plan
        self._pairs = pairs_in(step.backward, keeping(options))
        # In a body that is still being traced, a replacement's effects would come out of order.
        is_body = step.graph.building_function and step.graph.is_control_flow_graph
        self._pairs = [
            pair
            for pair in self._pairs
            if pair.forward in shapes and not (is_body and effects.is_stateful(pair.gradient.type))
        ]
        self._inner = Options(
            "speed" if options.checkpoints == "speed" else "memory", chunking=False
        )

    def choose(
        self,
        selection: Selection,
        plain_peak: int,
        limit: Limit | None,
        attempt: Callable[[Sequence[Opening]], Trial],
    ) -> list[Opening]:
        if not self._pairs:
            return []
        offers = [leanest(pair, self._shapes) for pair in self._pairs]
        offers = [offer for offer in offers if offer.saved > 0]
        offers.sort(key=lambda offer: offer.seconds / offer.saved)
        if limit:
            return self._within_limit(offers, limit, attempt)
        if not selection.is_automatic:
            return self._with_plans(list(filter(_has_marks, offers)), _SHARES[-1], 0)
        if sum(offer.saved for offer in offers) < _WORTHWHILE * plain_peak:
            return []
        heavy = self._with_plans(offers, _SHARES[-1], (peak := attempt(offers).peak))
        if heavy != offers and (lower := attempt(heavy).peak) < (1 - _GOOD_MARGIN) * peak:
            offers, peak = heavy, lower
        return offers if peak < (1 - _WORTHWHILE) * plain_peak else []

    def _within_limit(
        self, offers: list[Opening], limit: Limit, attempt: Callable[[Sequence[Opening]], Trial]
    ) -> list[Opening]:
        if limit.is_share and not limit.bytes:
            return min(
                offers, self._with_plans(offers, _SHARES[-1], 0), key=lambda o: attempt(o).peak
            )
        # A loop whose length is not known could break any budget in bytes.
        offers.sort(key=lambda offer: not self._is_unbounded(offer))
        least = 0 if limit.is_share else sum(map(self._is_unbounded, offers))
        first = cache(lambda count: attempt(offers[:count]))
        if first(least).fits and not first(least).seconds:
            return offers[:least]
        if not first(len(offers)).fits:
            peak, best = first(len(offers)).peak, offers
            for share in _SHARES:
                trial = attempt(heavy := self._with_plans(offers, share, first(len(offers)).peak))
                if trial.fits:
                    return heavy
                peak, best = (trial.peak, heavy) if trial.peak < peak else (peak, best)
            return best if peak < first(least).peak else offers[:least]
        low, high = least, len(offers)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if first(middle).fits else (middle + 1, high)
        # The fewest that fit may leave so much to recompute that one more is quicker.
        counts = {low, min(low + 1, len(offers)), len(offers)}
        return offers[: min((c for c in counts if first(c).fits), key=lambda c: first(c).seconds)]

    def _is_unbounded(self, offer: Opening) -> bool:
        return offer.pair.is_loop and bodies.most_trips(offer.pair.forward, self._shapes) is None

    def _with_plans(self, offers: list[Opening], share: float, peak: int) -> list[Opening]:
        """The same, with a plan of its own for each body that makes up much of the peak."""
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
                    hints[tensor.name] = bodies.inner_shapes(owner, model.graph, self._shapes).of(
                        model
                    )
            step = find_step(call)
            shapes = Shapes([*step.forward, *step.backward], hints, self._shapes.batch)
            note(self._plan(step, shapes, options))

        return plan

    def carry_out(self, chosen: Sequence[Opening]) -> None:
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


def with_openings(extraction: Extraction, chosen: Sequence[Opening]) -> Extraction:
    """The planner's problem once they are open."""
    if not chosen:
        return extraction
    problem, hidden = extraction.problem, dict(extraction.hidden)
    ops, overhead, pinned = list(problem.ops), list(problem.overhead), set(problem.pinned)
    sizes = list(problem.sizes)
    number = {op: index for index, op in enumerate(extraction.ops)}
    for opening in chosen:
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
    return replace(extraction, problem=problem, hidden=hidden, openings=chosen)
