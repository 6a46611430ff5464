"""Cuts the forward pass into a chain of blocks, and gives each block a few options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .mincut import MinCut
from .problem import Drops, Ints, Problem
from .simulator import Trace

# The chain's dynamic programme is quadratic in the blocks.
_MOST_BLOCKS = 192
# Rungs of the ladder of prices for memory. Each costs one maximum flow and one simulation.
_PRICES = 9


@dataclass(frozen=True)
class Option:
    """One way to treat a block, with the tensors that leave it kept."""

    drops: Drops
    kept: int
    """Bytes held from the block's forward pass until its backward pass."""
    peak: int
    """The most in use while it runs, either way, beyond what earlier blocks keep."""
    price: float


@dataclass(frozen=True)
class Block:
    ops: slice
    options: Sequence[Option]
    trunk: Option
    """Keeps what the block's outputs are computed from: its state after a segment's replay."""
    leanest: Option
    through: Option
    """Drops the block's outputs too, as in the middle of a segment."""
    exits: Sequence[tuple[int, int]]
    """The tensors that later blocks read and that `through` drops, each with its last block."""


def find_cuts(problem: Problem, reach: float) -> list[int]:
    """Where blocks start, and the end: positions that fewer bytes cross than any nearby.

    Nearby means within `reach` times those bytes, measured in saved bytes along the forward pass.
    A cut may hold any number of tensors, so every graph has some.
    """
    count = problem.forward
    change, saved = np.zeros(count + 2), np.zeros(count + 1)
    for tensor, readers in enumerate(problem.forward_readers):
        born, size = problem.producer[tensor] + 1, problem.sizes[tensor]
        is_saved = tensor in problem.saved
        if is_saved:
            saved[born] += size
        if readers:
            # A tensor that no gradient reads would be held for the cut alone.
            weight = size * (1.0 if is_saved else 1.5)
            change[born] += weight
            change[readers[-1] + 1] -= weight
    width, distance = change.cumsum()[:count], saved.cumsum()[:count]
    starts = np.maximum(np.searchsorted(distance, distance - reach * width, "left"), 1)
    stops = np.searchsorted(distance, distance + reach * width, "right")
    cuts = [0]
    for at in range(1, count):
        if distance[at] > distance[cuts[-1]] and width[at] <= width[starts[at] : stops[at]].min():
            cuts.append(at)
    if len(cuts) > _MOST_BLOCKS:
        groups = np.array_split(np.array(cuts[1:]), _MOST_BLOCKS - 1)
        cuts = [0, *(int(group[width[group].argmin()]) for group in groups)]
    return [*cuts, count]


def make_blocks(problem: Problem, cuts: list[int], play: Callable[[Drops], Trace]) -> list[Block]:
    """Finds every block's options at once, and reads their memory from whole simulated steps."""
    block_of = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    exits = {
        tensor: int(block_of[readers[-1]])
        for tensor, readers in enumerate(problem.forward_readers)
        if readers and block_of[readers[-1]] > block_of[problem.producer[tensor]]
    }
    inner = problem.most.copy()
    inner[[problem.producer[tensor] for tensor in exits]] = 0
    ladder = [
        drops & inner | problem.least for drops in MinCut(problem, set(exits)).ladder(_PRICES)
    ]
    on_trunk = _trunk(problem, exits)
    trunk = ladder[-1] & ~on_trunk | problem.least

    measured: dict[bytes, list[Option]] = {}
    for drops in (problem.least, *ladder, trunk):
        if drops.tobytes() not in measured:
            measured[drops.tobytes()] = _measure(play(drops), cuts, block_of)

    kept_anyway = np.zeros_like(inner)
    kept_anyway[problem.columns.producer[play(ladder[-1]).kept]] = 1
    through = problem.most & ~(kept_anyway & inner) | problem.least
    blocks = []
    for index, (start, stop) in enumerate(pairwise(cuts)):
        ops = slice(start, stop)
        leaving = [t for op in problem.ops[ops] for t in op.outputs if t in exits]
        options = {row[index].drops.tobytes(): row[index] for row in measured.values()}
        blocks.append(
            Block(
                ops,
                list(options.values()),
                measured[trunk.tobytes()][index],
                measured[ladder[-1].tobytes()][index],
                _through(problem, through, ops, leaving),
                [(t, exits[t]) for t in leaving if t in problem.droppable[problem.producer[t]]],
            )
        )
    return blocks


def _trunk(problem: Problem, exits: dict[int, int]) -> Drops:
    """Marks the ops that recomputing the blocks' outputs runs. The rest are side branches."""
    on_trunk = np.zeros(problem.forward, np.int8)
    needed = set(exits)
    for op in reversed(range(problem.forward)):
        if needed.intersection(problem.ops[op].outputs):
            on_trunk[op] = 1
            if problem.most[op]:
                needed.update(problem.ops[op].inputs)
    return on_trunk


def _through(problem: Problem, drops: Drops, ops: slice, leaving: list[int]) -> Option:
    needed = set(leaving)
    kept, price = 0, 0.0
    for op in reversed(range(ops.start, ops.stop)):
        wanted = [t for t in problem.ops[op].outputs if t in needed or t in problem.saved]
        lost = [t for t in wanted if drops[op] and t in problem.droppable[op]]
        kept += sum(problem.sizes[t] for t in wanted if t not in lost)
        if lost:
            price += problem.prices[op]
            needed.update(problem.ops[op].inputs)
    return Option(drops[ops], kept, 0, price)


def _measure(trace: Trace, cuts: list[int], block_of: Ints) -> list[Option]:
    """Splits a simulated step's memory and price among the blocks."""
    problem, count = trace.problem, len(cuts) - 1
    origin = problem.columns.producer[trace.tensor]
    kept = np.bincount(block_of[origin[trace.kept]], trace.size[trace.kept], count)
    price = np.bincount(block_of[trace.copied], problem.prices[trace.copied], count)

    # A backward tick belongs to the last block that still has a tensor to be read.
    buffers = np.flatnonzero((origin < problem.forward) & (trace.death < len(trace.ticks)))
    owner = np.zeros(len(trace.ticks), np.int64)
    np.maximum.at(owner, trace.death[buffers], block_of[origin[buffers]])
    owner = np.maximum.accumulate(owner[::-1])[::-1]
    owner[: problem.forward] = block_of
    peak = np.zeros(count)
    np.maximum.at(peak, owner, trace.memory.sum(axis=0) - (kept.cumsum() - kept)[owner])
    return [
        Option(trace.drops[start:stop], int(kept[index]), int(peak[index]), float(price[index]))
        for index, (start, stop) in enumerate(pairwise(cuts))
    ]
