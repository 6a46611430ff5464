"""The tensors that an eager region has dropped, and how a tape's backward pass gets them back."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from ..._tensorflow import eager

_clock = itertools.count()
# A tape takes parallel branches in turns, so a region that is still under way is read this often.
_IDLE_READS = 32


@dataclass(frozen=True, eq=False)
class Scope:
    """One call of a region."""

    outer: "Scope | None"

    def lineage(self) -> list["Scope"]:
        return [self, *(self.outer.lineage() if self.outer else ())]


@dataclass(eq=False)
class Node:
    """An op that can run again. It holds its inputs, so one that is not dropped is kept."""

    op: eager.EagerOp
    inputs: Sequence["Dropped | tf.Tensor"]
    outputs: list["weakref.ref[Dropped]"] = field(default_factory=list)
    time: int = field(default_factory=_clock.__next__)


class Dropped:
    """A tensor that lives only while the user or a backward pass holds it."""

    __slots__ = ("__weakref__", "identity", "index", "node", "present", "readers", "scope")

    def __init__(self, tensor: tf.Tensor, node: Node, scope: Scope) -> None:
        self.node, self.index, self.scope = node, len(node.outputs), scope
        self.identity = eager.tensor_id(tensor), tensor.dtype, tuple(tensor.shape)
        self.present = weakref.ref(tensor)
        """The original, or the last copy."""
        self.readers: list[weakref.ref[Reader]] = []
        node.outputs.append(weakref.ref(self))


class Reader(eager.Alias):
    """A gradient formula's claim on a dropped tensor. Letting go of it frees the copy."""

    __slots__ = ("_dropped", "_is_fresh", "held")

    def __init__(self, dropped: Dropped, is_fresh: bool = False) -> None:
        """With `is_fresh`, the op runs once more, on the inputs that the formula has just read."""
        super().__init__(*dropped.identity)
        self._dropped, self._is_fresh = dropped, is_fresh
        self.held: tf.Tensor | None = None
        if not is_fresh:
            dropped.readers.append(weakref.ref(self))

    def tensor(self) -> tf.Tensor:
        dropped = self._dropped
        if self._is_fresh:
            inputs = [_fetch(t) if isinstance(t, Dropped) else t for t in dropped.node.inputs]
            return dropped.node.op.run(inputs)[dropped.index]
        tensor = _fetch(dropped)
        _thread.current.note_read(dropped.scope)
        self.held = None
        return tensor


class Blank(eager.Alias):
    """Stands for a tensor of which a gradient formula reads only the shape."""

    __slots__ = ("_device",)

    def __init__(self, dropped: Dropped) -> None:
        super().__init__(*dropped.identity)
        self._device = dropped.node.op.device

    def tensor(self) -> tf.Tensor:
        with tf.device(self._device or None):
            return tf.zeros(self.shape, self.dtype)


class _Copies:
    """The copies that one backward pass holds for formulas that have yet to run."""

    def __init__(self) -> None:
        self._waiting: dict[Scope, list[weakref.ref[Reader]]] = {}
        self._reads = 0
        self._last_read: dict[Scope, int] = {}
        self._released: set[Scope] = set()

    def hold(self, dropped: Dropped, copy: tf.Tensor) -> None:
        self._waiting.setdefault(dropped.scope, []).extend(dropped.readers)
        for reference in dropped.readers:
            if reader := reference():
                reader.held = copy

    def note_read(self, scope: Scope) -> None:
        self._reads += 1
        self._last_read.update(dict.fromkeys(scope.lineage(), self._reads))

    def release_idle(self, but: Sequence[Scope]) -> None:
        """A persistent tape keeps even the formulas that this pass will never run.

        A region is released once at most, so a wrong guess costs it one more replay.
        """
        for scope in [s for s in self._waiting if s not in but and s not in self._released]:
            if self._reads - self._last_read.get(scope, 0) >= _IDLE_READS:
                self._released.add(scope)
                self._release(scope)

    def close(self) -> None:
        for scope in list(self._waiting):
            self._release(scope)

    def _release(self, scope: Scope) -> None:
        for reference in self._waiting.pop(scope):
            if reader := reference():
                reader.held = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current = _Copies()


_thread = _Thread()


@contextlib.contextmanager
def backward_pass() -> Iterator[None]:
    outer, _thread.current = _thread.current, _Copies()
    try:
        yield
    finally:
        _thread.current.close()
        _thread.current = outer


def _fetch(wanted: Dropped) -> tf.Tensor:
    if (tensor := wanted.present()) is not None:
        return tensor
    lineage = wanted.scope.lineage()
    _thread.current.release_idle(but=lineage)

    values, nodes = _missing(wanted)
    last_use = {t: node for node in nodes for t in node.inputs if isinstance(t, Dropped)}
    for node in nodes:
        outputs = node.op.run([values[t] if isinstance(t, Dropped) else t for t in node.inputs])
        for reference in node.outputs:
            if (dropped := reference()) and dropped.present() is None:
                _adopt(dropped, outputs[dropped.index], lineage)
                if dropped in last_use or dropped is wanted:
                    values[dropped] = outputs[dropped.index]
        for used in node.inputs:
            if isinstance(used, Dropped) and last_use[used] is node:
                values.pop(used, None)
        del outputs
    return values[wanted]


def _missing(wanted: Dropped) -> tuple[dict[Dropped, tf.Tensor], list[Node]]:
    """The tensors to start from, and the ops that lead from them to `wanted`."""
    values: dict[Dropped, tf.Tensor] = {}
    nodes, pending = {wanted.node}, [wanted.node]
    while pending:
        for dropped in pending.pop().inputs:
            if not isinstance(dropped, Dropped):
                continue
            if (tensor := dropped.present()) is not None:
                values[dropped] = tensor
            elif dropped.node not in nodes:
                nodes.add(dropped.node)
                pending.append(dropped.node)
    return values, sorted(nodes, key=lambda node: node.time)


def _adopt(dropped: Dropped, copy: tf.Tensor, lineage: Sequence[Scope]) -> None:
    """Hands a copy to its readers, unless it is inside another region that was only passed."""
    dropped.present = weakref.ref(copy)
    eager.record_as_same(copy, eager.Alias(*dropped.identity))
    if dropped.scope in lineage:
        _thread.current.hold(dropped, copy)
