"""The liveness simulator: plays a step under given drops, one op at a time, and counts bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from .problem import Drops, Ints, Problem

_GONE = -1


@dataclass(frozen=True)
class Trace:
    """One simulated step.

    A tick runs one op. A buffer is one computed value of a tensor. The originals' buffers have
    their tensors' numbers, and the copies come after them.
    """

    problem: Problem
    drops: Drops
    ticks: Ints
    """The op that each tick runs. After the forward pass, a forward op is a copy."""
    reads: Sequence[tuple[int, ...]]
    """The buffers that each tick reads."""
    replays: Sequence[range]
    """The runs of ticks that recompute. Each ends at the backward op that needed it."""
    tensor: Ints
    size: Ints
    birth: Ints
    death: Ints
    """For each buffer: its tensor, its bytes, and the first and last tick that it is alive."""
    memory: Ints
    """Bytes in use, by device and tick."""

    @cached_property
    def peak(self) -> int:
        return int(self.memory.max(initial=0))

    @cached_property
    def copied(self) -> Ints:
        """The ops that are run again, once for each run."""
        backward = self.ticks[self.problem.forward :]
        return backward[backward < self.problem.forward]

    @cached_property
    def price(self) -> float:
        return float(self.problem.prices[self.copied].sum())

    @cached_property
    def kept(self) -> Ints:
        """The forward tensors whose originals live into the backward pass."""
        turn = self.problem.forward
        return np.flatnonzero((self.birth < turn) & (self.death >= turn))

    @property
    def slack(self) -> int:
        """The allocator's expected waste. Only copies churn the heap."""
        return self.problem.slack if len(self.copied) else 0

    @cached_property
    def spread(self) -> float:
        """The root of the sum of the squares of the blocks at the peak, but for those of chunks.

        Each may waste up to its own size, as rounding or as a hole. This is the scale of the sum.
        """
        if not self.memory.size:
            return 0
        device, tick = map(int, np.unravel_index(self.memory.argmax(), self.memory.shape))
        op = self.problem.ops[self.ticks[tick]]
        pieces = [] if op.chunks else [op.scratch / op.pieces] * op.pieces
        blocks = np.append(self.size[self.alive(device, tick)], pieces)
        return float(np.linalg.norm(blocks))

    def alive(self, device: int, tick: int) -> Ints:
        """The buffers on a device at a tick, largest first."""
        columns = self.problem.columns
        here = columns.device[columns.producer[self.tensor]] == device
        alive = np.flatnonzero(here & (self.birth <= tick) & (self.death >= tick) & (self.size > 0))
        return alive[np.argsort(-self.size[alive], kind="stable")]


def simulate(problem: Problem, drops: Drops) -> Trace:
    """Recomputes each dropped tensor as late as possible: just before an op reads it."""
    inputs, producer, droppable = problem.columns.inputs, problem.producer, problem.droppable
    remaining = drops.tolist()
    tensor = list(range(len(problem.sizes)))
    birth = list(producer)
    current = list(tensor)
    ticks = list(range(problem.forward))
    reads = inputs[: problem.forward]
    replays = []

    for op in np.flatnonzero(drops).tolist():
        for output in droppable[op]:
            current[output] = _GONE
    moved = _moved(problem, remaining)
    for op in moved:
        reads[op] = ()

    # Most backward ops read only gradients, and pass as they are.
    start = problem.forward
    for reader in problem.columns.readers:
        missing = [t for t in inputs[reader] if current[t] == _GONE]
        ticks += range(start, reader)
        reads += inputs[start:reader]
        start, replay = reader + 1, set[int]()
        while missing:
            op = producer[missing.pop()]
            if op not in replay:
                replay.add(op)
                missing += [t for t in inputs[op] if current[t] == _GONE]
        if replay:
            replays.append(range(len(ticks), len(ticks) + len(replay)))
            for op in sorted(replay):
                reads.append(tuple([current[t] for t in inputs[op]]))
                for output in problem.ops[op].outputs:
                    if current[output] == _GONE:
                        current[output] = len(tensor)
                    tensor.append(output)
                    birth.append(len(ticks))
                ticks.append(op)
        reads.append(tuple([current[t] for t in inputs[reader]]))
        ticks.append(reader)
        for op in replay:
            remaining[op] -= 1
            if remaining[op]:
                for output in droppable[op]:
                    current[output] = _GONE

    ticks += range(start, len(inputs))
    reads += inputs[start:]
    arrays = [np.array(values, np.int64) for values in (ticks, tensor, birth)]
    late = problem.columns.late
    turns = np.flatnonzero(arrays[0] >= problem.forward)
    arrays[2][late] = turns[problem.columns.producer[late] - problem.forward]
    size = problem.columns.sizes[arrays[1]]
    size[[output for op in moved for output in problem.ops[op].outputs]] = 0
    death, memory = _count(problem, reads, size, *arrays)
    return Trace(
        problem, drops, arrays[0], reads, replays, arrays[1], size, arrays[2], death, memory
    )


def _moved(problem: Problem, drops: list[int]) -> set[int]:
    """The early ops whose originals nothing reads any more, so that TensorFlow prunes them."""
    moved: set[int] = set()
    for op in reversed(problem.columns.early):
        outputs = problem.ops[op].outputs
        if (
            drops[op]
            and problem.droppable[op] == outputs
            and all(moved.issuperset(problem.forward_readers[t]) for t in outputs)
        ):
            moved.add(op)
    return moved


def _count(
    problem: Problem,
    reads: Sequence[tuple[int, ...]],
    size: Ints,
    ticks: Ints,
    tensor: Ints,
    birth: Ints,
) -> tuple[Ints, Ints]:
    """Each buffer's last tick, and the bytes in use on each device at each tick."""
    columns, count = problem.columns, len(ticks)
    read = np.fromiter(chain.from_iterable(reads), np.int64)
    reader = np.repeat(np.arange(count), np.fromiter(map(len, reads), np.int64, count))
    death = birth.copy()
    np.maximum.at(death, read, reader)
    death[columns.results] = count

    device = columns.device[columns.producer[tensor]]
    change = np.zeros((len(problem.overhead), count + 2), np.int64)
    np.add.at(change, (device, birth), size)
    np.subtract.at(change, (device, death + 1), size)
    memory = change.cumsum(axis=1)[:, :count] + np.array(problem.overhead)[:, None]

    own = columns.scratch[ticks]
    reused = (death[read] == reader) & (size[read] == columns.reusable[ticks[reader]])
    own[reader[reused]] -= size[read[reused]]
    memory[columns.device[ticks], np.arange(count)] += own
    return death, memory
