"""Ops whose every entry follows from their inputs' entries at the same place."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from .._target import Target
from .common import formulas
from .common import traits as t
from .common.emitting import Chunk
from .common.images import is_channels_last
from .common.labels import Labels, from_left, from_right
from .common.readings import Exact, Planned, Probed
from .common.record import describe, others
from .common.symbols import Fact

# About the length of Eigen's polynomial for tanh or exp.
_FLOPS_PER_TRANSCENDENTAL = 20


def entry_by_entry(op: tf.Operation, sizes: Probed) -> Labels | None:
    if op.type == "BiasAdd" and not is_channels_last(op):
        image = from_left(op.inputs[0], sizes)
        return Labels([image, (1,)], [image])
    if op.type == "Bitcast" and op.inputs[0].dtype.size != op.outputs[0].dtype.size:
        return None
    # The older select broadcasts a vector of conditions along the first axis.
    is_first = op.type == "Select" and len(sizes.of(op.inputs[0])) == 1
    row = from_left if is_first else from_right
    return Labels([row(tensor, sizes) for tensor in op.inputs], [row(op.outputs[0], sizes)])


def transcendental(op: tf.Operation, shapes: Planned, target: Target) -> float:
    return shapes.elements(op.outputs[0]) * _FLOPS_PER_TRANSCENDENTAL


def _floor_divide(whole: Any, part: Any) -> Any:
    return whole // part if part else None


def _ensure_chunk(chunk: Chunk) -> list[tf.Tensor]:
    return [tf.ensure_shape(chunk.inputs[0], chunk.static[0])]


def _ensure_size(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    size, wanted = shapes.of(op.inputs[0])[dim], tf.TensorShape(op.get_attr("shape"))[dim]
    return () if wanted is None else formulas.tried_if_open(_ensured, shapes, size, [wanted])


def _ensured(empty: tf.Tensor, size: int) -> tf.Tensor:
    return tf.ensure_shape(empty, [None, size])


def elementwise(types: str, *having: t.Trait, **fields: Any) -> None:
    describe(types, t.ELEMENTWISE, *having, labels=entry_by_entry, **fields)


def _in_place(types: str, *having: t.Trait, **fields: Any) -> None:
    elementwise(types, t.IN_PLACE, *having, **fields)


_function = partial(_in_place, flops=transcendental)

# Functions of one operand, and their gradients.
_function(
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Digamma Erf Erfc Exp Expm1 Lgamma Log Log1p Selu "
    "Sigmoid Sin Sinh Softplus Tan Tanh",
    t.DEAR,
)
_function("Elu", t.DEAR, t.AFTER_A_CONVOLUTION)
_in_place("LeakyRelu Relu Relu6", t.AFTER_A_CONVOLUTION)
_in_place("Rsqrt Sqrt", t.DEAR)
_in_place("Neg", t.DISTRIBUTIVE)
_in_place(
    "Abs EluGrad Inv LeakyReluGrad LogicalNot Reciprocal ReciprocalGrad Relu6Grad ReluGrad "
    "RsqrtGrad SeluGrad SigmoidGrad Sign SoftplusGrad Softsign SoftsignGrad SqrtGrad Square "
    "TanhGrad"
)
elementwise("Ceil Floor IsFinite IsInf IsNan Rint Round Snapshot")
elementwise("Cast", t.CASTS, t.LINEAR, t.MOVES, t.DISTRIBUTIVE)
_in_place("CheckNumerics", lacks=[t.ALIKE_UNDER_XLA])

# Views.
elementwise("Identity", t.VIEWS, t.PASSED_THROUGH, t.IDENTITIES)
elementwise("PreventGradient StopGradient", t.VIEWS, t.PASSED_THROUGH)
elementwise("Bitcast", t.VIEWS, lacks=[t.DISTRIBUTIVE])
elementwise("EnsureShape", t.VIEWS, chunk=_ensure_chunk, check=_ensure_size)

# Arithmetic.
_in_place("Add AddV2", t.BROADCASTING, t.ADDING, t.LINEAR, on_numbers=operator.add)
_in_place("Sub", t.BROADCASTING, t.ADDING, t.LINEAR, on_numbers=operator.sub)
_in_place("Mul", t.BROADCASTING, t.SCALING, t.DISTRIBUTIVE, on_numbers=operator.mul)
_in_place("Div", t.BROADCASTING, t.SCALING, t.DEAR, t.DIVIDING)
_in_place("RealDiv", t.BROADCASTING, t.SCALING, t.DEAR)
_in_place("DivNoNan LogicalAnd LogicalOr MulNoNan SquaredDifference", t.BROADCASTING)
_in_place("AddN", t.ADDING_MANY)
_in_place("BiasAdd", t.WITH_LAYOUT, t.AFTER_A_CONVOLUTION)
_function("Atan2", t.BROADCASTING, t.DEAR)
_function("Pow", t.BROADCASTING, t.DEAR, t.DIVIDING)
elementwise("FloorDiv", t.BROADCASTING, t.DIVIDING, on_numbers=_floor_divide)
elementwise("FloorMod", t.BROADCASTING, t.DIVIDING)
elementwise(
    "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift Xdivy Xlog1py Xlogy", t.BROADCASTING
)

# Special functions, complex numbers and rarer arithmetic. Neither XLA's kernels for them nor their
# layouts are known.
_rare = partial(elementwise, lacks=[t.ALIKE_UNDER_XLA, t.FOLLOWING_LAYOUT])
_special = partial(_rare, flops=transcendental)
_special(others("^(Bessel|Fresnel)"), t.DEAR)
_special("Angle Betainc Dawsn Erfinv Expint Ndtri Spence", t.DEAR)
_special("Igamma IgammaGradA Igammac Polygamma RandomGammaGrad Zeta", t.DEAR, t.BROADCASTING)
_rare("BiasAddV1 ComplexAbs Conj Imag InvGrad Invert PopulationCount Real")
_rare("Complex NextAfter", t.BROADCASTING)
_rare("Mod TruncateDiv TruncateMod", t.BROADCASTING, t.DIVIDING)

# Comparisons and choices.
elementwise("Less", t.BROADCASTING, t.COMPARISONS, on_numbers=operator.lt)
elementwise("LessEqual", t.BROADCASTING, t.COMPARISONS, on_numbers=operator.le)
elementwise("Greater", t.BROADCASTING, t.COMPARISONS, on_numbers=operator.gt)
elementwise("GreaterEqual", t.BROADCASTING, t.COMPARISONS, on_numbers=operator.ge)
elementwise("Equal NotEqual", t.BROADCASTING, t.COMPARISONS)
elementwise("ApproximateEqual", t.COMPARISONS)
_in_place("Maximum", t.BROADCASTING, t.PAIRWISE_EXTREMES, on_numbers=max)
_in_place("Minimum", t.BROADCASTING, t.PAIRWISE_EXTREMES, on_numbers=min)
_in_place("ClipByValue", t.PAIRWISE_EXTREMES)
_in_place("Select", t.SELECTS)
elementwise("SelectV2", t.SELECTS, t.BROADCASTING, t.LINEAR, lacks=[t.FOLLOWING_LAYOUT])
