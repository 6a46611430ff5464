"""The plans worth having: those that no other beats on both peak and price."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from .problem import Drops, Ints, Problem
from .simulator import Trace, simulate

# A checkpoint is moved at most this many ops in one move: about one layer with its activation.
_NEARBY = 12
# One tensor is traded for at most this many. More were rarely needed on random chains.
_TRADED = 3
# A random search ends after this many tries that found no better plan.
_PATIENCE = 300
# Seconds added to every price, so that an op that is free to move still has a weight.
_NO_TIME = 1e-12


@dataclass(frozen=True)
class Point:
    peak: int
    price: float
    drops: Drops
    slack: int
    spread: float
    bare: int
    """The peak without the scratch space of the loops over chunks."""
    beside: Ints
    runs: Ints
    """For each such loop, the most that is alive beside that space, and how often it runs."""

    @classmethod
    def of(cls, trace: Trace) -> "Point":
        problem, bare = trace.problem, trace.memory.copy()
        loops = np.array(list(problem.chunks), np.int64)
        ticks = np.flatnonzero(np.isin(trace.ticks, loops))
        ops = trace.ticks[ticks]
        devices, which = problem.columns.device[ops], np.searchsorted(loops, ops)
        bare[devices, ticks] -= problem.columns.scratch[ops]
        beside, runs = np.zeros_like(loops), np.bincount(which, minlength=len(loops))
        np.maximum.at(beside, which, bare[devices, ticks])
        rest = int(bare.max(initial=0))
        return cls(
            trace.peak, trace.price, trace.drops, trace.slack, trace.spread, rest, beside, runs
        )

    @property
    def counted(self) -> int:
        """The peak as the allocator is expected to count it."""
        return self.peak + self.slack


class Frontier:
    """Simulates plans, remembers the best, and improves them by local search."""

    def __init__(
        self, problem: Problem, points: Iterable[Point] = (), seen: Iterable[bytes] = ()
    ) -> None:
        self.problem = problem
        self.points = list(points)
        """By rising peak, and so by falling price."""
        self.ceiling = float("inf")
        """Plans that peak this high or higher are not remembered."""
        self._seen = set(seen)
        self._fruitless = 0

    def copy(self) -> "Frontier":
        return Frontier(self.problem, self.points, self._seen)

    def play(self, drops: Drops) -> Trace:
        trace = simulate(self.problem, drops)
        self._seen.add(drops.tobytes())
        at = bisect_right(self.points, trace.peak, key=lambda point: point.peak)
        beaten = at > 0 and self.points[at - 1].price <= trace.price
        self._fruitless += 1
        if not beaten and trace.peak < self.ceiling:
            self._fruitless = 0
            self.points = [
                *(point for point in self.points[:at] if point.peak < trace.peak),
                Point.of(trace),
                *(point for point in self.points[at:] if point.price < trace.price),
            ]
        return trace

    def play_new(self, plans: Iterable[Drops]) -> Iterator[Trace]:
        return (self.play(drops) for drops in plans if drops.tobytes() not in self._seen)

    def descend(self, depth: int, effort: int, start: Drops | None = None) -> None:
        """Lowers a peak by changing what is alive at it, in at most `effort` tries.

        It starts from the lowest plan unless given another.
        """
        best = self.play(self.points[0].drops if start is None else start)
        while effort > 0:
            for trace in islice(self.play_new(self._relief(best, depth)), effort):
                effort -= 1
                if _height(trace) < _height(best):
                    best = trace
                    break
            else:
                return

    def widen(self, effort: int) -> None:
        """Tries the neighbours of every plan on the frontier, in at most `effort` tries."""
        done: set[bytes] = set()
        generator = np.random.default_rng(0)
        while effort > 0:
            point = next((p for p in self.points if p.drops.tobytes() not in done), None)
            if point is None and self._fruitless > _PATIENCE:
                return
            if point is None:
                # A local optimum. Jump further off, by a fixed seed.
                free = np.flatnonzero(self.problem.most > self.problem.least)
                drops = self.points[generator.integers(len(self.points))].drops.copy()
                drops[generator.choice(free, min(len(free), 4))] ^= 1
                self.descend(1, _NEARBY, drops)
                effort -= _NEARBY
                continue
            done.add(point.drops.tobytes())
            neighbours = self._neighbours(simulate(self.problem, point.drops))
            effort -= sum(1 for _ in islice(self.play_new(neighbours), effort))

    def trade(self, effort: int) -> None:
        """Keeps a tensor that is dear to recompute, and drops cheap ones until the peak is back.

        One move at a time cannot do that, since the first half of a trade is never on the frontier.
        """
        problem, generator = self.problem, np.random.default_rng(0)
        freed = np.array([sum(problem.sizes[t] for t in outputs) for outputs in problem.droppable])
        dearness = (problem.prices[: problem.forward] + _NO_TIME) / np.maximum(freed, 1)

        def pick(ops: list[int], power: int) -> int:
            weights = dearness[ops] ** power
            return int(generator.choice(ops, p=weights / weights.sum()))

        self._fruitless = 0
        while effort > 0 and self._fruitless <= _PATIENCE:
            # Tight budgets leave the most to gain, so they are drawn most.
            point = self.points[int(len(self.points) * generator.random() ** 2)]
            trace = simulate(problem, point.drops)
            effort -= 1
            if not (copied := [op for op in trace.copied.tolist() if not problem.least[op]]):
                continue
            trace = self.play(_changed(_settled(trace), [], [kept := pick(copied, 1)]))
            for _ in range(_TRADED):
                held = [op for op in _held(trace, _settled(trace), 1) if op != kept]
                if trace.peak < point.peak or not held:
                    break
                trace = self.play(_changed(_settled(trace), [pick(held, -1)], []))
                effort -= 1

    def _relief(self, trace: Trace, depth: int) -> Iterator[Drops]:
        """Moves that may lower the peak: drop what it holds, or shorten a replay that fed it."""
        problem, drops = self.problem, _settled(trace)
        held = _held(trace, drops, depth)
        births = set(trace.birth[_at_peak(trace)].tolist())
        replayed = [
            op
            for replay in reversed(trace.replays)
            if not births.isdisjoint(replay)
            for op in trace.ticks[replay.start : replay.stop].tolist()
            if drops[op] > problem.least[op]
        ]
        replayed.sort(key=lambda op: sum(problem.sizes[t] for t in problem.droppable[op]))
        yield from (_changed(drops, [op], []) for op in held)
        yield from (_changed(drops, [], [op]) for op in replayed)
        yield from _swaps(drops, held, np.flatnonzero(drops > problem.least).tolist())

    def _neighbours(self, trace: Trace) -> Iterator[Drops]:
        problem, drops = self.problem, _settled(trace)
        kept = np.flatnonzero(drops < problem.most).tolist()
        dropped = np.flatnonzero(drops > problem.least).tolist()
        yield from (_changed(drops, [], [op]) for op in dropped if op in trace.copied)
        yield from (_changed(drops, [op], []) for op in kept)
        yield from _swaps(drops, kept, dropped)
        yield from (_changed(drops, pair, []) for pair in _nearby(kept, kept))
        yield from (_changed(drops, [], pair) for pair in _nearby(dropped, dropped))


def _at_peak(trace: Trace) -> Ints:
    device, tick = np.unravel_index(trace.memory.argmax(), trace.memory.shape)
    return trace.alive(int(device), int(tick))


def _held(trace: Trace, drops: Drops, depth: int) -> list[int]:
    """The forward ops whose outputs are alive at the peak, and can be dropped once more."""
    problem = trace.problem
    origins = dict.fromkeys(problem.columns.producer[trace.tensor[_at_peak(trace)]].tolist())
    return [op for op in origins if op < problem.forward and drops[op] < depth * problem.most[op]]


def _height(trace: Trace) -> tuple[int, int]:
    """The peak, then how many ticks come near it. A plan with fewer is nearer a lower peak."""
    return trace.peak, int((trace.memory > 0.99 * trace.peak).sum())


def _settled(trace: Trace) -> Drops:
    """A trace's drops, with every op added whose outputs the backward pass never sees.

    One more drop then recomputes from what is kept already, and does not keep something else.
    """
    unseen = trace.problem.most.copy()
    unseen[trace.problem.columns.producer[trace.kept]] = 0
    return np.maximum(trace.drops, unseen)


def _changed(drops: Drops, more: Iterable[int], less: Iterable[int]) -> Drops:
    changed = drops.copy()
    changed[list(more)] += 1
    changed[list(less)] -= 1
    return changed


def _nearby(firsts: list[int], seconds: list[int]) -> Iterator[tuple[int, int]]:
    allowed = set(seconds)
    for distance in range(1, _NEARBY + 1):
        for first in firsts:
            yield from ((first, op) for op in (first - distance, first + distance) if op in allowed)


def _swaps(drops: Drops, kept: list[int], dropped: list[int]) -> Iterator[Drops]:
    return (_changed(drops, [old], [new]) for old, new in _nearby(kept, dropped))
