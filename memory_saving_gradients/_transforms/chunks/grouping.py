"""Finds the loops that keep a set of large tensors from ever existing whole.

A *sink* reads a large tensor and gives a small one. It goes into a loop with all the large tensors
that it depends on. Sinks share a loop if they share work and neither needs the other's result. So
attention gets one loop for its forward pass and one for its backward pass, which recomputes. A
loss shares one loop with its gradient and its metrics, and nothing is recomputed.

Take `p = softmax(q @ k)` and `y = p @ v`, in which the scores, `p` and their gradients are large.
The sinks make `y` and the gradients of `v`, `q` and `k`. Walking back from the last:

1. The gradient of `k` needs the scores, `p` and their gradients. Those ops start a loop.
2. The gradients of `q` and `v` need the same product `q @ k`, and join that loop.
3. `y` needs it too. But the loop reads the gradient of `y`, so `y` gets a loop of its own.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from operator import or_

import tensorflow as tf

from ..._analysis import comparisons, effects
from ..._analysis.buffers import Key, key
from ..._ops import checks_entries, traits
from ..._tensorflow import graphs
from .axes import Axis, Place, Rules, Split, operands, tensor_at
from .whole_shapes import WholeShapes

# Small ops that follow a large one this closely may join its loop, as a softmax's row sums do.
_NEAR = 12
# A first dimension this long is chunked by choice, since it needs no transposes.
LONG_ENOUGH = 16
# A loop must make this many times the bytes that it hands out whole.
_LEAST_GAIN = 3
# Each round gives up the tensors that turned out to be needed whole. Their ops are sinks in the
# next. The later rounds also give up all that those are made of, and so come to an end.
_ROUNDS = 10
# Where each layer's loop would run all the layers before it, the search would take quadratic time.
# It gives up once the loops hold each op this many times on average.
_MOST_REPEATS = 8

NO_RULE = ", which has no rule for chunks at these shapes"

Refusals = dict[Key, str]
"""Why each large tensor that set off a refusal stays whole. The first reason stands."""


@dataclass(eq=False)
class Loop:
    """Ops that run a chunk at a time, along one axis."""

    length: int
    """The planned size of the axis."""
    splits: list[Split] = field(default_factory=list)
    """Each after its inputs."""
    entries: list[tuple[tf.Tensor, Axis | None]] = field(default_factory=list)
    exits: list[tuple[Split, int]] = field(default_factory=list)
    waits: list[tf.Operation] = field(default_factory=list)
    """The ops outside that its ops had control edges from."""

    @property
    def has_windows(self) -> bool:
        return any(split.window for split in self.splits)

    @property
    def places(self) -> list[Place]:
        return [place for split in self.splits for place in split.places().values()]


@dataclass(frozen=True)
class Grouping:
    """A step's loops over chunks, and what they change outside them."""

    rules: Rules
    loops: Sequence[Loop]
    gone: frozenset[tf.Operation]
    """The ops that no longer run outside a loop."""
    sizers: Sequence[tf.Operation]
    """The ops that take the shape of a tensor in `derived`."""
    derived: Sequence[Key]
    """The tensors whose shapes can be worked out from their inputs', each after those."""


def untransposed(loop: Loop, entry: tf.Tensor) -> tf.Tensor | None:
    """The matrix that an entry is the transpose of, if only products read it, and read it whole.

    Tied embeddings come so. Grappler folds such a transpose into its reader, but not into a loop.
    """
    op = effects.viewed(entry).op
    if (
        op.type not in traits.TRANSPOSES
        or entry.shape.rank != 2
        or not entry.shape.is_fully_defined()
    ):
        return None
    order = tf.get_static_value(op.inputs[1])
    is_same = op.outputs[0].shape == entry.shape and op.outputs[0].dtype == entry.dtype
    if not is_same or order is None or list(order) != [1, 0]:
        return None
    reads = (
        (s, a)
        for s in loop.splits
        for t, a in zip(operands(s.op), s.inputs, strict=True)
        if t is entry
    )
    return (
        op.inputs[0] if all(s.op.type in traits.TURNING and not axis for s, axis in reads) else None
    )


def group_into_loops(
    ops: Sequence[tf.Operation],
    needed: Sequence[tf.Tensor | tf.Operation],
    large: Iterable[tf.Tensor],
    rules: Rules,
    refusals: Refusals,
    given: dict[Key, Axis] | None = None,
    cuts: frozenset[Key] | None = None,
) -> Grouping | None:
    """The loops that keep the `large` tensors from existing whole, or None if there are none.

    `ops` come after their parents. `given` fixes each large tensor's axis. The `cuts` stay whole,
    and loops start from them. The planner judges whether such loops pay.
    """
    shapes = WholeShapes(rules)
    may_join = cache(lambda op: rules.has_rule(op) and shapes.can_tell(op))
    inside = set[Key]()
    for tensor in (tensor for tensor in large if not cuts or key(tensor) not in cuts):
        if may_join(tensor.op):
            inside.add(key(tensor))
        elif tensor.op.type != "IdentityN":  # Its readers read through it.
            refusals.setdefault(key(tensor), f"comes from {_named(tensor.op)}{_no_rule(tensor.op)}")
    for left in reversed(range(_ROUNDS)):
        grouper = _Grouper(ops, inside, rules, may_join, given, refusals, cuts)
        grouping = grouper.run(needed, is_hasty=left < _ROUNDS // 2)
        if not grouper.whole:
            return grouping if grouping.loops else None
        inside -= grouper.whole
    return None


def spread(seed: tf.Tensor, axis: Axis, rules: Rules, within: set[Key] | None) -> dict[Key, Axis]:
    """The axis of each tensor that the seed's leads to. The first way to a tensor wins."""
    found, pending = {key(seed): axis}, [seed]
    for tensor in pending:
        ways = [
            (tensor.op, tensor.value_index, True),
            *((op, at, False) for op, at in _readers(tensor)),
        ]
        for op, at, is_output in ways:
            split = rules.split(op, at, found[key(tensor)], is_output)
            axes = (*split.inputs, *split.outputs) if split else ()
            for other, its in zip((*operands(op), *op.outputs), axes, strict=False):
                if its and key(other) not in found and (within is None or key(other) in within):
                    found[key(other)] = its
                    pending.append(other)
    return found


def _named(op: tf.Operation) -> str:
    """The op's name and type, with the user's line that made it."""
    return f"{op.name} ({', '.join(filter(None, [op.type, graphs.source_line(op)]))})"


def _no_rule(op: tf.Operation) -> str:
    if any(tensor.shape.rank is None for tensor in op.inputs if effects.is_data(tensor.dtype)):
        return f"{NO_RULE}, whose rank is open. Give the inputs a shape, as with tf.ensure_shape"
    return NO_RULE


def _readers(tensor: tf.Tensor) -> Iterator[tuple[tf.Operation, int]]:
    for op in dict.fromkeys(tensor.consumers()):
        for at in (at for at, other in enumerate(op.inputs) if other is tensor):
            yield from _readers(op.outputs[at]) if op.type == "IdentityN" else [(op, at)]


def _only_sized(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The ops whose results are read for their shapes alone. `ops` come after their parents."""
    among, found = set(ops), set[tf.Operation]()
    for op in reversed(ops):
        readers = [reader for t in op.outputs for reader in t.consumers() if reader in among]
        if readers and all(r.type in traits.SHAPES or r in found for r in readers):
            found.add(op)
    return found


def _has_length(loop: Loop, rules: Rules) -> bool:
    """Whether some dimension gives the axis's length at run time."""
    return any(all(rules.factors(place)) for place in loop.places)


@dataclass
class _Needs:
    """A split with all that it needs. Sets of nodes and of sinks are the bits of integers."""

    bit: int
    closure: int
    after: int
    """The sinks that its entries depend on."""
    entries: list[tuple[tf.Tensor, Axis | None]]
    spoiled: int
    """The bytes of the largest large tensor among all its entries, which must then exist whole."""
    fresh: int
    """The part of its closure that waits for all the same sinks."""


@dataclass(eq=False)
class _Group:
    """The sinks that share a loop so far."""

    closure: int = 0
    sinks: int = 0
    after: int = 0
    exits: list[tuple[Split, int]] = field(default_factory=list)


class _Grouper:
    """One round of the search. `whole` gathers the large tensors that it could not keep inside."""

    def __init__(
        self,
        ops: Sequence[tf.Operation],
        inside: set[Key],
        rules: Rules,
        may_join: Callable[[tf.Operation], bool],
        given: dict[Key, Axis] | None,
        refusals: Refusals,
        cuts: frozenset[Key] | None,
    ) -> None:
        self._refusals, self._cuts = refusals, cuts
        self._tied = comparisons.tied(ops) if cuts else set()
        self._ops, self._inside, self._rules, self._may_join = ops, inside, rules, may_join
        self._bytes = rules.sizes.planned.bytes
        self.whole: set[Key] = set()
        self._nodes: dict[Split, _Needs | None] = {}
        self._splits: list[Split] = []
        self._place = {op: at for at, op in enumerate(ops)}
        self._products = 0
        self._unread = _only_sized(ops)
        self._sized: set[Key] = set()
        self._sinks: dict[tf.Operation, int] = {}
        self._near: dict[Key, int] = {}
        self._after: dict[tf.Operation, int] = {}
        self._shape_after: dict[Key, int] = {}
        self._axes = {k: [axis] for k, axis in given.items()} if given else self._candidates()
        for op in ops:
            self._note(op)

    def _candidates(self) -> dict[Key, list[Axis]]:
        """Tensors of one size that feed each other get their axes in the same order."""
        sizes, found = self._rules.sizes, dict[Key, list[Axis]]()
        tensors = [t for op in self._ops for t in op.outputs if key(t) in self._inside]
        alike: dict[int, set[Key]] = {}
        for tensor in tensors:
            alike.setdefault(sizes.planned.elements(tensor), set()).add(key(tensor))
        for seed in sorted(tensors, key=lambda tensor: -len(sizes.of(tensor))):
            dims = [(at, size) for at, size in enumerate(sizes.of(seed)) if size[0] > 1]
            dims.sort(key=lambda dim: (dim[0] > 0 or dim[1][0] < LONG_ENOUGH, -dim[1][0]))
            for at, size in dims if key(seed) not in found else ():
                within = alike[sizes.planned.elements(seed)]
                for place, axis in spread(
                    seed, Axis(at, size, sizes.one), self._rules, within
                ).items():
                    found.setdefault(place, []).append(axis)
        return found

    def _note(self, op: tf.Operation) -> None:
        inputs = operands(op)
        shape_after = (self._shape_after.get(key(t), self._after.get(t.op, 0)) for t in inputs)
        if op.type in traits.SHAPES:
            self._after[op] = reduce(or_, shape_after, 0)
            return
        after = reduce(
            or_, (self._after.get(p, 0) for p in (*(t.op for t in inputs), *self._waits(op))), 0
        )
        is_small = [key(tensor) not in self._inside for tensor in op.outputs]
        is_reader = any(key(tensor) in self._inside for tensor in inputs)
        if is_reader and any(is_small) and op.type != "IdentityN":
            after |= self._sinks.setdefault(op, 1 << len(self._sinks))
        self._after[op] = after
        distance = (
            0 if is_reader else min((self._near.get(key(t), _NEAR) for t in inputs), default=_NEAR)
        )
        is_choice = comparisons.is_choice(
            op.type, [t.dtype for t in inputs], [t.dtype for t in op.outputs]
        )
        is_near = distance < _NEAR and op.type not in traits.PRODUCTS and not is_choice
        # An operand that is itself a shape is needed for its value.
        by_value = op.type in traits.SIZED_BY_VALUES
        sized = (
            self._after.get(t.op, 0)
            for t in inputs
            if by_value and t.dtype.is_integer and key(t) not in self._inside
        )
        own = reduce(or_, (*shape_after, *sized), 0)
        for tensor, small in zip(op.outputs, is_small, strict=True):
            # A bad index must raise its error, so that op runs even if only its shape is read.
            is_idle = op in self._unread and checks_entries(op)
            if small and is_near and self._may_join(op) and not is_idle:
                self._near[key(tensor)] = distance + 1
            if not small or key(tensor) in self._near:
                self._shape_after[key(tensor)] = own

    def _waits(self, op: tf.Operation) -> list[tf.Operation]:
        """Gradient formulas add control edges only to delay an op, which a loop does anyway."""
        return [
            before
            for before in op.control_inputs
            if effects.is_stateful(op.type)
            or not any(key(t) in self._shape_after for t in before.outputs)
        ]

    def _node(self, root: Split) -> _Needs | None:
        pending = [root]
        while pending:
            split = pending[-1]
            children = self._children(split) if split not in self._nodes else []
            missing = [child for child in children if child and child not in self._nodes]
            if missing:
                pending += missing
            elif pending.pop() not in self._nodes:
                self._nodes[split] = self._made(split, children)
        return self._nodes[root]

    def _children(self, split: Split) -> list[Split | None]:
        return [
            self._rules.split(tensor.op, tensor.value_index, axis, is_output=True)
            if axis and (key(tensor) in self._inside or self._is_made_again(tensor, split.op))
            else None
            for tensor, axis in zip(operands(split.op), split.inputs, strict=True)
        ]

    def _is_made_again(self, tensor: tf.Tensor, reader: tf.Operation) -> bool:
        is_tied = reader in self._tied or reader.type in traits.POOLING_GRADIENTS
        return key(tensor) in self._near and (is_tied or key(tensor) not in (self._cuts or ()))

    def _made(self, split: Split, children: list[Split | None]) -> _Needs | None:
        op, closure, after, spoiled, entries = split.op, 0, 0, 0, []
        for tensor, axis, child in zip(operands(op), split.inputs, children, strict=True):
            if child and (node := self._nodes[child]) and child.op.device == op.device:
                closure, after = closure | node.closure, after | node.after
                spoiled = max(spoiled, node.spoiled)
                continue
            # A tie must have both its sides from one run.
            is_tied = op.type in traits.POOLING_GRADIENTS or comparisons.may_tie(op)
            if is_tied and key(tensor) in self._shape_after:
                return None
            spoiled = max(spoiled, self._bytes(tensor) if key(tensor) in self._inside else 0)
            entries.append((tensor, axis))
            after |= self._after.get(tensor.op, 0)
        after = reduce(or_, (self._after.get(before, 0) for before in self._waits(op)), after)
        bit = 1 << len(self._splits)
        self._splits.append(split)
        self._products |= bit if op.type in traits.PRODUCTS else 0
        nodes = (self._nodes[child] for child in children if child)
        fresh = reduce(or_, (n.bit | n.fresh for n in nodes if n and n.after == after), 0)
        return _Needs(bit, closure | bit, after, entries, spoiled, fresh)

    def run(self, needed: Sequence[tf.Tensor | tf.Operation], is_hasty: bool) -> Grouping:
        """Walks back from what is needed, and so leaves out all that only a loop's ops read."""
        live = {
            key(effects.through_identities(t)) for t in needed if not isinstance(t, tf.Operation)
        }
        running = {op for op in needed if isinstance(op, tf.Operation)}
        self._refuse(live, "is returned")
        groups: list[_Group] = []
        gone, sizers, seen = set(), [], 0
        for op in reversed(self._ops):
            wanted = [t for t in op.outputs if key(t) in live]
            if op.type == "IdentityN" or not (wanted or op in running):
                gone.update([op] if any(key(t) in self._shape_after for t in op.outputs) else [])
                continue
            reads, waits = operands(op), self._waits(op)
            if op.type in traits.SHAPES and any(key(t) in self._shape_after for t in reads):
                sizers.append(op)
                reads = self._sized_by(reads)
            elif op in self._sinks and op not in running and (split := self._best(op, groups)):
                node = self._nodes[split]
                assert node
                self._join(groups, split, node, wanted)
                if sum(g.closure.bit_count() for g in groups) > _MOST_REPEATS * len(self._splits):
                    self._refuse(self._inside, "would be computed anew in too many loops")
                    return Grouping(self._rules, [], frozenset(), [], [])
                gone.add(op)
                new = [self._splits[at] for at in _bits(node.closure & ~seen)]
                seen |= node.closure
                reads = [t for s in new for t, _ in self._entries(s)]
                self._hold([(s.op, t) for s in new for t, _ in self._entries(s)])
                reads += self._sized_by(
                    [t for s in new for t in s.op.outputs if key(t) in self._shape_after]
                )
                waits = [before for s in new for before in self._waits(s.op)]
            elif is_hasty or not any(key(tensor) in self._inside for tensor in wanted):
                self._hold([(op, tensor) for tensor in reads])
            else:
                reads = [tensor for tensor in reads if key(tensor) not in self._inside]
            live.update(map(key, reads))
            running.update(waits)
            if waits:
                awaited = (key(tensor) for before in waits for tensor in before.outputs)
                self._refuse(awaited, f"is waited for by {op.name}")
        loops = [self._loop(group) for group in reversed(groups)]
        for loop in loops:
            made = [t for s in loop.splits for t in s.op.outputs if key(t) in self._inside]
            joined = sum(self._bytes(s.op.outputs[at]) for s, at in loop.exits if s.outputs[at])
            spared = sum(self._bytes(t) for t in made if t.op.type not in traits.VIEWS)
            if not _has_length(loop, self._rules):
                self._refuse(map(key, made), "has its axis merged with sizes that are open")
            elif spared < _LEAST_GAIN * joined and self._cuts is None:
                self._refuse(map(key, made), "would leave a result that is nearly as large")
        return Grouping(self._rules, loops, frozenset(gone), sizers[::-1], list(self._shape_after))

    def _hold(self, reads: list[tuple[tf.Operation, tf.Tensor]]) -> None:
        for op, tensor in (read for read in reads if key(read[1]) in self._inside):
            if any(key(made) in self.whole for made in op.outputs):
                self.whole.add(key(tensor))  # The cause lies further on.
            elif op.graph.building_function and op in {t.op for t in op.graph.outputs}:
                self._refuse([key(tensor)], "is returned")
            else:
                cause = "" if self._may_join(op) else _no_rule(op)
                self._refuse([key(tensor)], f"is needed whole by {_named(op)}{cause}")

    def _refuse(self, tensors: Iterable[Key], reason: str) -> None:
        for tensor in filter(self._inside.__contains__, tensors):
            self.whole.add(tensor)
            self._refusals.setdefault(tensor, reason)

    def _entries(self, split: Split) -> list[tuple[tf.Tensor, Axis | None]]:
        node = self._nodes[split]
        return node.entries if node else []

    def _sized_by(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """The tensors that exist whole, and whose shapes or values these shapes follow from."""
        pending, found = [t for t in tensors if not t.shape.is_fully_defined()], []
        seen = self._sized
        for tensor in pending:
            if key(tensor) in seen:
                continue
            seen.add(key(tensor))
            if key(tensor) not in self._shape_after:
                found.append(tensor)
            elif not tensor.shape.is_fully_defined():
                pending += operands(tensor.op)
        return found

    def _best(self, sink: tf.Operation, groups: list[_Group]) -> Split | None:
        """The first split that spoils least, and shares work with a loop if any does."""
        ranks = {}
        for at, tensor in enumerate(operands(sink)):
            for axis in self._axes.get(key(tensor), ()) if key(tensor) in self._inside else ():
                split = self._rules.split(sink, at, axis, is_output=False)
                if split and self._may_join(sink) and (node := self._node(split)):
                    ranks[split] = node.spoiled, not any(self._shares(g, node) for g in groups)
        return min(ranks, key=ranks.__getitem__, default=None)

    def _shares(self, group: _Group, node: _Needs) -> bool:
        """Every layer reads one mask, and that is no reason to share a loop."""
        if self._cuts is not None and node.fresh:
            # Or a filter's gradient could wait for the next layer's loop, and hold its own input.
            return bool(group.closure & node.fresh)
        return bool(group.closure & ((node.closure & self._products & ~node.bit) or node.closure))

    def _join(
        self, groups: list[_Group], split: Split, node: _Needs, wanted: list[tf.Tensor]
    ) -> None:
        joined = _Group(node.closure, self._sinks[split.op], node.after)
        joined.exits = [(split, t.value_index) for t in wanted if key(t) not in self._inside]
        for group in [group for group in groups if self._shares(group, node)]:
            sinks, after = group.sinks | joined.sinks, group.after | joined.after
            others = [other for other in groups if other is not group]
            if not sinks & _waited_for(after, others):
                groups.remove(group)
                joined = _Group(
                    group.closure | joined.closure, sinks, after, group.exits + joined.exits
                )
        groups.append(joined)

    def _loop(self, group: _Group) -> Loop:
        splits = [self._splits[at] for at in _bits(group.closure)]
        splits.sort(key=lambda split: self._place[split.op])
        entries = {(key(t), axis): (t, axis) for s in splits for t, axis in self._entries(s)}
        length = next(axis for axis in splits[-1].inputs if axis).length[0]
        waits = dict.fromkeys(before for split in splits for before in self._waits(split.op))
        loop = Loop(length, splits, list(entries.values()), group.exits[::-1], list(waits))
        if loop.has_windows:
            _, axis = max(loop.places, key=lambda p: (self._bytes(tensor_at(p)), -p[1].length[0]))
            loop.length = axis.length[0]
        return loop


def _waited_for(after: int, groups: list[_Group]) -> int:
    """To wait for one sink of a loop is to wait for all that the loop does."""
    while more := reduce(or_, (g.after | g.sinks for g in groups if g.sinks & after), 0) & ~after:
        after |= more
    return after


def _bits(number: int) -> list[int]:
    return [found.start() for found in re.finditer("1", bin(number)[::-1])]
