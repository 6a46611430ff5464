"""Eager regions. The user's Python runs as it is, and the tapes keep aliases of its tensors.

Each op stays an entry of its own on each tape, so sources, `stop_recording`, watched variables and
higher orders are the stock ones. The backward pass replays ops, and never the Python.

Nothing is traced or cached, so nothing can be stale. Tracing a GPT block at each call would also
take twice as long as recording and replaying it.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from ..._analysis import recomputable
from ..._analysis.verdicts import conflict, warn_unmatched
from ..._ops import traits
from ..._tensorflow import eager
from ..._tensorflow.differentiation import surround_tape_gradients
from ...policies import CheckpointPolicy, Policy, _ask
from . import replaying
from .closures import Hollowed, Supplier
from .replaying import Blank, Dropped, Node, Reader, Scope

# Sizes, seeds and scalars. Keeping them costs less than the record of how to make them again.
_TINY = 16


@dataclass(frozen=True, eq=False)
class _TensorView:
    """What a policy may ask of a graph's tensor."""

    op: "_OpView"
    shape: tf.TensorShape
    dtype: tf.DType
    value_index: int = 0

    @property
    def name(self) -> str:
        return f"{self.op.name}:{self.value_index}"


@dataclass(frozen=True, eq=False)
class _OpView:
    """What a policy may ask of a `tf.Operation`."""

    name: str
    type: str
    device: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[_TensorView] = ()
    outputs: list[_TensorView] = field(default_factory=list)

    def get_attr(self, name: str) -> Any:
        return eager.attribute_as_in_graphs(self.type, name, self.attributes.get(name))


@dataclass
class _Call:
    scope: Scope
    policy: Policy | None
    made: list[Dropped] = field(default_factory=list)
    gradients: list[Hollowed] = field(default_factory=list)
    asked: list[_OpView] = field(default_factory=list)


class _Recorder:
    """Watches one outermost region, and those inside it."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._dropped: dict[int, Dropped] = {}
        self._noise: set[int] = set()
        self._computed: set[int] = set()
        self._views: dict[int, _TensorView] = {}
        self._names = Counter[str]()

    def on_op(
        self, op: eager.EagerOp, name: str | None, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        numbers = list(map(eager.tensor_id, inputs))
        sources = [self._dropped.get(n, t) for n, t in zip(numbers, inputs, strict=True)]
        reads_dropped = any(isinstance(source, Dropped) for source in sources)
        may_tie = reads_dropped and self._may_tie(op, inputs, numbers)
        made: list[Dropped] = []
        if self._drops(op, name, inputs, outputs, may_tie):
            node, call = Node(op, sources), self.calls[-1]
            made = [Dropped(tensor, node, call.scope) for tensor in outputs]
            self._dropped.update((dropped.identity[0], dropped) for dropped in made)
            call.made += made
        if reads_dropped or not self._computed.isdisjoint(numbers) or made:
            self._computed.update(map(eager.tensor_id, outputs))
        if may_tie or not (made or reads_dropped):
            return

        def alias(source: Any) -> Any:
            if not isinstance(source, Dropped):
                return source
            is_blank = op.type in traits.LINEAR and source.identity[1].is_floating
            return Blank(source) if is_blank else Reader(source)

        results = [*map(alias, made or outputs)]
        if reads_dropped and op.type in traits.EXTREMES:
            # Its gradient compares its input with its output, so both must come from one run.
            again = Dropped(outputs[0], Node(op, sources), self.calls[-1].scope)
            results = [Reader(again, is_fresh=True)]
        eager.record_again(op, [*map(alias, sources)], results)

    def on_custom_gradient(self, gradient: eager.Gradient) -> eager.Gradient:
        self.calls[-1].gradients.append(hollowed := Hollowed(gradient))
        return hollowed

    def finish(self) -> None:
        call = self.calls.pop()
        while call.gradients:
            call.gradients.pop().hollow(self._supplier)
        if self.calls:
            # What is still alive has left this region, and belongs to the one round it.
            for dropped in call.made:
                if dropped.present() is not None:
                    dropped.scope = self.calls[-1].scope
                    self.calls[-1].made.append(dropped)

    def _supplier(self, item: Any) -> Supplier | None:
        is_eager = isinstance(item, tf.Tensor) and not tf.is_symbolic_tensor(item)
        dropped = self._dropped.get(eager.tensor_id(item)) if is_eager else None
        return Reader(dropped).tensor if dropped else None

    def _may_tie(self, op: eager.EagerOp, inputs: Sequence[Any], numbers: list[int]) -> bool:
        """Whether it, or its gradient, compares two computed tensors."""
        if op.type == "FractionalMaxPool":
            return True
        compares = op.type in traits.COMPARISONS or op.type in traits.PAIRWISE_EXTREMES
        computed = [n for n in numbers if n in self._computed or n in self._noise]
        return compares and inputs[0].dtype.is_floating and len(computed) > 1

    def _drops(
        self,
        op: eager.EagerOp,
        name: str | None,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        may_tie: bool,
    ) -> bool:
        reason = recomputable.kind_obstacle(
            op.type, [t.dtype for t in inputs], [t.dtype for t in outputs]
        )
        if may_tie and op.type in traits.COMPARISONS:
            reason = recomputable.TIE
        large = [eager.tensor_id(t) for t in inputs if not _is_tiny(t)]
        # A dropout mask is smaller than the stateful draw that it would be recomputed from.
        is_draw = reason == recomputable.STATEFUL and not any(
            t.dtype == tf.resource for t in inputs
        )
        is_noise = self._noise.issuperset(large) and (bool(large) or is_draw)
        if is_noise:
            self._noise.update(map(eager.tensor_id, outputs))
        is_tiny = all(map(_is_tiny, outputs))
        policy, verdict = self.calls[-1].policy, None
        if policy:
            view = self._view(op, name, inputs, outputs)
            if op.type not in traits.SOURCES and not (is_tiny and outputs[0].dtype.is_integer):
                self.calls[-1].asked.append(view)
                verdict = _ask(policy, view)
            if verdict is CheckpointPolicy.MUST_RECOMPUTE:
                if reason:
                    raise conflict(policy, view, reason)
                return True
        return not (reason or is_tiny or is_noise or verdict in recomputable.SAVED)

    def _view(
        self, op: eager.EagerOp, name: str | None, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> _OpView:
        """The op under the name that it would have in a graph."""
        name = eager.name_scope() + (name or op.type).rstrip("/").rpartition("/")[2]
        count = self._names[name]
        self._names[name] += 1
        given = [
            self._views.get(eager.tensor_id(t))
            or _TensorView(_OpView("input", "Placeholder"), t.shape, t.dtype)
            for t in inputs
        ]
        attributes = dict(zip(op.attributes[::2], op.attributes[1::2], strict=True))
        view = _OpView(f"{name}_{count}" if count else name, op.type, op.device, attributes, given)
        for index, tensor in enumerate(outputs):
            view.outputs.append(_TensorView(view, tensor.shape, tensor.dtype, index))
            self._views[eager.tensor_id(tensor)] = view.outputs[-1]
        return view


def _is_tiny(tensor: tf.Tensor) -> bool:
    return eager.element_count(tensor) <= _TINY


class _Thread(threading.local):
    recorder: _Recorder | None = None


_thread = _Thread()


@contextlib.contextmanager
def recorded(policy: Policy | None) -> Iterator[None]:
    eager.serve_aliases()
    surround_tape_gradients(replaying.backward_pass)
    with contextlib.ExitStack() as stack:
        if (recorder := _thread.recorder) is None:
            recorder = _thread.recorder = _Recorder()
            stack.callback(setattr, _thread, "recorder", None)
            stack.enter_context(eager.observing(recorder))
        outer = recorder.calls[-1].scope if recorder.calls else None
        recorder.calls.append(call := _Call(Scope(outer), policy))
        stack.callback(recorder.finish)
        yield
    if policy and call.asked:
        warn_unmatched(policy, call.asked)
