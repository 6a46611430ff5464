"""Asks the passes for their offers, and picks the plan that the options ask for."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from .._analysis import effects
from .._analysis.extract import Reading, spared_bytes
from .._analysis.folding import folded
from .._analysis.step import Merged
from .._ops import traits
from .._planner import ordering, search
from .._planner.menu import Candidate, Item, Menu, Offer
from .._planner.ordering import Schedule
from .._planner.simulator import Trace, simulate
from .._report import progress
from .._transforms.change import Change
from .._transforms.chunks.offers import Chunking, least_bytes, why_off
from .._transforms.edits import Edits
from .._transforms.loops.offers import Openings, opened
from .._transforms.loops.openings import Opening
from .limits import Limit

# A plan that leaves more than this share of the peak says why. Peaks vary by a tenth anyway.
DISAPPOINTING = 0.9


@dataclass(frozen=True)
class Choice:
    offer: Offer[Change]
    schedule: Schedule
    is_ordered: bool
    """Whether the schedule is to be built, or is only how TensorFlow runs the offer by itself."""
    has_room: bool = True
    """Whether it leaves the limit's margin."""
    notes: Sequence[str] = ()

    @property
    def change(self) -> Change:
        return self.offer.change

    @property
    def rows(self) -> dict[Merged, int]:
        """In a chunk of each loop. One that only serves a metric may be no op of the problem."""
        ops, chunked = self.change.extraction.ops, self.change.chunked
        rows = {op: op.chunks.rows for op in (chunked.ops if chunked else ())}
        return rows | {ops[at]: c.rows for at, c in self.schedule.trace.problem.chunks.items()}

    @property
    def seconds(self) -> float:
        """Beyond the plain step's."""
        trace = self.schedule.trace
        ops = trace.problem.ops
        copies = sum(ops[op].cost for op in trace.copied.tolist() if not ops[op].early)
        loops = (ops[op].chunks for op in trace.ticks.tolist())
        return self.offer.seconds + copies + sum(c.seconds(c.rows) for c in loops if c)


def unordered(offer: Offer[Change], trace: Trace | None = None) -> Schedule:
    """As TensorFlow runs it when left alone, with the rows of `trace`."""
    extraction = replace(offer.change.extraction, problem=(trace or offer).problem)
    return ordering.unordered(simulate(folded(extraction), 0 * offer.problem.most))


class Chooser:
    def __init__(
        self, reading: Reading, openings: Openings, may_chunk: bool, taken: Container[tf.Operation]
    ) -> None:
        """The `taken` ops are in the loops of another plan for the same function."""
        self._reading, self._openings, self._taken = reading, openings, taken
        plain = reading.plain
        is_large = max(plain.problem.sizes, default=0) >= least_bytes(plain)
        self._may_chunk = may_chunk and is_large and not why_off(reading)
        self._is_forced = bool(plain.problem.least.any())
        self.has_lists = any(op.type in traits.LOOPS and n for op, n in plain.hidden.items())
        self.plain = Choice(openings.offer([]), unordered(openings.offer([])), is_ordered=False)
        self.stock_peak = self.plain.schedule.peak + spared_bytes(plain)
        self.step_seconds = sum(op.cost for op in plain.problem.ops)
        self.chunking: Chunking | None = None
        self.edits = Edits()
        """What the offers of chunks rest on."""
        self._menu: Menu[Change] = Menu([], 0, 0)

    def choose(self, limit: Limit | None) -> Choice:
        progress.say(f"searching {len(self._reading.plain.ops)} ops")
        owner = self._reading.options.owner
        if limit:
            return self._while_guessing(limit) or self._within(limit)
        if owner and owner.ceiling and self._reading.step.is_forward_only:
            return self._under(Limit(owner.ceiling, "", str, is_share=True))
        if self._reading.selection.is_automatic:
            return self._by_default()
        offer = self._openings.offer(self._openings.with_marks())
        if self._reading.selection.tensors:
            return self._if_worth_it(offer, search.between_checkpoints(offer.problem))
        return Choice(offer, unordered(offer), is_ordered=False)

    def need(self, limit: Limit, candidate: Candidate[Change]) -> float:
        problem = candidate.offer.problem
        spread = candidate.spread * problem.rounds_each_block
        chunk = 0 if self._reading.step.target.is_compiled else candidate.largest_chunk
        return limit.need(candidate.peak, spread, self.has_lists, chunk)

    def least_limit(self, limit: Limit, seconds: float) -> float:
        """The lowest whose plan adds at most so much time."""
        leanest = self._menu.leanest(seconds)
        return self.need(limit, leanest) if leanest else self._plain_need(limit)

    def _plain_need(self, limit: Limit) -> float:
        plain = self.plain.schedule
        return plain.peak if limit.is_share else limit.need(plain.worst, 0, self.has_lists)

    def _while_guessing(self, limit: Limit) -> Choice | None:
        """A guess cannot show that there is room to spare, so the default's plan comes first."""
        names = self._reading.guesses.names
        if not names or limit.is_share or limit.is_checked or self._is_forced:
            return None
        lean = self._by_default()
        trace = lean.schedule.trace
        if limit.need(lean.schedule.peak, trace.spread, self.has_lists) > limit.bytes:
            return None
        note = f"The plan is leaner than the limit asks, since the size of {names[0]} is a guess."
        return replace(lean, notes=[note])

    def _under(self, ceiling: Limit) -> Choice:
        """The plain step, or else cheap chunks, or else any. No one asked, so it may be passed."""
        if self.plain.schedule.worst <= ceiling.bytes:
            return self.plain
        cheap = self._by_default()
        if ceiling.need(cheap.schedule.peak, cheap.schedule.trace.spread, False) <= ceiling.bytes:
            return cheap
        return fitting if (fitting := self._within(ceiling)).has_room else cheap

    def _within(self, limit: Limit) -> Choice:
        least = [] if limit.is_share else self._openings.unbounded
        if self._plain_need(limit) <= limit.bytes and not (self._is_forced or least):
            note = "Nothing is recomputed: the plain step fits the budget."
            return replace(self.plain, notes=[note] * (self.plain.schedule.peak >= self.stock_peak))
        self._ask(least, self._openings.all, has_ceiling=not least)
        fitting = self._menu.quickest(limit.bytes, lambda c: self.need(limit, c))
        if (best := fitting or self._menu.leanest()) is None:
            return replace(self.plain, has_room=False)
        # What is left under the limit lets ops overlap.
        most = limit.bytes * best.peak / max(self.need(limit, best), 1)
        schedule = ordering.schedule(best.trace(), min(most, self.plain.schedule.peak))
        return Choice(best.offer, schedule, is_ordered=True, has_room=bool(fitting))

    def _by_default(self) -> Choice:
        """The quickest plan that peaks no higher than the rule's, which is nearly the floor."""
        chosen = self._openings.by_rule(self.plain.schedule.peak)
        least = self._openings.unbounded if chosen else []
        rule = self._ask(least, chosen, has_ceiling=False).lowest
        rule = self.chunking.by_rule if self.chunking else rule
        best = self._menu.quickest(rule.peak, lambda candidate: candidate.peak) or rule
        return self._if_worth_it(best.offer, best.trace())

    def _ask(
        self, least: Sequence[Opening], most: Sequence[Opening], has_ceiling: bool
    ) -> Offer[Change]:
        """Fills the menu. Returns the offer with `most` open, which chunks start from."""
        start = self._openings.offer(most)
        items: list[Item] = [*self._openings.items(len(least))]
        items += [] if start in items else [start]

        def with_loops(offer: Offer[Change]) -> list[Offer[Change]]:
            return [opened(offer, chosen) for chosen in [least, most][len(least) == len(most) :]]

        if self._may_chunk:
            self.chunking = Chunking(self._reading, start, with_loops, self._taken, self.edits)
            items.append(self.chunking.lead())
        ceiling = self.plain.schedule.peak if has_ceiling and not self._is_forced else math.inf
        self._menu = Menu(items, self.step_seconds, ceiling)
        return start

    def _if_worth_it(self, offer: Offer[Change], trace: Trace) -> Choice:
        schedule = ordering.schedule(trace, 0)
        if self._is_forced or (len(trace.copied) and offer.change.chunked):
            return Choice(offer, schedule, is_ordered=True)
        loose = self.plain.schedule if offer is self.plain.offer else unordered(offer, trace)
        # Order alone is worth having where it frees gradients early, which takes their updates.
        around = self._reading.step.surroundings
        has_updates = around and any(effects.is_stateful(op.type) for op in around.rest)
        is_freeing = has_updates and schedule.peak <= DISAPPOINTING * loose.peak
        if schedule.peak < loose.peak and (len(trace.copied) or is_freeing):
            return Choice(offer, schedule, is_ordered=True)
        return Choice(offer, loose, is_ordered=False)
