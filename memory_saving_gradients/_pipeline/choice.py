"""Asks the passes for their offers, and picks the plan that the options ask for."""

import math
from dataclasses import replace
from functools import partial

from .._analysis import effects
from .._analysis.extract import Reading, spared_bytes
from .._analysis.folding import folded
from .._ops import traits
from .._planner import ordering, search
from .._planner.menu import Candidate, Menu, Offer
from .._planner.ordering import Schedule
from .._planner.simulator import Trace, simulate
from .._report import progress
from .._transforms.passes import PASSES
from .._transforms.protocol import Aim, Change, Choice, Context, Offers
from .hosting import HostSearch
from .limits import Limit

# A plan that leaves more than this share of the peak says why. Peaks vary by a tenth anyway.
DISAPPOINTING = 0.9


def unordered(offer: Offer[Change], trace: Trace | None = None) -> Schedule:
    """An offer's schedule as TensorFlow runs it when left alone, with the rows of `trace`."""
    extraction = replace(offer.change.extraction, problem=(trace or offer).problem)
    return ordering.unordered(simulate(folded(extraction), 0 * offer.problem.most))


def plain_choice(reading: Reading) -> Choice:
    offer = Change(reading.plain).offer(0)
    return Choice(offer, unordered(offer), is_ordered=False)


class Chooser:
    def __init__(self, context: Context) -> None:
        self.hosts: HostSearch | None = None
        self.context, self.passes = context, [kind(context) for kind in PASSES]
        self._reading, self.plain, plain = context.reading, context.plain, context.reading.plain
        self._is_forced = bool(plain.problem.least.any())
        self.has_lists = any(op.type in traits.LOOPS and n for op, n in plain.hidden.items())
        self.stock_peak = context.stock.schedule.peak + spared_bytes(plain)
        self.step_seconds = sum(op.cost for op in plain.problem.ops)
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
        offer = self._offers(Aim.MARKS).start
        if self._reading.selection.tensors:
            return self._if_worth_it(offer, search.between_checkpoints(offer.problem))
        return Choice(offer, unordered(offer), is_ordered=False)

    def need(self, limit: Limit, candidate: Candidate[Change]) -> float:
        problem = candidate.offer.problem
        spread = candidate.spread * problem.rounds_each_block
        chunk = 0 if self._reading.step.target.is_compiled else candidate.largest_chunk
        terms = (loop.block for loop in problem.chunks.values() if problem.rounds_each_block)
        return limit.need(candidate.peak, spread, self.has_lists, chunk, max(terms, default=0))

    def least_limit(self, limit: Limit, seconds: float) -> float:
        """The lowest whose plan adds at most so much time."""
        leanest = self._menu.leanest(seconds)
        return self.need(limit, leanest) if leanest else self._plain_need(limit)

    def _plain_need(self, limit: Limit) -> float:
        plain = self.plain.schedule
        if limit.is_share:
            return plain.peak
        spread = plain.trace.spread if plain.trace.problem.rounds_each_block else 0
        rounded = limit.with_one_rounded(plain.peak, spread)
        return max(limit.need(plain.worst, 0, self.has_lists), rounded)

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
        offers = self._offers(Aim.SHARE if limit.is_share else Aim.BYTES)
        must_change = self._is_forced or offers.is_required
        is_streamed = self.hosts and self.hosts.host.fixed
        if self._plain_need(limit) <= limit.bytes and not (must_change or is_streamed):
            note = "Nothing is recomputed: the plain step fits the budget."
            is_unchanged = self.plain.schedule.peak >= self.stock_peak
            return replace(self.plain, notes=[note] if is_unchanged else [])
        ceiling = math.inf if must_change else self.plain.schedule.peak
        self._menu = Menu(offers.items(), self.step_seconds, ceiling)
        need = partial(self.need, limit)
        fitting = self._menu.quickest(limit.bytes, need)
        if self.hosts:
            offer, peak = self.plain.offer, self.plain.schedule.peak
            plain = None if must_change else Candidate(offer, offer.problem.least, peak, 0)
            if hosted := self.hosts.choose(self._menu, plain, fitting, need, self.step_seconds):
                return hosted
        if (best := fitting or self._menu.leanest()) is None:
            return replace(self.plain, has_room=False)
        if not fitting and best.peak <= limit.bytes and best.offer.problem.rounds_each_block:
            best = best.with_smaller_chunks(limit.bytes)
        # What is left under the limit lets ops overlap.
        most = limit.bytes * best.peak / max(self.need(limit, best), 1)
        schedule = ordering.schedule(best.trace(), min(most, self.plain.schedule.peak))
        return Choice(best.offer, schedule, is_ordered=True, has_room=bool(fitting))

    def _by_default(self) -> Choice:
        """The quickest plan that peaks no higher than the rule's, which is nearly the floor."""
        offers = self._offers(Aim.DEFAULT)
        self._menu, rule = Menu(offers.items(), self.step_seconds, math.inf), offers.rule()
        best = self._menu.quickest(rule.peak, lambda candidate: candidate.peak) or rule
        return self._if_worth_it(best.offer, best.trace())

    def _offers(self, aim: Aim) -> Offers:
        plain = self.plain.offer
        offers = Offers(plain, lambda: [plain], lambda: plain.lowest)
        for own in self.passes:
            offers = own.offer(aim, offers)
        return offers

    def _if_worth_it(self, offer: Offer[Change], trace: Trace) -> Choice:
        schedule = ordering.schedule(trace, 0)
        if self._is_forced or (len(trace.copied) and offer.problem.chunks):
            return Choice(offer, schedule, is_ordered=True)
        loose = self.plain.schedule if offer is self.plain.offer else unordered(offer, trace)
        # Order alone is worth having where it frees gradients early, which takes their updates,
        # or keeps the gradients' loops from running side by side.
        step = self._reading.step
        rest = step.surroundings.rest if step.surroundings and not step.is_forward_only else ()
        has_updates = any(effects.is_stateful(op.type) for op in rest)
        has_loops = bool(offer.problem.chunks) and not step.is_forward_only
        is_freeing = (has_updates or has_loops) and schedule.peak <= DISAPPOINTING * loose.peak
        if schedule.peak < loose.peak and (len(trace.copied) or is_freeing):
            return Choice(offer, schedule, is_ordered=True)
        return Choice(offer, loose, is_ordered=False)
