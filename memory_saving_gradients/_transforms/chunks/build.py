"""Builds the loops beside the ops that they stand for, and points those ops' readers at them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._analysis.effects import is_stateful
from ..._analysis.sessions import waited_for
from ..._analysis.step import Merged, parents_first, walk_back
from ..._ops import traits
from ..._ops.pooling import pool_again
from ..._report import progress
from ..._tensorflow import concrete, formulas, graphs
from ..._tensorflow.host import on_host
from ..edits import Edits, note_joined
from .axes import Rules, operands
from .grouping import Loop
from .loop import Builder
from .merging import Chunked
from .whole_shapes import WholeShapes

SCOPE = "chunks"

# By a loop's form: its function, and the tensors that it was first given.
Traced = dict[Hashable, tuple[Any, list[Key]]]


class Built:
    """A function's loops. All are built before any stands in, since one may read another."""

    def __init__(self) -> None:
        self.calls: dict[Merged, tf.Operation] = {}
        self.islands: dict[Merged, tf.Operation] = {}
        """The `calls` that XLA compiles by themselves."""
        self.results: dict[Key, tf.Tensor] = {}
        self._gone: set[tf.Operation] = set()
        self._traced: Traced = {}
        self._tiled: list[tf.Tensor] = []
        self._shapes: list[tf.Tensor] = []

    def add(self, chunked: Chunked, rows: Mapping[Merged, int]) -> list[tf.Tensor]:
        """Returns a flag for each loop that might have to run whole.

        It is set where that takes more memory than was planned.
        """
        grouping, rules, overflows = chunked.grouping, chunked.grouping.rules, []
        graph, shapes = grouping.loops[0].splits[0].op.graph, WholeShapes(rules, grouping.derived)
        self._gone |= grouping.gone
        with graph.as_default(), formulas.unrecorded(), graphs.no_control_dependencies(graph):
            with graph.name_scope(None), graph.name_scope(SCOPE), graph.device(None):
                for op in grouping.sizers:
                    with graph.device(op.device):
                        sizes = _sizes(op, shapes)
                    self.results |= zip(map(key, op.outputs), sizes, strict=True)
                    self._shapes += [t.op.inputs[0] if t.op.type == "Prod" else t for t in sizes]
                for at, (loop, op) in enumerate(zip(grouping.loops, chunked.ops, strict=True)):
                    progress.say(f"building loop {at + 1} of {len(grouping.loops)}")
                    with graph.device(op.device):
                        built = Builder(loop, rows[op], rules, shapes)
                        if built.extents.holds is not True:
                            scratch = op.chunks.scratch(rows[op])
                            overflows.append(_overflows(loop, built, scratch, rules, shapes))
                        results = _call(loop, built, self._traced)
                    self.results |= zip(map(key, op.outputs), results, strict=True)
                    self.calls[op] = results[0].op
                    if built.target.is_island:
                        self.islands[op] = results[0].op
                    self._tiled += results * loop.has_windows
        return overflows

    def stand_in(self, graph: tf.Graph, edits: Edits) -> None:
        edits.restore_for_derivatives(graph)
        note_joined(self.results)
        for (op, index), new in self.results.items():
            new.set_shape(op.outputs[index].shape)
            edits.replace(op.outputs[index], new)
        with graph.as_default(), formulas.unrecorded(), graphs.no_control_dependencies(graph):
            _count_in_int64(self._shapes, edits)
            for reader in [op for new in self._tiled for op in new.consumers()]:
                # Tiles overlap, so an image's row and its pooled row may come from two turns.
                if reader not in self._gone and (pooled := pool_again(reader)) is not None:
                    edits.redirect(reader, 1, pooled)
        for op in self._gone:
            for waiting in graphs.control_readers(op):
                if not is_stateful(waiting.type):
                    edits.release(op, waiting)


def check_order(ops: Sequence[tf.Operation]) -> None:
    """Gates and fences follow the planned order, so an edge against it could close a cycle."""
    place, latest = {op: at for at, op in enumerate(ops)}, dict[tf.Operation, int]()
    before = {op: waited_for(op) for op in walk_back(ops)}
    for op in parents_first(ops, before):
        last = max(map(latest.__getitem__, before[op]), default=-1)
        if last >= place.get(op, len(ops)):
            raise RuntimeError(f"{op.name} was planned ahead of {ops[last].name}, which it needs")
        latest[op] = place.get(op, last)


def _overflows(
    loop: Loop, built: Builder, scratch: int, rules: Rules, shapes: WholeShapes
) -> tf.Tensor:
    made = (tensor for split in loop.splits for tensor in split.op.outputs)
    largest = max(made, key=rules.sizes.planned.bytes)
    dims = [shapes.symbols.build(dim) for dim in shapes.made(largest)]
    with on_host():
        is_large = tf.reduce_prod(tf.cast(dims, tf.int64)) > scratch // largest.dtype.size
        return is_large & tf.logical_not(built.extents.holds)


def _sizes(op: tf.Operation, shapes: WholeShapes) -> list[tf.Tensor]:
    results = []
    for tensor, output in zip(operands(op), op.outputs, strict=True):
        if tensor.shape.rank is None:
            # It shares a `ShapeN`, and exists whole.
            results.append(tf.shape(tensor, output.dtype))
            continue
        built = [shapes.symbols.build(dim) for dim in shapes.of(tensor)]
        with on_host():
            dims = [tf.cast(dim, output.dtype) for dim in built]
            shape = tf.stack(dims) if dims else tf.zeros([0], output.dtype)
            if op.type == "Rank":
                results.append(tf.constant(len(dims)))
            else:
                results.append(tf.reduce_prod(shape) if op.type == "Size" else shape)
    return results


def _count_in_int64(shapes: Sequence[tf.Tensor], edits: Edits) -> None:
    """Widens the products of these shapes' sizes that become floats, as in a mean's gradient.

    TensorFlow takes them in int32, which a tensor that never exists whole may well overflow.
    """
    sizes = {key(tensor): tensor for tensor in shapes}
    for tensor in (pending := list(shapes)):
        for op in tensor.consumers():
            if op.type == "Pack" or (op.type in traits.PICKING_SIZES and op.inputs[0] is tensor):
                pending += [t for t in op.outputs if key(t) not in sizes]
                sizes |= {key(t): t for t in op.outputs}
    products = (op for t in sizes.values() for op in t.consumers() if op.type == "Prod")
    for op in dict.fromkeys(op for op in products if op.outputs[0].dtype == tf.int32):
        for cast in (reader for reader in op.outputs[0].consumers() if reader.type in traits.CASTS):
            if cast.outputs[0].dtype.is_floating:
                with on_host():
                    wide = tf.cast(op.inputs[0], tf.int64)
                    count = tf.reduce_prod(wide, op.inputs[1], op.get_attr("keep_dims"))
                    edits.replace(cast.outputs[0], tf.cast(count, cast.outputs[0].dtype))


def _call(loop: Loop, built: Builder, traced: Traced) -> list[tf.Tensor]:
    """Runs a loop as one call, which a gate can hold back and a replay can copy.

    A model's blocks are mostly alike. Their loops share a function, which is traced only once.
    """
    last, (form, given) = loop.splits[-1].op, built.form()
    if form not in traced:
        run = tf.function(built.run, autograph=False, jit_compile=built.target.is_island or None)
        function = run.get_concrete_function()
        traced[form] = function, list(map(key, given))
    function, first = traced[form]
    own = dict(zip(first, given, strict=True))
    with (
        last.graph.control_dependencies(loop.waits),
        last.graph.name_scope(last.name.rpartition("/")[0] or "loop"),
    ):
        return concrete.call_on(function, [own[key(t)] for t in function.captured_inputs])
