"""Chooses options and segments along the chain of blocks, by dynamic programming.

This follows Gruslys et al. (2016), with options for each block as in Zhao et al. (2023). Its
memory figures are estimates: the simulator judges each plan that comes out.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .blocks import Block, Option
from .problem import Drops, Ints, Problem

Prices = NDArray[np.float32]


class Moves:
    """The ways to begin at each block: each of its options, and then each segment to replay.

    A way is a row of where it stops, the bytes that it keeps, its peak and its price.
    """

    def __init__(self, problem: Problem, blocks: Sequence[Block]) -> None:
        self.problem, self.blocks = problem, blocks
        self.rows = [np.array(list(self._from(start)), float) for start in range(len(blocks))]

    def _from(self, start: int) -> Iterator[tuple[int, int, int, float]]:
        yield from ((start + 1, o.kept, o.peak, o.price) for o in self.blocks[start].options)
        leaving = Counter[int]()
        held = inside = peak = crossing = 0
        price = 0.0
        for index, block in enumerate(self.blocks[start:], start):
            crossing, last = crossing - leaving[index], block.leanest
            if index > start:
                kept = inside + last.kept + crossing
                yield index + 1, kept, max(peak, held + last.peak), price + last.price
            for tensor, reader in block.exits:
                crossing += self.problem.sizes[tensor]
                leaving[reader] += self.problem.sizes[tensor]
            inside += block.through.kept
            price += block.through.price
            peak = max(peak, held + block.trunk.peak)
            held += block.trunk.kept


class Chain:
    """The cheapest plan for each amount of memory up to `top`, recomputing at most `depth` times.

    `_tables[d][start, end, m]` is the least price of the backward pass of blocks `start` up to
    `end`, in `m` units of memory and with `d` recomputations left. The outermost table has one
    end only, the chain's.
    """

    def __init__(self, moves: Moves, top: int, depth: int) -> None:
        self._problem, self._blocks, self._depth = moves.problem, moves.blocks, depth
        # Nested tables have one more axis, and must be coarser to be filled in about a second.
        self._units = 512 if depth == 1 else 160
        self._unit = max(top, 1) / (self._units - 1)
        self._moves = [
            (rows[:, 0].astype(int), self._round(rows[:, 1]), self._round(rows[:, 2]), rows[:, 3])
            for rows in moves.rows
        ]
        self._tables: dict[int, Prices] = {}
        self._best: dict[tuple[int, int, int, int], int] = {}
        for level in range(1, depth + 1):
            self._fill(level)

    @property
    def least_memory(self) -> int | None:
        """The least memory that any plan fits in."""
        feasible = np.flatnonzero(np.isfinite(self._tables[self._depth][0, 0]))
        return int(np.ceil(feasible[0] * self._unit)) if len(feasible) else None

    def plan(self, memory: float) -> Drops:
        """The cheapest drops that fit in `memory`, which lies between the least and the top."""
        drops = np.zeros(self._problem.forward, np.int8)
        pending = [(self._depth, 0, len(self._blocks), int(self._round(memory)))]
        while pending:
            level, start, end, units = state = pending.pop()
            if start == end or level == 0:
                continue
            if state not in self._best:
                self._best[state] = self._best_move(*state)
            stop, kept = (int(column[self._best[state]]) for column in self._moves[start][:2])
            if stop == start + 1:
                self._apply(drops, start, self._blocks[start].options[self._best[state]], level)
            else:
                for index in range(start, stop):
                    block = self._blocks[index]
                    last = index == stop - 1
                    self._apply(drops, index, block.leanest if last else block.through, level)
                    for tensor, reader in block.exits:
                        if reader >= stop and not last:
                            drops[self._problem.producer[tensor]] -= 1
                pending.append((level - 1, start, stop, units))
            pending.append((level, stop, end, units - kept))
        limit = self._depth * self._problem.most
        return np.clip(drops, self._problem.least, limit).astype(np.int8)

    def _apply(self, drops: Drops, index: int, option: Option, level: int) -> None:
        block = self._blocks[index]
        # A replay skips side branches, so dropping them again would only waste a run.
        side = block.trunk.drops & (drops[block.ops] > 0) if level < self._depth else 0
        drops[block.ops] += option.drops & ~side

    def _round(self, size: ArrayLike) -> Ints:
        units = np.maximum(np.rint(np.divide(size, self._unit)), np.greater(size, 0))
        return np.minimum(units, self._units).astype(np.int64)

    def _fill(self, level: int) -> None:
        count, units = len(self._blocks), self._units
        outermost = level == self._depth
        ends = [count] if outermost else range(count + 1)
        table = self._tables[level] = np.full((count + 1, len(ends), units), np.inf, np.float32)
        table[ends, range(len(ends))] = 0
        for start in reversed(range(count)):
            columns = (column.tolist() for column in self._moves[start])
            for stop, kept, peak, price in zip(*columns, strict=True):
                nested = level > 1 and stop > start + 1
                least = kept if nested else max(kept, peak)
                if least < units:
                    own = self._tables[level - 1][start, stop, least:] + price if nested else price
                    rows = slice(0 if outermost else stop, None)
                    best = table[start, rows, least:]
                    np.minimum(best, table[stop, rows, least - kept : units - kept] + own, out=best)

    def _best_move(self, level: int, start: int, end: int, units: int) -> int:
        row = 0 if level == self._depth else end
        stop, kept, peak, price = self._moves[start]
        inner = np.where(peak <= units, 0.0, np.inf)
        if level > 1:
            is_segment = stop > start + 1
            inner[is_segment] = self._tables[level - 1][start, stop[is_segment], units]
        rest = self._tables[level][stop, row, np.maximum(units - kept, 0)]
        return int(np.where(kept <= units, price + inner + rest, np.inf).argmin())
