"""Families of TensorFlow op types. Ops are classified by type alone, never by name."""

import tensorflow as tf


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


MATMULS = _family("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 SparseMatMul")
CONVOLUTIONS = _family("Conv Conv2D Conv3D DepthwiseConv2dNative")
# In a forward pass, these are transposed convolutions.
INPUT_GRADIENTS = _family(
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"
)
FILTER_GRADIENTS = _family(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter"
)
ALL_CONVOLUTIONS = CONVOLUTIONS | INPUT_GRADIENTS | FILTER_GRADIENTS
PRODUCTS = MATMULS | ALL_CONVOLUTIONS | {"Einsum", "XlaEinsum"}

# They have a `data_format`, which Grappler may change on a GPU.
WITH_LAYOUT = ALL_CONVOLUTIONS - {"Conv"} | _family(
    "AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BiasAdd BiasAddGrad DepthToSpace FusedBatchNorm "
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3 FusedBatchNormV2 "
    "FusedBatchNormV3 MaxPool MaxPool3D MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 MaxPoolV2 "
    "SpaceToDepth"
)

# Their values exist before the step starts.
SOURCES = _family(
    "Const HostConst Placeholder PlaceholderV2 PlaceholderWithDefault ReadVariableOp VarHandleOp "
    "Variable VariableV2"
)

# Their output shares its first input's buffer.
VIEWS = _family(
    "Bitcast EnsureShape ExpandDims Identity PreventGradient Reshape Squeeze StopGradient"
)
# Grappler moves a cast across these, to have them work on the narrower type.
CROSSED_BY_CASTS = VIEWS | _family(
    "BatchToSpaceND DepthToSpace ReverseV2 Roll SpaceToBatchND SpaceToDepth Transpose"
)
# Views when the output has as many elements as the input, as in the gradient of a broadcast
# that turned out not to be one.
MAYBE_VIEWS = _family("BroadcastTo Mean Sum Tile")

# Grappler regroups these to bring constants together: (a * b) * c may become a * (b * c).
REGROUPED = (_family("Div Mul RealDiv"), _family("Add AddV2 Sub"))

DRAWS = _family(
    "StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform StatelessRandomUniformV2 "
    "StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformFullInt "
    "StatelessRandomUniformFullIntV2 StatelessTruncatedNormal StatelessTruncatedNormalV2"
)

# Linear in their float inputs, so their gradients can depend on those inputs' shapes alone.
LINEAR = _family(
    "Add AddV2 AvgPool AvgPool3D BroadcastTo Cast ConcatV2 ExpandDims GatherNd GatherV2 Mean Pad "
    "Reshape ResizeBilinear ResizeNearestNeighbor SelectV2 Slice Squeeze StridedSlice Sub Sum Tile"
)

REDUCTIONS = _family("Max Mean Min Prod Sum")
ALL_REDUCTIONS = REDUCTIONS | _family("All Any ArgMax ArgMin")
PADS = _family("MirrorPad Pad PadV2")

# With the value that each repeats.
FILLED_LIKE = {"OnesLike": 1, "ZerosLike": 0}

# They take a variable's handle and leave the variable as it is.
READS = _family("ReadVariableOp ResourceGather ResourceGatherNd VariableShape")

# How the types of those that change it begin.
WRITES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceSparseApply")

SHAPES = _family("Rank Shape ShapeN Size")

# Stateless by their definitions, and still unsafe to run twice.
HIDDEN_EFFECTS = _family(
    "CrossReplicaSum AllToAll CollectivePermute FractionalAvgPool FractionalMaxPool "
    "InplaceAdd InplaceSub InplaceUpdate PyFuncStateless XlaAllReduce XlaReduceScatter"
)

# They compare their first two inputs.
COMPARISONS = _family(
    "ApproximateEqual Equal FractionalMaxPoolGrad Greater GreaterEqual Less LessEqual NotEqual"
)
SELECTS = _family("Select SelectV2")
# Their gradients compare their inputs with each other, or with their output.
PAIRWISE_EXTREMES = _family("ClipByValue Maximum Minimum")
EXTREMES = _family(
    "Max MaxPool MaxPool3D MaxPoolV2 Min NthElement SegmentMax SegmentMaxV2 SegmentMin "
    "SegmentMinV2 TensorScatterMax TensorScatterMin UnsortedSegmentMax UnsortedSegmentMin"
)
# Each reads the input and the output of the op that it maps to.
POOLING_GRADIENTS = {
    "MaxPoolGrad": "MaxPool",
    "MaxPoolGradGrad": "MaxPool",
    "MaxPoolGradV2": "MaxPoolV2",
    "MaxPoolGradGradV2": "MaxPoolV2",
    "MaxPool3DGrad": "MaxPool3D",
    "MaxPool3DGradGrad": "MaxPool3D",
}

V1_CONTROL_FLOW = _family(
    "Enter Exit LoopCond Merge NextIteration RefEnter RefExit RefMerge RefNextIteration "
    "RefSwitch Switch"
)
V1_BRANCHING = _family("Merge RefMerge RefSwitch Switch")
CALLS = _family("PartitionedCall StatefulPartitionedCall")
LOOPS = _family("StatelessWhile While")
BRANCHES = _family("Case If StatelessCase StatelessIf")
# How a loop's body and a branch keep a tensor for their gradients.
STORES = _family("OptionalFromValue TensorListPushBack")

TRANSCENDENTAL = _family(
    "Acos Acosh Asin Asinh Atan Atan2 Atanh Cos Cosh Digamma Elu Erf Erfc Exp Expm1 Lgamma Log "
    "Log1p LogSoftmax Pow Selu Sigmoid Sin Sinh Softmax Softplus Tan Tanh"
)
FOURIER = _family("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D")

# Their kernels write over an input that nothing else holds.
IN_PLACE = TRANSCENDENTAL | _family(
    "Abs Add AddN AddV2 BiasAdd CheckNumerics ClipByValue Div DivNoNan EluGrad FusedBatchNorm "
    "FusedBatchNormV2 FusedBatchNormV3 IdentityN Inv LeakyRelu LeakyReluGrad LogicalAnd LogicalNot "
    "LogicalOr Maximum Merge Minimum Mul MulNoNan Neg OnesLike RealDiv Reciprocal ReciprocalGrad "
    "Relu Relu6 Relu6Grad ReluGrad Rsqrt RsqrtGrad Select SeluGrad SigmoidGrad Sign "
    "SoftmaxCrossEntropyWithLogits SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square "
    "SquaredDifference Sub Switch TanhGrad ZerosLike"
)

# Each entry of the output follows from the inputs' entries at the same place, after broadcasting.
ELEMENTWISE = (
    (IN_PLACE | COMPARISONS | SELECTS)
    - _family(
        "FractionalMaxPoolGrad FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 IdentityN "
        "LogSoftmax Merge Softmax SoftmaxCrossEntropyWithLogits Switch"
    )
) | _family(
    "Bitcast BitwiseAnd BitwiseOr BitwiseXor Cast Ceil EnsureShape Floor FloorDiv FloorMod "
    "Identity IsFinite IsInf IsNan LeftShift PreventGradient RightShift Rint Round Snapshot "
    "StopGradient Xdivy Xlog1py Xlogy"
)
# They stretch an operand's size of 1 to the other's. Other ops fail where sizes differ.
BROADCASTING = _family(
    "Add AddV2 Atan2 BatchMatMulV2 BatchMatMulV3 BitwiseAnd BitwiseOr BitwiseXor BroadcastTo Div "
    "DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual LeftShift Less LessEqual LogicalAnd "
    "LogicalOr Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv RightShift SelectV2 "
    "SquaredDifference Sub Xdivy Xlog1py Xlogy"
)
RESHAPES = _family("ExpandDims Reshape Squeeze")
# They treat the examples of a batch apart. Each maps to its inputs that have a batch.
BATCHED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(CONVOLUTIONS - {"Conv"}, (0,)),
    **dict.fromkeys(_family("AvgPool AvgPool3D MaxPool MaxPool3D"), (0,)),
    **dict.fromkeys(
        _family("ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad"),
        (0,),
    ),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), (0,)),
    **dict.fromkeys(INPUT_GRADIENTS, (2,)),
    **dict.fromkeys(FILTER_GRADIENTS, (0, 2)),
    **dict.fromkeys(("AvgPoolGrad", "AvgPool3DGrad"), (1,)),
    **dict.fromkeys(("MaxPoolGrad", "MaxPool3DGrad"), (0, 1, 2)),
    **dict.fromkeys(("ResizeBicubicGrad", "ResizeBilinearGrad"), (0, 1)),
}
# Each maps to its input that gives the output's shape.
SHAPED_BY = {
    **dict.fromkeys(_family("BroadcastTo Reshape"), 1),
    **dict.fromkeys(_family("AvgPool3DGrad AvgPoolGrad Fill StatelessRandomUniformV2"), 0),
    **dict.fromkeys(INPUT_GRADIENTS | {"StridedSliceGrad"}, 0),
    **dict.fromkeys(("ScatterNd", "Slice"), 2),
}
# The shapes of their outputs depend on the values of their integer inputs.
SIZED_BY_VALUES = (ALL_REDUCTIONS | PADS | set(SHAPED_BY)) | _family(
    "BatchToSpaceND ExpandDims MirrorPadGrad ResizeBicubic ResizeBilinear ResizeNearestNeighbor "
    "ResizeNearestNeighborGrad SpaceToBatchND SplitV StridedSlice Tile UnsortedSegmentSum"
)
# Their own kernels give what XLA's do, but for rounding.
ALIKE_UNDER_XLA = (
    (ELEMENTWISE | MATMULS | CONVOLUTIONS | ALL_REDUCTIONS | RESHAPES | PADS | SHAPES)
    - {"CheckNumerics", "Conv"}
) | _family(
    "AssignAddVariableOp AssignSubVariableOp AssignVariableOp AvgPool AvgPool3D BroadcastTo "
    "ConcatV2 Const Cumsum Einsum Fill IdentityN LogSoftmax MatrixBandPart MaxPool MaxPool3D NoOp "
    "Pack Placeholder Range ReadVariableOp Softmax Split SplitV StridedSlice Tile Transpose Unpack"
)
# A CPU raises for an index or a label that is out of range.
_INDEXING = _family(
    "GatherNd GatherV2 ScatterNd SparseSoftmaxCrossEntropyWithLogits UnsortedSegmentSum"
)
# And for an integer that is divided by zero, or raised to a negative power.
_DIVIDING = _family("Div FloorDiv FloorMod Pow")


def checks_entries(op: tf.Operation) -> bool:
    """Whether the op's kernel may raise an error for the value of one entry."""
    return op.type in _INDEXING or (op.type in _DIVIDING and op.outputs[0].dtype.is_integer)


# Where data enters a step. tf.distribute unpacks its inputs in a cond.
FED = BRANCHES | {"IteratorGetNext", "OptionalGetValue", "Placeholder"}
