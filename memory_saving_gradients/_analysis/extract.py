"""Describes a step to the planner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from .._options import Options
from .._planner.problem import Op, Problem, Recompute
from .._tensorflow import cards, control_flow, graphs, op_types
from ..policies import CheckpointPolicy
from . import bodies, comparisons, costs, effects, recomputable
from .buffers import Buffers, Key, key
from .checkpoints import Selection
from .contents import OPAQUE, kinds_inside
from .fusion import Fusion
from .layouts import Layouts
from .openings import Opening
from .scratch import scratch_bytes
from .shapes import Shapes
from .stand_ins import chunk_loop
from .step import Step
from .verdicts import ask_policy, conflict

# Factors on an op's price. They exceed the spread of real costs, so a preference decides.
_RELUCTANCE = {CheckpointPolicy.PREFER_SAVE: 1e3, CheckpointPolicy.PREFER_RECOMPUTE: 1e-3}

# A body holds at least this many tensors of its largest size, or their worth.
PIECES = 4

TOO_SMALL = "it is below MIN_CHECKPOINT_NODE_SIZE"


@dataclass(frozen=True)
class Extraction:
    """A problem, and the way back from its numbers to the graph."""

    step: Step
    shapes: Shapes
    buffers: Buffers
    problem: Problem
    ops: Sequence[tf.Operation]
    tensors: Sequence[tf.Tensor]
    numbers: dict[Key, int]
    devices: Sequence[str]
    obstacles: dict[tf.Operation, str]
    """Why each forward op that may not be recomputed may not."""
    hidden: dict[tf.Operation, int]
    """What each loop, conditional and call keeps for its gradient, out of the planner's sight."""
    undroppable: dict[int, str]
    """The tensors that a backward op must read from the forward pass, and why."""
    has_transposes: bool
    """Whether Grappler will run some ops in another layout."""
    openings: Sequence[Opening] = ()

    def why_kept(self, number: int) -> str | None:
        """Why no plan could drop this tensor of the problem, if none could."""
        return self.obstacles.get(self.tensors[number].op) or self.undroppable.get(number)

    def number(self, tensor: tf.Tensor) -> int | None:
        """The problem's number for the tensor's buffer, if it has one."""
        return self.numbers.get(key(self.buffers.base(tensor)))


def extract(
    step: Step, shapes: Shapes, selection: Selection, options: Options, least_elements: int
) -> Extraction:
    return _Extractor(step, shapes, selection, options, least_elements).run()


def spared_bytes(extraction: Extraction) -> int:
    """What the plain step would keep in the loops of nested functions, which are open already."""
    return sum(
        bodies.hidden_bytes(op, extraction.shapes, as_stock=True) - size
        for op, size in extraction.hidden.items()
        if graphs.has_attribute(op, bodies.EARLY)
    )


class _Extractor:
    def __init__(
        self,
        step: Step,
        shapes: Shapes,
        selection: Selection,
        options: Options,
        least_elements: int,
    ) -> None:
        self._step, self._shapes, self._selection, self._options = step, shapes, selection, options
        self._least_elements = least_elements if selection.is_automatic else 0
        real = [step.shadows.stand_ins.get(op, op) for op in step.forward]
        self._inside = kinds_inside(op for op in real if not chunk_loop(op))
        self._hidden = {op: bodies.hidden_bytes(op, shapes) for op in self._inside}
        self._rest = frozenset(step.surroundings.rest if step.surroundings else ())
        asked = [op for op in step.forward if op not in step.early and op not in self._rest]
        # A whole step's calls have each warned already.
        self._verdicts = ask_policy(options.policy, asked, warn=not step.surroundings)
        self._is_compiled = control_flow.compiled_by_xla(step.graph)
        named = {*self._verdicts, *(effects.viewed(tensor).op for tensor in selection.tensors)}
        self._fusion = Fusion(step, shapes, named) if self._is_compiled else None
        self._buffers = Buffers(step, shapes, self._fusion)
        self._layouts = Layouts(
            [] if self._is_compiled else [*step.forward, *step.backward], shapes
        )
        self._obstacles: dict[tf.Operation, str] = {}
        self._devices: dict[str, int] = {}
        self._numbers: dict[Key, int] = {}
        for (op, index), size in self._buffers.sizes.items():
            demanded = self._verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE
            if (size >= self._buffers.threshold and op.type not in op_types.SHAPES) or demanded:
                self._numbers[op, index] = len(self._numbers)

    def run(self) -> Extraction:
        step, described = self._step, []
        ops: list[tf.Operation] = []
        forward = set(step.forward)
        # For an op outside the problem, the last op inside it that it depends on.
        latest: dict[tf.Operation, int] = {}
        for op in (*step.forward, *step.backward):
            # A v1 loop's back edge comes from an op later in the order, and is left out.
            inputs = self._numbered([tensor for tensor in op.inputs if tensor.op in latest])
            outputs = self._numbered([t for t in op.outputs if key(t) not in self._buffers.passed])
            before = [
                parent for parent in op.control_inputs if not effects.may_be_regrouped(parent)
            ]
            before += [tensor.op for tensor in op.inputs]
            follows = max((latest.get(parent, -1) for parent in before), default=-1)
            # A forward Shape runs as soon as its input exists, and holds nothing.
            unseen = self._buffers.is_view(op) or (op.type in op_types.SHAPES and op in forward)
            if unseen or not (inputs or outputs or op.type in op_types.LOOPS | op_types.BRANCHES):
                latest[op] = follows
                continue
            latest[op] = len(ops)
            ops.append(op)
            described.append(self._describe(op, inputs, outputs, follows, op in forward))

        problem = Problem(
            tuple(described),
            sum(op in forward for op in ops),
            tuple(self._buffers.sizes[buffer] for buffer in self._numbers),
            self._pinned().union(undroppable := self._undroppable()),
            frozenset(self._numbered(step.results)),
            self._overhead(ops, forward),
            self._is_compiled,
            self._is_compiled or not all(map(cards.allocates_exactly, self._devices)),
        )
        tensors = [op.outputs[index] for op, index in self._numbers]
        return Extraction(
            step,
            self._shapes,
            self._buffers,
            problem,
            ops,
            tensors,
            self._numbers,
            list(self._devices),
            self._obstacles,
            self._hidden,
            undroppable,
            bool(self._layouts.turned),
        )

    def _numbered(self, tensors: Sequence[tf.Tensor]) -> tuple[int, ...]:
        buffers = (key(self._buffers.base(tensor)) for tensor in tensors)
        return tuple(dict.fromkeys(self._numbers[b] for b in buffers if b in self._numbers))

    def _device(self, op: tf.Operation) -> int:
        return self._devices.setdefault(costs.device_name(op.device), len(self._devices))

    def _describe(
        self,
        op: tf.Operation,
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        follows: int,
        is_forward: bool,
    ) -> Op:
        verdict = self._verdicts.get(op)
        is_turned = op in self._layouts.turned
        scratch, workspace = scratch_bytes(op, self._shapes, self._is_compiled, is_turned)
        scratch += self._layouts.transposed_bytes(op)
        spared = self._fusion.spared_seconds(op) if self._fusion else 0
        return Op(
            inputs,
            outputs,
            cost=max(bodies.seconds(op, self._shapes) - spared, 0),
            recompute=self._recompute(op, verdict) if is_forward else Recompute.NEVER,
            reluctance=_RELUCTANCE.get(verdict, 1.0) if verdict else 1.0,
            scratch=scratch,
            workspace=workspace,
            pieces=PIECES if op.type in OPAQUE else 1,
            device=self._device(op),
            in_place=op.type in op_types.IN_PLACE,
            early=op in self._step.early,
            follows=follows,
            is_regrouped=not (is_forward or self._is_compiled) and effects.may_be_regrouped(op),
            orderable=effects.is_orderable(op),
            is_queued=costs.is_gpu(op.device),
        )

    def _recompute(self, op: tf.Operation, verdict: CheckpointPolicy | None) -> Recompute:
        inside = self._inside.get(op, frozenset()) | {op.type}
        real = self._step.shadows.stand_ins.get(op, op)
        reason = recomputable.plan_obstacle(real, inside, op in self._step.early)
        if self._selection.strategy == "speed" and inside & op_types.PRODUCTS:
            reason = reason or 'checkpoints="speed" keeps matrix products and convolutions'
        if verdict is CheckpointPolicy.MUST_RECOMPUTE and self._options.policy:
            if reason:
                raise conflict(self._options.policy, op, reason)
            return Recompute.MUST
        if chunk_loop(op) and not self._options.has_limit:
            reason = reason or "it is a loop over chunks, which its gradient runs again"
        if op in self._rest:
            reason = reason or "the gradients do not need it"
        if self._policy_saves(verdict):
            reason = reason or "the policy saves it"
        if all(self._shapes.elements(tensor) < self._least_elements for tensor in op.outputs):
            reason = reason or TOO_SMALL
        if reason:
            self._obstacles[op] = reason
        return Recompute.NEVER if reason else Recompute.MAY

    def _policy_saves(self, verdict: CheckpointPolicy | None) -> bool:
        preferred = verdict is CheckpointPolicy.PREFER_SAVE and not self._options.has_limit
        return preferred or verdict is CheckpointPolicy.MUST_SAVE

    def _pinned(self) -> frozenset[int]:
        kept = [(tensor, f"{tensor.name!r} is a checkpoint") for tensor in self._selection.tensors]
        kept += [
            (op.outputs[0], f"it must save {op.name!r}, a view of the same tensor")
            for op, verdict in self._verdicts.items()
            if self._buffers.is_view(op) and self._policy_saves(verdict)
        ]
        for tensor, reason in kept:
            op = self._buffers.base(tensor).op
            if self._verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE and self._options.policy:
                raise conflict(self._options.policy, op, reason)
        # A copy cannot stand for what comes out of a loop.
        passed = [t for (op, i), t in self._buffers.passed.items() if op.outputs[i].consumers()]
        return frozenset(self._numbered([*(tensor for tensor, _ in kept), *passed]))

    def _undroppable(self) -> dict[int, str]:
        tied = comparisons.tied(self._step.backward)
        return {
            number: recomputable.TIE if op in tied else recomputable.CONTROL_FLOW
            for op in self._step.backward
            if op in tied or not effects.is_orderable(op)
            for number in self._numbered(op.inputs)
        }

    def _overhead(self, ops: list[tf.Operation], forward: set[tf.Operation]) -> tuple[int, ...]:
        """The small tensors that outlive the forward pass, snapshots, and what loops hide."""
        buffers = self._buffers
        lasting = [t for op in self._step.backward for t in op.inputs if t.op in forward]
        sizes = {
            buffer: buffers.sizes.get(buffer, 0)
            for buffer in (key(buffers.base(t)) for t in (*lasting, *self._step.gradients))
            if buffer not in self._numbers
        }
        for op in ops:
            if op in forward and op not in self._obstacles:
                mutable = [buffers.base(t) for t in op.inputs if buffers.is_mutable(t)]
                sizes |= {key(tensor): self._shapes.bytes(tensor) for tensor in mutable}
        total = Counter[int]()
        for (op, _), size in sizes.items():
            if size:
                total[self._device(op)] += size
        for tensor in self._step.surroundings.carried if self._step.surroundings else ():
            total[self._device(tensor.op)] += self._shapes.bytes(tensor)
        for op, size in self._hidden.items():
            total[self._device(op)] += size
        self._devices = self._devices or {costs.device_name(""): 0}
        return tuple(total[device] for device in self._devices.values())
