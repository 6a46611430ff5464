"""Decides which ticks wait for which, so that a parallel executor keeps to the simulated peak.

TensorFlow starts an op as soon as its inputs exist. That breaks a plan in two ways: an op may
run far ahead of its place, as every copy would, and a slow op may lag and hold its inputs and
scratch space while later ops allocate. Ordering every op costs a CPU a fifth of its speed, so
ticks are held back only as far as the memory limit demands.
"""

from dataclasses import dataclass, replace

import numpy as np

from .problem import Ints
from .simulator import Trace

# In ticks: how far an op is taken to lag at most, how far it may run ahead unwatched, and how far
# it may be let ahead where memory allows. Tuned on ResNets and GPTs on a two-core CPU. A GPU runs
# its kernels in one stream, so these bounds can only be too careful there.
_LAG = 48
NEAR = 12
_LEAD = 64


@dataclass(frozen=True)
class Schedule:
    trace: Trace
    gates: dict[int, int]
    """Ticks that would start too soon, each with the tick to wait for. -1 is the loss."""
    fences: tuple[tuple[int, int], ...]
    """Pairs of ticks that must not overlap."""
    memory: Ints
    """Bytes in use by device and tick, with the overlap that is left and the allocator's slack."""
    worst: int
    """The peak if every op that no fence holds were to lag at once, or to run ahead."""

    @property
    def peak(self) -> int:
        return int(self.memory.max(initial=0))


def schedule(trace: Trace, limit: float) -> Schedule:
    """Orders the ticks so that no overlap takes a device past `limit`, or past the trace's peak."""
    ordered = _Orderer(trace, max(limit - trace.slack, trace.peak), gated=True).run()
    return replace(ordered, memory=ordered.memory + trace.slack)


def unordered(trace: Trace, lagging: int = 1) -> Schedule:
    """The step as TensorFlow runs it when left alone, if so many ops lag at a time."""
    return _Orderer(trace, float("inf"), gated=False, lagging=lagging).run()


class _Orderer:
    def __init__(self, trace: Trace, limit: float, gated: bool, lagging: int = 1) -> None:
        self._trace, self._limit, self._gated, self._lagging = trace, limit, gated, lagging
        self._is_serial = trace.problem.is_serial
        self._ops = [trace.problem.ops[op] for op in trace.ticks.tolist()]
        self._birth, self._death = trace.birth.tolist(), trace.death.tolist()
        self._size = trace.size.tolist()
        # What is likely in use at each tick, and what could be if every unfenced tick lagged.
        self._memory, self._worst = trace.memory.copy(), trace.memory.copy()
        self._replay = {tick: replay for replay in trace.replays for tick in replay}
        self._allocated = np.bincount(trace.birth, trace.size, len(self._ops)).tolist()
        self._original = {
            op: tick for tick, op in enumerate(trace.ticks.tolist()) if tick not in self._replay
        }
        self._replay_gates: dict[range, int] = {}
        # For each tick: the length of the longest chain of waits that ends in it; the tick that a
        # gate there waits for, which ends the longest chain so far; and a bit for each of the last
        # ticks that is sure to be over.
        self._depth: list[int] = []
        self._anchors: list[int] = []
        self._over: list[int] = []

    def run(self) -> Schedule:
        gates, fences = {}, []
        for tick, op in enumerate(self._ops):
            after = [self._birth[buffer] for buffer in self._trace.reads[tick]]
            if op.follows >= 0 and tick not in self._replay:
                after.append(self._original[op.follows])
            gate = self._gate(tick, max(after, default=-1)) if self._gated else None
            if gate is not None:
                gates[tick] = gate
                after += [gate] if gate >= 0 else []
            for earlier in () if self._is_serial else self._laggards(tick, after):
                fences.append((earlier, tick))
                after.append(earlier)
            self._record(tick, after)
        hasty = 0 if self._gated or self._is_serial else self._hasty_peak()
        worst = max(int(self._worst.max(initial=0)), hasty)
        return Schedule(self._trace, gates, tuple(fences), self._memory, worst)

    def _hasty_peak(self) -> int:
        """The peak if every op ran as soon as its inputs exist.

        All that is made of weights alone, such as their casts or a decayed momentum, is then there
        from the start.
        """
        trace, columns = self._trace, self._trace.problem.columns
        depth = np.array([*self._depth, max(self._depth, default=0)], np.int64)
        first = depth[trace.birth]
        last = np.maximum(first, depth[trace.death])
        for tick, buffers in enumerate(trace.reads):
            for buffer in buffers:
                last[buffer] = max(last[buffer], depth[tick])
        device = columns.device[columns.producer[trace.tensor]]
        change = np.zeros((len(trace.memory), depth[-1] + 2), np.int64)
        np.add.at(change, (device, first), trace.size)
        np.subtract.at(change, (device, last + 1), trace.size)
        return int((change.cumsum(axis=1).max(axis=1) + trace.problem.overhead).max())

    def _gate(self, tick: int, ready: int) -> int | None:
        """The tick to wait for, if this one could otherwise start long before its place."""
        replay = self._replay.get(tick)
        if replay is not None:
            if ready >= replay.start:
                return None
            if replay not in self._replay_gates:
                gate = self._head_start(replay, earliest=self._trace.problem.forward)
                self._replay_gates[replay] = gate if gate >= self._trace.problem.forward else -1
            return self._replay_gates[replay]
        ready = -1 if self._ops[tick].is_regrouped else ready
        if tick - ready <= NEAR or not self._allocated[tick] or not self._ops[tick].orderable:
            return None
        gate = self._head_start(range(tick, tick + 1), earliest=0)
        return gate if gate > ready else None

    def _head_start(self, ticks: range, earliest: int) -> int:
        """Lets `ticks` overlap as many of the ticks before them as memory allows."""
        start, device = ticks.start, self._ops[ticks.start].device
        alone = self._trace.memory[device]
        first = self._allocated[start] + self._ops[start].scratch
        growth = int(alone[start : ticks.stop].max() - alone[start] + first)
        memory, worst = self._memory[device], self._worst[device]
        while not self._is_serial and start > max(earliest + 1, ticks.start - _LEAD):
            if worst[start - 1] + growth > self._limit:
                break
            start -= 1
            memory[start] += growth
            worst[start] += growth
        return self._anchors[start - 1] if start else -1

    def _laggards(self, tick: int, after: list[int]) -> list[int]:
        """The unfinished ticks that this one has no room to overlap. Counts the rest."""
        op, over = self._ops[tick], self._known_over(tick, after)
        alone = int(self._trace.memory[op.device, tick])
        freed = tick if op.in_place else tick - 1
        laggards, together, each = [], 0, []
        open_ticks = ~over & ((2 << min(tick, _LAG)) - 2)
        # Newest first, so that the fences fall on old ticks, which are likely over anyway.
        while open_ticks:
            earlier = tick - (open_ticks & -open_ticks).bit_length() + 1
            open_ticks &= open_ticks - 1
            other = self._ops[earlier]
            if other.device != op.device:
                continue
            held = other.scratch
            held += sum(
                [self._size[b] for b in self._trace.reads[earlier] if self._death[b] <= freed]
            )
            # On a busy machine a thread can stall for any time, so none may leave the window open.
            is_last_chance = self._gated and tick - earlier == _LAG
            is_too_much = is_last_chance or alone + together + held > self._limit
            if held and is_too_much and op.orderable and other.orderable:
                laggards.append(earlier)
                open_ticks &= ~self._known_over(tick, [earlier])
            else:
                together += held
                each.append(0 if other.is_queued else held)
        self._memory[op.device, tick] += sum(sorted(each, reverse=True)[: self._lagging])
        self._worst[op.device, tick] += together
        return laggards

    def _known_over(self, tick: int, after: list[int]) -> int:
        over = 0
        for earlier in after:
            if tick - earlier <= _LAG:
                over |= (self._over[earlier] | 1) << (tick - earlier)
        return over & ((2 << _LAG) - 1)

    def _record(self, tick: int, after: list[int]) -> None:
        self._over.append(self._known_over(tick, after))
        self._depth.append(1 + max((self._depth[earlier] for earlier in after), default=0))
        anchor = self._anchors[-1] if tick else -1
        op, forward = self._ops[tick], self._trace.problem.forward
        # An early op may be pruned, and waiting for it would bring it back.
        usable = op.orderable and not op.is_regrouped and (tick >= forward or not op.early)
        if usable and (
            anchor < 0 or anchor < forward <= tick or self._depth[tick] >= self._depth[anchor]
        ):
            anchor = tick
        self._anchors.append(anchor)
