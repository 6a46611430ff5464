"""The planner's entry points: one for each kind of objective."""

import copy
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .blocks import find_cuts, make_blocks
from .chain import Chain, Moves
from .frontier import Frontier, Point
from .mincut import MinCut
from .problem import Problem
from .simulator import Trace, simulate

# With k recomputations memory grows as the (k + 1)th root of depth (Gruslys et al., 2016). At a
# thousand blocks, a fourth would save two more checkpoints for a whole forward pass.
MOST_RECOMPUTATIONS = 3

# Peaks this close differ by less than the allocator's rounding, so the cheaper plan wins.
_TOLERANCE = 1.02
# Coarse blocks suit residual networks and transformers; fine ones suit U-Nets and plain stacks.
_REACHES = (3.0, 0.25)
_REMEMBERED = 8
NEAR = 1.25
# Local search adds little to a graph of more ops, so its looser plans can wait until needed.
_LARGE = 400


def between_checkpoints(problem: Problem) -> Trace:
    """Keeps the pinned tensors and recomputes the rest, but for the last segment."""
    everything = MinCut(problem, frozenset()).leanest()
    last = max((problem.producer[tensor] for tensor in problem.pinned), default=problem.forward)
    shorter = everything.copy()
    shorter[last + 1 :] = problem.least[last + 1 :]
    traces = [simulate(problem, drops) for drops in (shorter, everything)]
    return traces[traces[0].peak > traces[1].peak * _TOLERANCE]


def near_floor(problem: Problem) -> list[Point]:
    """The best plans by rising peak. A large graph's are searched only up to `NEAR` its floor."""
    return _searched(problem).frontier.points


def frontier(problem: Problem, is_nested: bool = False) -> list[Point]:
    """All the best plans. Or those near the floor, and nested ones below it."""
    return _extended(problem, is_nested).points


def nearly_lowest(points: Sequence[Point]) -> Point:
    return [point for point in points if point.peak <= points[0].peak * _TOLERANCE][-1]


def rough_floor(problem: Problem) -> int:
    """The lowest peak without the last few percent, which take a small graph most of the time."""
    return _Search(problem, most_polish=0).frontier.points[0].counted


# A step is often planned more than once: with its updates, at other budgets, on each replica.
@lru_cache(_REMEMBERED)
def _searched(problem: Problem) -> "_Search":
    return _Search(problem)


@lru_cache(_REMEMBERED)
def _extended(problem: Problem, is_nested: bool) -> Frontier:
    search = copy.copy(_searched(problem))
    search.frontier = search.frontier.copy()
    search.nest() if is_nested else search.complete()
    return search.frontier


class _Search:
    """Seeds a frontier from the chain's dynamic programme, and polishes it."""

    def __init__(self, problem: Problem, most_polish: int = 1500) -> None:
        self.frontier = Frontier(problem)
        self._problem = problem
        # A try takes time in proportion to the ops. These counts keep planning a large graph
        # linear, and below the time that TensorFlow takes to differentiate it.
        size = max(len(problem.ops), 1)
        self._effort = max(8, 50_000 // size)
        polish = min(4_000_000 // size**2, most_polish)
        self._blockings: list[Moves] = []
        self._put_off: list[tuple[Chain, float]] = []
        # A few free ops have only so many plans.
        polish = min(polish, 2 << min(int((problem.most > problem.least).sum()), 10))
        top = int(self.frontier.play(problem.least).memory.sum(axis=0).max(initial=0))
        if not problem.most.any():
            return
        for cuts in {tuple(find_cuts(problem, reach)): None for reach in _REACHES}:
            blocks = Moves(problem, make_blocks(problem, list(cuts), self.frontier.play))
            self._blockings.append(blocks)
            self._seed(blocks, top, depth=1, samples=int(np.clip(polish // 2, 36, 160)))
            # Again with finer units, which matter where checkpoints are small beside the top.
            self._seed(blocks, min(top, int(NEAR * self._lowest_total())), depth=1, samples=6)
        self.frontier.descend(1, self._effort)
        self.frontier.widen(polish)
        self.frontier.trade(polish)

    def complete(self) -> None:
        list(self.frontier.play_new(chain.plan(memory) for chain, memory in self._put_off))

    def nest(self) -> None:
        """Adds plans that go below the floor of one pass by recomputing ops more than once."""
        self.frontier.ceiling, top = self.frontier.points[0].peak, self._lowest_total()
        for blocks in self._blockings:
            self._seed(blocks, top, MOST_RECOMPUTATIONS, samples=12)
        self.frontier.descend(MOST_RECOMPUTATIONS, self._effort)

    def _lowest_total(self) -> int:
        """The lowest plan's peak over all devices together, which is what the chain counts."""
        lowest = simulate(self._problem, self.frontier.points[0].drops)
        return int(lowest.memory.sum(axis=0).max(initial=0))

    def _seed(self, blocks: Moves, top: int, depth: int, samples: int) -> None:
        """Plays the chain's plans from its least memory to `top`."""
        chain = Chain(blocks, top, depth)
        if (least := chain.least_memory) is not None:
            levels = np.geomspace(max(least, 1), max(top, 1), samples)
            if depth == 1 and len(self._problem.ops) > _LARGE:
                self._put_off += [(chain, memory) for memory in levels[levels > NEAR * least]]
                levels = levels[levels <= NEAR * least]
            list(self.frontier.play_new(chain.plan(memory) for memory in levels))
