"""Builds the loops beside the ops that they stand for, and points those ops' readers at them."""

import math
from collections.abc import Sequence

import tensorflow as tf

from ..._analysis.chunks.axes import Rules, operands
from ..._analysis.chunks.regions import Loop, Regions
from ..._analysis.chunks.whole_shapes import WholeShapes
from ..._analysis.effects import is_stateful
from ..._analysis.stand_ins import StandIn, stand_ins_of
from ..._tensorflow import formulas, graphs
from ..._tensorflow.host import on_host
from ..edits import Edits
from .loop import ChunkLoop

SCOPE = "chunks"


def chunk(
    regions: Regions, sized: Sequence[tuple[int, int, float]], rules: Rules, edits: Edits
) -> list[tf.Tensor]:
    """`sized` has each loop's rows, scratch and seconds.

    Returns a flag for each loop that might have to run whole. It is set where that takes more
    memory than was planned.
    """
    graph = regions.loops[0].splits[0].op.graph
    shapes = WholeShapes(rules, regions.derived)
    replaced: list[tuple[tf.Tensor, tf.Tensor]] = []
    overflows = []
    with graph.as_default(), formulas.unrecorded(), graphs.no_control_dependencies(graph):
        with graph.name_scope(None), graph.name_scope(SCOPE), graph.device(None):
            for op in regions.sizers:
                start = graphs.operation_count(graph)
                with graph.device(op.device):
                    replaced += zip(op.outputs, _sizes(op, shapes), strict=True)
                _place(graph, start, op)
            for loop, (rows, scratch, seconds) in zip(regions.loops, sized, strict=True):
                start = graphs.operation_count(graph)
                exits = [split.op.outputs[at] for split, at in loop.exits]
                with graph.device(loop.splits[-1].op.device):
                    built = ChunkLoop(loop, rows, rules, shapes)
                    if built.holds is not True:
                        overflows.append(_overflows(loop, built, scratch, rules, shapes))
                    results = _call(loop, built)
                replaced += zip(exits, results, strict=True)
                planned = [rules.sizes.planned.of(tensor) for tensor in exits]
                last = _place(graph, start, max((t.op for t in exits), key=graphs.creation_index))
                stand_ins_of(graph)[results[0].op] = StandIn(last, planned, scratch, seconds)
    edits.restore_for_derivatives(graph)
    for old, new in replaced:
        new.set_shape(old.shape)
        edits.replace(old, new)
    for op in regions.gone:
        for waiting in graphs.control_readers(op):
            if not is_stateful(waiting.type):
                edits.release(op, waiting)
    return overflows


def _overflows(
    loop: Loop, built: ChunkLoop, scratch: int, rules: Rules, shapes: WholeShapes
) -> tf.Tensor:
    made = (tensor for split in loop.splits for tensor in split.op.outputs)
    largest = max(made, key=rules.sizes.planned.bytes)
    dims = [shapes.symbols.build(dim) for dim in shapes.made(largest)]
    with on_host():
        is_large = tf.reduce_prod(tf.cast(dims, tf.int64)) > scratch // largest.dtype.size
        return is_large & tf.logical_not(built.holds)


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
            if op.type in ("Rank", "Size"):
                count = len(dims) if op.type == "Rank" else math.prod(dims)
                results.append(tf.cast(count, output.dtype))
            else:
                results.append(tf.stack(dims) if dims else tf.zeros([0], output.dtype))
    return results


def _call(loop: Loop, built: ChunkLoop) -> list[tf.Tensor]:
    """As one call, so that the planner sees one op."""
    last = loop.splits[-1].op
    function = tf.function(built.run, autograph=False).get_concrete_function()
    with (
        last.graph.control_dependencies(loop.waits),
        last.graph.name_scope(last.name.rpartition("/")[0] or "loop"),
    ):
        return list(function())


def _place(graph: tf.Graph, start: int, original: tf.Operation) -> int:
    """The new ops take the original's place in the order of the step."""
    index = graphs.creation_index(original)
    stand_ins_of(graph).update(dict.fromkeys(graph.get_operations()[start:], StandIn(index)))
    return index
