"""Constants, inputs and variables, and the ops that have effects."""

import tensorflow as tf

from .._target import Target
from .._tensorflow import graphs
from .common import traits as t
from .common.readings import Planned, Shape
from .common.record import Scratch, describe, others

describe("Const", t.CONSTANTS, t.ALIKE_UNDER_XLA)
describe("HostConst PlaceholderWithDefault", t.SOURCES)
describe("Placeholder", t.PLACEHOLDERS, t.FED, t.ALIKE_UNDER_XLA)
describe("PlaceholderV2", t.PLACEHOLDERS)
describe("IteratorGetNext", t.FED)
describe("VarHandleOp Variable VariableV2", t.VARIABLES, t.HELD)


def _looked_up(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape | None:
    if not known.rank or tensor.op.get_attr("batch_dims"):
        return None
    ids = shapes.of(tensor.op.inputs[1])
    rows = known[len(ids) :]
    return (*ids, *rows) if rows.is_fully_defined() else None


describe("ReadVariableOp", t.VARIABLES, t.WHOLE_READS, t.ALIKE_UNDER_XLA)
describe("ResourceGather", t.READS, t.BY_ROWS, through_handles=_looked_up)
describe("ResourceGatherNd", t.READS, t.BY_ROWS)
describe("VariableShape", t.READS)


def _copied(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """A variable is copied before it is written, if a gradient op still holds its value."""
    size = graphs.bytes_behind(op.inputs[0])
    return Scratch(size, size)


describe("AssignVariableOp", t.WRITES, t.ALIKE_UNDER_XLA)
describe("AssignAddVariableOp AssignSubVariableOp", t.WRITES, t.ALIKE_UNDER_XLA, scratch=_copied)
describe(others("^ResourceApply"), t.WRITES, scratch=_copied)
describe(others("^Resource(Scatter|SparseApply)"), t.WRITES, t.BY_ROWS)
describe(others("^(Assign|ResourceStridedSliceAssign)"), t.WRITES)

describe(
    "AllToAll CollectivePermute CrossReplicaSum InplaceAdd InplaceSub InplaceUpdate "
    "PyFuncStateless XlaAllReduce XlaReduceScatter",
    t.HIDDEN_EFFECTS,
)
# These run a function that is not looked into, and count as stateless whatever it does.
describe("For MapDefun", t.HIDDEN_EFFECTS)
