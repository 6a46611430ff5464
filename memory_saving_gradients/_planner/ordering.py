"""Decides which steps wait for which, so that a parallel executor keeps to the simulated peak.

TensorFlow starts an op as soon as its inputs exist. That breaks a plan in two ways: an op may
run far ahead of its place, as every copy would, and a slow op may lag and hold its inputs and
scratch space while later ops allocate. Ordering every op costs a CPU a fifth of its speed, so
steps are held back only as far as the memory limit demands.
"""

from dataclasses import dataclass, replace

import numpy as np

from .problem import Ints
from .simulator import Trace

# In steps: how far an op is taken to lag at most, how far it may run ahead unwatched, and how far
# it may be let ahead where memory allows.
_LAG = 48
_NEAR = 12
_LEAD = 64


@dataclass(frozen=True)
class Schedule:
    trace: Trace
    gates: dict[int, int]
    """Steps that would start too soon, each with the step to wait for. -1 is the loss."""
    fences: tuple[tuple[int, int], ...]
    """Pairs of steps that must not overlap."""
    memory: Ints
    """Bytes in use by device and step, with the overlap that is left and the allocator's slack."""

    @property
    def peak(self) -> int:
        return int(self.memory.max(initial=0))


def schedule(trace: Trace, limit: float) -> Schedule:
    """Orders the steps so that no overlap takes a device past `limit`, or past the trace's peak."""
    slack = trace.problem.slack
    ordered = _Orderer(trace, max(limit - slack, trace.peak), gated=True).run()
    return replace(ordered, memory=ordered.memory + slack)


def unordered(trace: Trace) -> Schedule:
    """The step as TensorFlow runs it when left alone."""
    return _Orderer(trace, float("inf"), gated=False).run()


class _Orderer:
    def __init__(self, trace: Trace, limit: float, gated: bool) -> None:
        self._trace, self._limit, self._gated = trace, limit, gated
        self._ops = [trace.problem.ops[op] for op in trace.steps.tolist()]
        self._birth, self._death = trace.birth.tolist(), trace.death.tolist()
        self._size = trace.size.tolist()
        # What is likely in use at each step, and what could be if every unfenced step lagged.
        self._memory, self._worst = trace.memory.copy(), trace.memory.copy()
        self._replay = {step: replay for replay in trace.replays for step in replay}
        self._allocated = np.bincount(trace.birth, trace.size, len(self._ops)).tolist()
        self._original = {
            op: step for step, op in enumerate(trace.steps.tolist()) if step not in self._replay
        }
        self._replay_gates: dict[range, int] = {}
        # For each step: the longest chain of waits that ends in it, the step that ends the longest
        # chain so far, and a bit for each of the last steps that is sure to be over.
        self._depth: list[int] = []
        self._spine: list[int] = []
        self._over: list[int] = []

    def run(self) -> Schedule:
        gates, fences = {}, []
        for step, op in enumerate(self._ops):
            after = [self._birth[buffer] for buffer in self._trace.reads[step]]
            if op.follows >= 0 and step not in self._replay:
                after.append(self._original[op.follows])
            gate = self._gate(step, max(after, default=-1)) if self._gated else None
            if gate is not None:
                gates[step] = gate
                after += [gate] if gate >= 0 else []
            for earlier in self._laggards(step, after):
                fences.append((earlier, step))
                after.append(earlier)
            self._record(step, after)
        return Schedule(self._trace, gates, tuple(fences), self._memory)

    def _gate(self, step: int, ready: int) -> int | None:
        """The step to wait for, if this one could otherwise start long before its place."""
        replay = self._replay.get(step)
        if replay is not None:
            if ready >= replay.start:
                return None
            if replay not in self._replay_gates:
                gate = self._head_start(replay, earliest=self._trace.problem.forward)
                self._replay_gates[replay] = gate if gate >= self._trace.problem.forward else -1
            return self._replay_gates[replay]
        ready = -1 if self._ops[step].unmoored else ready
        if step - ready <= _NEAR or not self._allocated[step] or not self._ops[step].orderable:
            return None
        gate = self._head_start(range(step, step + 1), earliest=0)
        return gate if gate > ready else None

    def _head_start(self, steps: range, earliest: int) -> int:
        """Lets `steps` overlap as many of the steps before them as memory allows."""
        start, device = steps.start, self._ops[steps.start].device
        alone = self._trace.memory[device]
        first = self._allocated[start] + self._ops[start].scratch
        growth = int(alone[start : steps.stop].max() - alone[start] + first)
        memory, worst = self._memory[device], self._worst[device]
        while start > max(earliest + 1, steps.start - _LEAD):
            if worst[start - 1] + growth > self._limit:
                break
            start -= 1
            memory[start] += growth
            worst[start] += growth
        return self._spine[start - 1] if start else -1

    def _laggards(self, step: int, after: list[int]) -> list[int]:
        """The unfinished steps that this one has no room to overlap. Counts the rest."""
        op, over = self._ops[step], self._known_over(step, after)
        alone = int(self._trace.memory[op.device, step])
        freed = step if op.in_place else step - 1
        laggards, together, most = [], 0, 0
        open_steps = ~over & ((2 << min(step, _LAG)) - 2)
        # Newest first, so that the fences fall on old steps, which are likely over anyway.
        while open_steps:
            earlier = step - (open_steps & -open_steps).bit_length() + 1
            open_steps &= open_steps - 1
            other = self._ops[earlier]
            if other.device != op.device:
                continue
            held = other.scratch
            held += sum(
                [self._size[b] for b in self._trace.reads[earlier] if self._death[b] <= freed]
            )
            if held and alone + together + held > self._limit and op.orderable and other.orderable:
                laggards.append(earlier)
                open_steps &= ~self._known_over(step, [earlier])
            else:
                together, most = together + held, max(most, held)
        self._memory[op.device, step] += most
        self._worst[op.device, step] += together
        return laggards

    def _known_over(self, step: int, after: list[int]) -> int:
        over = 0
        for earlier in after:
            if step - earlier <= _LAG:
                over |= (self._over[earlier] | 1) << (step - earlier)
        return over & ((2 << _LAG) - 1)

    def _record(self, step: int, after: list[int]) -> None:
        self._over.append(self._known_over(step, after))
        self._depth.append(1 + max((self._depth[earlier] for earlier in after), default=0))
        spine = self._spine[-1] if step else -1
        op, forward = self._ops[step], self._trace.problem.forward
        # An early op may be pruned, and waiting for it would bring it back.
        usable = op.orderable and not op.unmoored and (step >= forward or not op.early)
        if usable and (
            spine < 0 or spine < forward <= step or self._depth[step] >= self._depth[spine]
        ):
            spine = step
        self._spine.append(spine)
