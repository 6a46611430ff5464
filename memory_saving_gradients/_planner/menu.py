"""One frontier over all that the passes offer, from which every option picks its plan.

An *offer* is the step's problem with some change made: loops opened, or tensors in chunks. A
*candidate* is an offer with its drops and its chunks' rows. The candidates do not depend on the
limit, so no limit gives a plan that another limit's plan beats on both peak and time.

Finding and searching every offer would take long. So each stands behind a *lead*, which bounds
its peak and its time from below, and is followed only if it could still win.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from . import search
from .frontier import Point
from .problem import Drops, Problem, Recompute
from .simulator import Trace, simulate

logger = logging.getLogger("memory_saving_gradients")

T = TypeVar("T")

# The ratio from one peak to the next at which the chunks' rows are worked out.
_RUNG = 1.03
# A plan that takes twice the time of another must leave at most this share of its peak. A row at a
# time is hundreds of times slower, for next to no memory.
_NEARLY_AS_LEAN = 0.98
# Nor is a plan the floor if one so near it is this many times quicker.
_QUICKER_AT_THE_FLOOR = 1.5
# Nesting has not been seen to lower a floor by more. A thousand like blocks come to 3.3.
_MOST_GAIN_BY_NESTING = 4


@dataclass(frozen=True, eq=False)
class Offer(Generic[T]):
    problem: Problem
    seconds: float
    """What the change adds to the step, whatever the schedule and the chunks' rows."""
    change: T
    """What builds it."""
    least_rank: float = 0
    """The bound on time of the lead that it was found by."""

    @property
    def rank(self) -> float:
        """The offer's seconds as the search counts them. What a plan reports is `seconds`.

        No offer may beat its lead, or a plan would depend on which leads were followed.
        """
        return max(self.seconds, self.least_rank)

    @cached_property
    def points(self) -> list[Point]:
        return search.near_floor(self.problem)

    @cached_property
    def lowest(self) -> "Candidate[T]":
        """The lowest peak with each op recomputed at most once, and the rows as offered."""
        point = search.nearly_lowest(self.points)
        turns = sum(chunks.seconds(chunks.rows) for chunks in self.problem.chunks.values())
        return Candidate(self, point.drops, point.counted, self.rank + point.price + turns)

    @cached_property
    def floor(self) -> int:
        """The lowest peak of any point, when every loop takes one row at a time."""
        fewest = np.array([chunks.scratch(1) for chunks in self.problem.chunks.values()])
        return min(int((point.beside + fewest).max(initial=point.bare)) for point in self.points)


@dataclass(frozen=True, eq=False)
class Candidate(Generic[T]):
    offer: Offer[T]
    drops: Drops
    peak: int
    seconds: float
    """Its extra time as the search counts it, with its offer's rank and a policy's preferences."""
    spread: float = 0
    """As `Trace.spread`."""
    rows: Mapping[int, int] = field(default_factory=dict)
    """By op, where they are not as offered."""

    @property
    def largest_chunk(self) -> int:
        """The bytes of the largest chunk. One row cannot be made smaller, and does not count."""
        loops = ((self.rows.get(at, c.rows), c) for at, c in self.offer.problem.chunks.items())
        return max((c.largest * rows // c.length for rows, c in loops if rows > 1), default=0)

    def trace(self) -> Trace:
        return simulate(self.offer.problem.with_rows(self.rows), self.drops)

    def with_smaller_chunks(self, limit: float) -> "Candidate[T]":
        """The plan with chunks that would fit the limit at twice their size, if its peak stays.

        At a floor that some other op sets, each loop fills all the room below that floor. But the
        allocator may count a chunk twice, and hands the gap that a loop leaves to a later block
        whole. Under a limit of 22, a loop beside 2 thus gets 10, where a floor of 19 gave it 17.
        """
        trace, rows = self.trace(), {}
        loops = trace.problem.chunks.items()
        for (at, loop), beside in zip(loops, Point.of(trace).beside, strict=True):
            fitting = (limit - beside - loop.fixed) * loop.length // max(2 * loop.growing, 1)
            turns = math.ceil(loop.length / np.clip(fitting, 1, loop.rows))
            rows[at] = math.ceil(loop.length / turns)
        more = sum(loop.seconds(rows[at]) - loop.seconds(loop.rows) for at, loop in loops)
        smaller = replace(self, rows=rows, seconds=self.seconds + more)
        return smaller if smaller.trace().peak == trace.peak else self


class Lead(NamedTuple):
    seconds: float
    peak: float
    follow: Callable[[], Iterable["Item"]]


Item: TypeAlias = Offer[Any] | Lead | Candidate[Any]


class Menu(Generic[T]):
    def __init__(self, items: Iterable[Item], step_seconds: float, ceiling: float) -> None:
        """No candidate counts that peaks above `ceiling`."""
        self._step_seconds, self._ceiling = step_seconds, ceiling
        self._leads: list[Lead] = []
        self._best: list[Candidate[T]] = []
        """By rising peak, and so by falling time."""
        self._add(items)

    def quickest(self, limit: float, need: Callable[[Candidate[T]], float]) -> Candidate[T] | None:
        """The quickest plan whose `need`, which is at least its peak, is within the limit."""
        while True:
            best = next((c for c in reversed(self._best) if need(c) <= limit), None)
            seconds = best.seconds if best else math.inf
            leads = [
                lead
                for lead in self._leads
                if (lead.peak <= limit and lead.seconds < seconds)
                or (best and self._is_far_quicker(lead, best))
            ]
            if not leads:
                floor = self.leanest() if best and self._is_wasteful(best) else None
                return None if best and floor and best.peak < floor.peak else best
            self._follow(min(leads, key=lambda lead: lead.seconds))

    def leanest(self, seconds: float = math.inf) -> Candidate[T] | None:
        """The plan with the lowest peak among those that add at most so much time."""
        while True:
            quick = (c for c in self._best if c.seconds <= seconds and not self._is_wasteful(c))
            best = next(quick, None)
            peak = best.peak if best else self._ceiling
            leads = [
                lead
                for lead in self._leads
                if (lead.peak <= peak and lead.seconds <= seconds)
                or (best and self._is_far_quicker(lead, best))
            ]
            if not leads:
                return best
            self._follow(min(leads, key=lambda lead: lead.peak))

    def _is_wasteful(self, candidate: Candidate[T]) -> bool:
        """Whether another candidate is nearly as lean and far quicker."""
        return any(self._is_far_quicker(other, candidate) for other in self._best)

    def _is_far_quicker(self, other: Candidate[T] | Lead, candidate: Candidate[T]) -> bool:
        """Whether `other` is nearly as lean as the candidate, in much less time."""
        slow, quick = (self._step_seconds + own.seconds for own in (candidate, other))
        is_near = _NEARLY_AS_LEAN * other.peak <= candidate.peak
        return is_near and slow > _QUICKER_AT_THE_FLOOR * quick

    def _follow(self, lead: Lead) -> None:
        self._leads.remove(lead)
        self._add(lead.follow())

    def _add(self, items: Iterable[Item]) -> None:
        found = list(self._best)
        for item in items:
            if isinstance(item, Offer):
                peak = item.problem.least_peak
                self._leads.append(Lead(item.rank, peak, partial(self._unsearched, item, peak)))
            elif isinstance(item, Lead):
                self._leads.append(item)
            elif item.peak <= self._ceiling:
                found.append(item)
        self._best = _unbeaten(found)

    def _unsearched(self, offer: Offer[T], peak: int) -> Iterator[Item]:
        """Yields an offer's plans that recompute only what they must, which often fit."""
        point = Point.of(simulate(offer.problem, offer.problem.least))
        yield from self._candidates(offer, [point])
        yield Lead(offer.rank + point.price, peak, partial(self._searched, offer, peak))

    def _searched(self, offer: Offer[T], peak: int) -> Iterator[Item]:
        found, lowest = self._candidates(offer, offer.points), offer.lowest
        logger.debug("An offer's floor is %d bytes, for %.3g s.", found[0].peak, found[0].seconds)
        yield from found
        above = search.NEAR * min(point.bare for point in offer.points)
        yield Lead(offer.rank, above, partial(self._looser, offer, above))
        peak = max(peak, found[0].peak // _MOST_GAIN_BY_NESTING)
        yield Lead(lowest.seconds, peak, partial(self._nested, offer, found[0].peak))

    def _looser(self, offer: Offer[T], above: float) -> Iterator[Item]:
        found = self._candidates(offer, search.frontier(offer.problem))
        return (candidate for candidate in found if candidate.peak >= above)

    def _nested(self, offer: Offer[T], floor: int) -> Iterator[Item]:
        """Recomputes ops more than once, and so also the loops that their gradients run again."""
        problem = offer.problem.with_rows(dict.fromkeys(offer.problem.chunks, 1))
        ops = (
            replace(op, recompute=Recompute.MAY) if op.chunks and op.chunks.may_repeat else op
            for op in problem.ops
        )
        deep = replace(offer, problem=replace(problem, ops=tuple(ops)))
        found = self._candidates(deep, search.frontier(deep.problem, is_nested=True))
        logger.debug("Nested, %d bytes become %d.", floor, found[0].peak)
        # None may beat its lead, or a plan would depend on which leads were followed.
        return (replace(c, seconds=max(c.seconds, offer.lowest.seconds)) for c in found)

    def _candidates(self, offer: Offer[T], points: Iterable[Point]) -> list[Candidate[T]]:
        found = _unbeaten(c for point in points for c in _with_rows(offer, point))
        near = [c for c in found if _NEARLY_AS_LEAN * c.peak <= found[0].peak]
        most = self._step_seconds + 2 * near[-1].seconds
        return [candidate for candidate in found if candidate.seconds <= most]


def _unbeaten(candidates: Iterable[Candidate[T]]) -> list[Candidate[T]]:
    best: list[Candidate[T]] = []
    for candidate in sorted(candidates, key=lambda c: (c.peak, c.seconds)):
        if not best or candidate.seconds < best[-1].seconds:
            best.append(candidate)
    return best


def _with_rows(offer: Offer[T], point: Point) -> Iterator[Candidate[T]]:
    """Yields a plan at a ladder of peaks, where each loop has the largest chunks that fit.

    Say that the step peaks at 60 without its loops, and that a loop of 100 rows, at 1 a row, runs
    beside 40. It gets 20 rows at a peak of 60. At 80 it could have 40, and takes 34, which also
    make three turns.
    """
    seconds, loops = offer.rank + point.price, offer.problem.chunks
    if not loops:
        yield Candidate(offer, point.drops, point.counted, seconds, point.spread)
        return
    length, offered, most, fixed, growing, largest, turn, kept = (
        np.array([getattr(chunks, name) for chunks in loops.values()], float)
        for name in ("length", "rows", "most_rows", "fixed", "growing", "largest", "turn", "kept")
    )
    beside, row = point.beside + fixed, np.maximum(growing, 1) / length
    low = max(point.bare, (beside + row).max())
    rungs = math.log(max((beside + growing).max() / low, 1), _RUNG) + 2
    ladder = np.outer(low * _RUNG ** np.arange(rungs), np.ones_like(length))
    peaks = np.vstack([ladder, point.peak - kept * np.ceil(length / offered)])
    # One byte makes up for the rounding of the offered rows' own scratch.
    rows = np.clip(np.floor((peaks + 1 - beside) / row), 1, most)
    turns = np.unique(np.ceil(length / rows), axis=0)
    rows = np.ceil(length / turns)
    used = beside + np.floor(growing * rows / length) + kept * turns
    peaks = np.maximum(used.max(axis=1), point.bare)
    blocks = np.array([chunks.block for chunks in loops.values()], float)
    squares = (row * rows * largest * rows / length + blocks**2).max(axis=1)
    for own, peak, more, square in zip(
        rows, peaks, turns @ (turn * point.runs), squares, strict=True
    ):
        spread = math.sqrt(point.spread**2 + square)
        sized = dict(zip(loops, own.astype(int).tolist(), strict=True))
        yield Candidate(offer, point.drops, int(peak) + point.slack, seconds + more, spread, sized)
