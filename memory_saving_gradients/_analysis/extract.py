"""Describes a step to the planner."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import tensorflow as tf

from .. import _settings
from .._ops import traits
from .._options import Options
from .._planner.problem import Op, Problem, Recompute
from .._target import device_name
from .._tensorflow import cards
from ..policies import CheckpointPolicy
from . import bodies, comparisons, effects, recomputable
from .buffers import Buffers, Key, key
from .checkpoints import Selection
from .contents import kinds_inside
from .fusion import Fusion
from .guesses import find_guesses
from .layouts import Layouts
from .scratch import scratch_bytes
from .shapes import Shapes
from .step import Merged, Step
from .trips import note_replayed
from .verdicts import ask_policy, conflict

# Factors on an op's price. They exceed the spread of real costs, so a preference decides.
_RELUCTANCE = {CheckpointPolicy.PREFER_SAVE: 1e3, CheckpointPolicy.PREFER_RECOMPUTE: 1e-3}

# A body holds at least this many tensors of its largest size, or their worth.
PIECES = 4

_WITH_BODIES = traits.LOOPS | traits.BRANCHES | {Merged.type}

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

    def why_kept(self, number: int) -> str | None:
        """Why no plan could drop this tensor of the problem, if none could."""
        op = self.ops[self.problem.producer[number]]
        return self.obstacles.get(op) or self.undroppable.get(number)

    def number(self, tensor: tf.Tensor) -> int | None:
        """The problem's number for the tensor's buffer, if it has one."""
        return self.numbers.get(key(self.buffers.base(tensor)))

    def built(
        self, calls: Mapping[Merged, tf.Operation], results: Mapping[Key, tf.Tensor]
    ) -> "Extraction":
        """This extraction, for a graph whose loops over chunks now exist."""

        def swap(tensor: tf.Tensor) -> tf.Tensor:
            return results.get(key(tensor), tensor)

        step, tensors = self.step, list(map(swap, self.tensors))
        backward = [calls.get(op, op) for op in step.backward]
        return replace(
            self,
            step=replace(step, backward=backward, losses=list(map(swap, step.losses))),
            buffers=self.buffers.swapped(swap),
            ops=[calls.get(op, op) for op in self.ops],
            tensors=tensors,
            numbers={key(tensor): number for number, tensor in enumerate(tensors)},
        )


def spared_bytes(extraction: Extraction) -> int:
    """What the plain step would keep and this graph does not, as in nested functions' loops."""
    around = extraction.step.surroundings
    opaque = extraction.shapes.opaque_ops(extraction.step.forward)
    own = sum(starmap(bodies.spared_early, opaque))
    return own + (around.spared if around else 0)


class Reading:
    """What is known of each op of a step, read once for all the problems that are made of it."""

    def __init__(self, step: Step, shapes: Shapes, selection: Selection, options: Options) -> None:
        self.step, self.shapes, self.selection, self.options = step, shapes, selection, options
        least = _settings.values["MIN_CHECKPOINT_NODE_SIZE"]
        self._least_elements = least if selection.is_automatic else 0
        self._inside = kinds_inside(step.forward)
        self._hidden = Counter[tf.Operation]()
        opaque = list(shapes.opaque_ops(step.forward))
        for op, there in opaque:
            note_replayed(op, there)
        for op, there in opaque:
            self._hidden[op] += bodies.hidden_bytes(op, there)
        self._rest = frozenset(step.surroundings.rest if step.surroundings else ())
        asked = [op for op in step.forward if op not in step.early and op not in self._rest]
        self._weights = {op.inputs[0].op for op in asked if op.type in traits.READS}
        self.warnings: list[str] = []
        self.verdicts = ask_policy(options.policy, asked, self.warnings.append)
        self._target = step.target
        named = {*self.verdicts, *(effects.viewed(tensor).op for tensor in selection.tensors)}
        self._fusion = Fusion(step, shapes, named) if self._target.is_compiled else None
        self._layouts = Layouts(step, shapes)
        self._obstacles: dict[tf.Operation, str] = {}
        self._devices: dict[str, int] = {}
        self._described: dict[tuple[tf.Operation, bool], Op] = {}
        self.plain = self.extract(step)
        self.guesses = find_guesses(step, shapes, self._hidden)

    def extract(self, step: Step) -> Extraction:
        """The planner's problem for the step, or for one in which some of its ops are merged."""
        buffers, numbers = Buffers(step, self.shapes, self._fusion), dict[Key, int]()
        for (op, index), size in buffers.sizes.items():
            demanded = self.verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE
            if (size >= buffers.threshold and op.type not in traits.SHAPES) or demanded:
                numbers[op, index] = len(numbers)

        def numbered(tensors: Iterable[tf.Tensor]) -> tuple[int, ...]:
            bases = (key(buffers.base(tensor)) for tensor in tensors)
            return tuple(dict.fromkeys(numbers[base] for base in bases if base in numbers))

        ops: list[tf.Operation] = []
        described, forward = [], set(step.forward)
        # For an op outside the problem, the last op inside it that it depends on.
        latest: dict[tf.Operation, int] = {}
        for op in (*step.forward, *step.backward):
            # A v1 loop's back edge comes from an op later in the order, and is left out.
            inputs = numbered(tensor for tensor in op.inputs if tensor.op in latest)
            outputs = numbered(t for t in op.outputs if key(t) not in buffers.passed)
            before = [p for p in op.control_inputs if not effects.may_be_regrouped(p)]
            before += [tensor.op for tensor in op.inputs]
            follows = max((latest.get(parent, -1) for parent in before), default=-1)
            # A forward Shape runs as soon as its input exists, and holds nothing.
            is_early_shape = op.type in traits.SHAPES and (op in forward or op in step.sizers)
            is_large = inputs or outputs or op.type in _WITH_BODIES
            if buffers.is_view(op) or is_early_shape or not is_large:
                latest[op] = -1 if op in step.sizers else follows
                continue
            latest |= dict.fromkeys([op, *(tensor.op for tensor in op.outputs)], len(ops))
            ops.append(op)
            if (op, op in forward) not in self._described:
                describe = self._describe_loop if isinstance(op, Merged) else self._describe
                self._described[op, op in forward] = describe(op, op in forward)
            own = self._described[op, op in forward]
            described.append(replace(own, inputs=inputs, outputs=outputs, follows=follows))

        undroppable = {
            n: why for op, why in _readers_of_originals(step) for n in numbered(op.inputs)
        }
        problem = Problem(
            tuple(described),
            sum(op in forward for op in ops),
            tuple(buffers.sizes[buffer] for buffer in numbers),
            frozenset((*numbered(self._pinned(buffers)), *undroppable)),
            frozenset(numbered(step.results)),
            self._overhead(step, buffers, numbers, [op for op in ops if op in forward]),
            self._target.is_compiled,
            self._target.is_compiled or not all(map(cards.allocates_exactly, self._devices)),
        )
        return Extraction(
            step,
            self.shapes,
            buffers,
            problem,
            ops,
            [op.outputs[index] for op, index in numbers],
            numbers,
            list(self._devices),
            self._obstacles,
            self._hidden,
            undroppable,
            bool(self._layouts.turned),
        )

    def _device(self, op: tf.Operation) -> int:
        return self._devices.setdefault(device_name(op.device), len(self._devices))

    def _describe(self, op: tf.Operation, is_forward: bool) -> Op:
        verdict = self.verdicts.get(op)
        is_turned = op in self._layouts.turned
        scratch, workspace = scratch_bytes(op, self.shapes, self._target, is_turned)
        if op.type in traits.WRITES and self._weights.isdisjoint(t.op for t in op.inputs):
            # No gradient op holds the old value of an optimizer's state, so that is not copied.
            scratch = workspace = 0
        scratch += self._layouts.transposed_bytes(op)
        spared = self._fusion.spared_seconds(op) if self._fusion else 0
        return Op(
            cost=max(bodies.seconds(op, self.shapes, self._target) - spared, 0),
            recompute=self._recompute(op, verdict) if is_forward else Recompute.NEVER,
            reluctance=_RELUCTANCE.get(verdict, 1.0) if verdict else 1.0,
            scratch=scratch,
            workspace=workspace,
            pieces=PIECES if op.type in traits.OPAQUE else 1,
            device=self._device(op),
            in_place=op.type in traits.IN_PLACE,
            early=is_forward and op in self.step.early,
            is_regrouped=not (is_forward or self._target.is_compiled)
            and effects.may_be_regrouped(op),
            orderable=effects.is_orderable(op),
            is_queued=self._target.on(op).is_gpu,
        )

    def _describe_loop(self, op: Merged, is_forward: bool) -> Op:
        self._obstacles[op] = "a loop over chunks makes it"
        is_free = is_forward and not any(map(recomputable.obstacle, op.members))
        is_wanted = any(tensor.op not in self._rest for tensor in op.outputs)
        is_saved = any(self._policy_saves(self.verdicts.get(member)) for member in op.members)
        return Op(
            cost=op.seconds,
            scratch=op.chunks.scratch(op.chunks.rows),
            device=self._device(op),
            is_queued=self._target.on(op).is_gpu,
            chunks=replace(op.chunks, may_repeat=is_free and is_wanted and not is_saved),
        )

    def _recompute(self, op: tf.Operation, verdict: CheckpointPolicy | None) -> Recompute:
        inside = self._inside.get(op, frozenset()) | {op.type}
        real = self.step.shadows.stand_ins.get(op, op)
        reason = recomputable.plan_obstacle(real, op in self.step.early)
        if self.selection.strategy == "speed" and inside & traits.PRODUCTS:
            reason = reason or 'checkpoints="speed" keeps matrix products and convolutions'
        if verdict is CheckpointPolicy.MUST_RECOMPUTE and self.options.policy:
            if reason:
                raise conflict(self.options.policy, op, reason)
            return Recompute.MUST
        if op in self._rest:
            reason = reason or "the gradients do not need it"
        if self._policy_saves(verdict):
            reason = reason or "the policy saves it"
        if all(self.shapes.elements(tensor) < self._least_elements for tensor in op.outputs):
            reason = reason or TOO_SMALL
        if reason:
            self._obstacles[op] = reason
        return Recompute.NEVER if reason else Recompute.MAY

    def _policy_saves(self, verdict: CheckpointPolicy | None) -> bool:
        preferred = verdict is CheckpointPolicy.PREFER_SAVE and not self.options.has_limit
        return preferred or verdict is CheckpointPolicy.MUST_SAVE

    def _pinned(self, buffers: Buffers) -> list[tf.Tensor]:
        kept = [(tensor, f"{tensor.name!r} is a checkpoint") for tensor in self.selection.tensors]
        kept += [
            (op.outputs[0], f"it must save {op.name!r}, a view of the same tensor")
            for op, verdict in self.verdicts.items()
            if buffers.is_view(op) and self._policy_saves(verdict)
        ]
        for tensor, reason in kept:
            op = buffers.base(tensor).op
            if self.verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE and self.options.policy:
                raise conflict(self.options.policy, op, reason)
        # A copy cannot stand for what comes out of a loop.
        passed = [t for (op, i), t in buffers.passed.items() if op.outputs[i].consumers()]
        return [*(tensor for tensor, _ in kept), *passed]

    def _overhead(
        self, step: Step, buffers: Buffers, numbers: dict[Key, int], ops: list[tf.Operation]
    ) -> tuple[int, ...]:
        """The small tensors that outlive the forward pass, snapshots, and what loops hide."""
        made = {key(tensor) for op in step.forward for tensor in op.outputs}
        lasting = [t for op in step.backward for t in op.inputs if key(t) in made]
        sizes = {
            buffer: buffers.sizes.get(buffer, 0)
            for buffer in (key(buffers.base(t)) for t in (*lasting, *step.gradients))
            if buffer not in numbers
        }
        for op in (op for op in ops if op not in self._obstacles):
            mutable = [buffers.base(t) for t in op.inputs if buffers.is_mutable(t)]
            sizes |= {key(tensor): self.shapes.bytes(tensor) for tensor in mutable}
        total = Counter[int]()
        for (op, _), size in sizes.items():
            if size:
                total[self._device(op)] += size
        for tensor in step.surroundings.carried if step.surroundings else ():
            total[self._device(tensor.op)] += self.shapes.bytes(tensor)
        for op, size in self._hidden.items():
            total[self._device(op)] += size
        self._devices = self._devices or {device_name(""): 0}
        return tuple(total[device] for device in self._devices.values())


def _readers_of_originals(step: Step) -> Iterator[tuple[tf.Operation, str]]:
    """The backward ops that may read no copy, and why."""
    tied = comparisons.tied(step.backward)
    for op in step.backward:
        if op in tied:
            yield op, recomputable.TIE
        elif not isinstance(op, Merged) and not effects.is_orderable(op):
            yield op, recomputable.CONTROL_FLOW
