"""Chooses options and segments along the chain of blocks, by dynamic programming.

This follows Gruslys et al. (2016), with options for each block as in Zhao et al. (2023). Its
memory figures are estimates: the simulator judges each plan that comes out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .blocks import Block, Option
from .problem import Drops, Problem

Prices = NDArray[np.float32]


class _Move(NamedTuple):
    """One way to begin at a block: one of its options, or (None) a segment to replay."""

    option: Option | None
    stop: int
    kept: int
    peak: int
    price: float


class Chain:
    """The cheapest plan for each amount of memory up to `top`, recomputing at most `depth` times.

    `_tables[d][start, end, m]` is the least price of the backward pass of blocks `start` up to
    `end`, in `m` units of memory and with `d` recomputations left. The outermost table has one
    end only, the chain's.
    """

    def __init__(self, problem: Problem, blocks: Sequence[Block], top: int, depth: int) -> None:
        self._problem, self._blocks, self._depth = problem, blocks, depth
        # Nested tables have one more axis, and must be coarser to be filled in about a second.
        self._units = 512 if depth == 1 else 160
        self._unit = max(top, 1) / (self._units - 1)
        self._moves = [self._moves_from(start) for start in range(len(blocks))]
        self._columns = [
            [np.array(column) for column in list(zip(*moves, strict=True))[1:]]
            for moves in self._moves
        ]
        self._tables: dict[int, Prices] = {}
        self._best: dict[tuple[int, int, int, int], _Move] = {}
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
        pending = [(self._depth, 0, len(self._blocks), self._round(memory))]
        while pending:
            level, start, end, units = state = pending.pop()
            if start == end or level == 0:
                continue
            if state not in self._best:
                self._best[state] = self._best_move(*state)
            option, stop, kept, _, _ = self._best[state]
            if option:
                self._apply(drops, start, option, level)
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

    def _round(self, size: float) -> int:
        return min(max(round(size / self._unit), int(size > 0)), self._units)

    def _moves_from(self, start: int) -> list[_Move]:
        moves = [
            _Move(
                option, start + 1, self._round(option.kept), self._round(option.peak), option.price
            )
            for option in self._blocks[start].options
        ]
        crossing: list[tuple[int, int]] = []
        held = inside = peak = 0
        price = 0.0
        for index in range(start, len(self._blocks)):
            block, last = self._blocks[index], self._blocks[index].leanest
            crossing = [(tensor, reader) for tensor, reader in crossing if reader > index]
            if index > start:
                kept = inside + last.kept + sum(self._problem.sizes[t] for t, _ in crossing)
                top = self._round(max(peak, held + last.peak))
                if top == self._units and self._depth == 1:
                    break
                moves.append(_Move(None, index + 1, self._round(kept), top, price + last.price))
            crossing += block.exits
            inside += block.through.kept
            price += block.through.price
            peak = max(peak, held + block.trunk.peak)
            held += block.trunk.kept
        return moves

    def _fill(self, level: int) -> None:
        count, units = len(self._blocks), self._units
        outermost = level == self._depth
        ends = [count] if outermost else range(count + 1)
        table = self._tables[level] = np.full((count + 1, len(ends), units), np.inf, np.float32)
        table[ends, range(len(ends))] = 0
        for start in reversed(range(count)):
            for option, stop, kept, peak, price in self._moves[start]:
                nested = level > 1 and option is None
                least = kept if nested else max(kept, peak)
                own = self._tables[level - 1][start, stop, least:] + price if nested else price
                if least < units:
                    rows = slice(0 if outermost else stop, None)
                    best = table[start, rows, least:]
                    np.minimum(best, table[stop, rows, least - kept : units - kept] + own, out=best)

    def _best_move(self, level: int, start: int, end: int, units: int) -> _Move:
        row = 0 if level == self._depth else end

        moves, (stop, kept, peak, price) = self._moves[start], self._columns[start]
        inner = np.where(peak <= units, 0.0, np.inf)
        if level > 1:
            is_segment = stop > start + 1
            inner[is_segment] = self._tables[level - 1][start, stop[is_segment], units]
        rest = self._tables[level][stop, row, np.maximum(units - kept, 0)]
        return moves[int(np.where(kept <= units, price + inner + rest, np.inf).argmin())]
