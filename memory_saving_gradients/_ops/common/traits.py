"""The classes that an op may belong to. Each is a set of op types, which `describe` fills."""


class Trait(set[str]):
    def __init__(self, *implied: "Trait") -> None:
        """An op that has this trait also has the `implied` ones, unless its record lacks them."""
        self.implied = implied


# What an op does with memory.

SOURCES = Trait()
"""Their values exist before the step starts."""
CONSTANTS = Trait(SOURCES)
HELD = Trait(SOURCES)
"""They stand for memory that the step is given: an input or a variable."""
PLACEHOLDERS = Trait(HELD)
VARIABLES = Trait(SOURCES)
"""They name or read a variable. They are stateful, and yet have no effect."""
FED = Trait()
"""Data enters a step through them."""
IN_PLACE = Trait()
"""Their kernels write over an input that nothing else holds."""
OVER_LOGITS = Trait()
"""Their kernels do so with their second output, the gradient."""
MAYBE_VIEWS = Trait()
"""They are views if the output has as many entries as the input, as a broadcast's sum may be."""
SHAPES = Trait()
"""They read only their inputs' shapes."""

# What Grappler and XLA do with it.

ALIKE_UNDER_XLA = Trait()
"""Their own kernels give what XLA's do, but for rounding."""
FUSED_READERS = Trait()
"""XLA computes an elementwise operand inside their kernels."""
DEAR = Trait()
"""XLA's compiler for a CPU stores their results, and does not repeat them in each reader."""
WITH_LAYOUT = Trait()
"""They have a `data_format`, which Grappler may change on a GPU."""
FOLLOWING_LAYOUT = Trait()
"""Grappler runs them in the layout that their input comes in."""
CROSSED_BY_CASTS = Trait()
"""Grappler moves a cast across them, to have them work on the narrower type."""
SCALING, ADDING = Trait(), Trait()
"""Grappler regroups a run of either: (a * b) * c may become a * (b * c)."""
ADDING_MANY = Trait()
"""They add any number of tensors of one shape."""
AFTER_A_CONVOLUTION = Trait()
"""Grappler fuses them into the convolution that they read."""
PASSED_THROUGH = Trait()
"""Grappler leaves them out when it looks for ops that compute the same."""

# What it computes.

COLLECTIVES = Trait()
"""Replicas wait for each other in them."""
MOVES = Trait()
"""Each entry of the output is an entry of the first input, perhaps cast."""
DISTRIBUTIVE = Trait()
"""Given a sum as one operand, they give the sum of what they give for its terms."""
LINEAR = Trait()
"""Their gradients read only the shapes of their float inputs."""
VIEWS = Trait(CROSSED_BY_CASTS, MOVES, DISTRIBUTIVE)
"""Their output shares its first input's buffer."""
IDENTITIES = Trait()
"""They give their input as it is, and pass its gradient back."""
RESHAPES = Trait(VIEWS, ALIKE_UNDER_XLA, LINEAR)
FREE_RESHAPES = Trait(RESHAPES)
"""Their second input is the new shape, which may group the entries in any way."""
TRANSPOSES = Trait()
ELEMENTWISE = Trait(ALIKE_UNDER_XLA, FOLLOWING_LAYOUT)
"""Each entry of the output follows from the inputs' entries at its place, after broadcasting."""
BROADCASTING = Trait()
"""They stretch an operand's size of 1 to the other's. Other ops fail where sizes differ."""
SIZED_BY_VALUES = Trait()
"""The shapes of their outputs depend on the values of their integer inputs."""
PICKING_SIZES = Trait()
"""They take sizes out of a shape."""
FILLED_LIKE = Trait()
"""They repeat their record's `value`, in their input's shape."""
SEEDED = Trait()
"""They are stateless, and XLA makes other random numbers of a seed than their own kernels do."""
DRAWS = Trait(SEEDED)
"""They make stateless random numbers."""
NORMALISATIONS = Trait(WITH_LAYOUT)
"""They are fused batch normalisations and their gradients, some of whose outputs are cuDNN's."""
SOFTMAXES, CASTS = Trait(), Trait()
REPEATS = Trait()
"""They repeat their first input along some dimensions."""
PROXIES = Trait()
"""They may hold the place of a function of ours, whose scratch space is the same under XLA."""
RECURRENT = Trait()
"""They run a whole recurrent layer as one kernel."""

PRODUCTS = Trait()
"""They add up many products for each entry, and so take most of a step's time."""
ON_TENSOR_CORES = Trait()
MATMULS = Trait(PRODUCTS, ON_TENSOR_CORES)
"""They are matrix products, for which XLA calls cuBLAS."""
TURNING = Trait()
"""They take either matrix transposed at no cost."""
ALL_CONVOLUTIONS = Trait(PRODUCTS, ON_TENSOR_CORES, WITH_LAYOUT)
CONVOLUTIONS = Trait(ALL_CONVOLUTIONS, ALIKE_UNDER_XLA)
INPUT_GRADIENTS = Trait(ALL_CONVOLUTIONS)
"""In a forward pass, these are transposed convolutions."""
FILTER_GRADIENTS = Trait(ALL_CONVOLUTIONS)
BLOCKS = Trait()
"""A dilated convolution runs between two of these, where its kernel has no dilation."""

# Where a copy that differs in the last bit would matter.

COMPARISONS = Trait()
"""They compare their first two inputs."""
SELECTS = Trait()
PAIRWISE_EXTREMES = Trait()
"""Their gradients compare their inputs with each other."""
EXTREMES = Trait()
"""Their gradients compare their input with their output."""
POOLING_GRADIENTS = Trait()
"""They compare the input and the output of the op that their record's `pools` names."""

# Effects and errors.

READS = Trait()
"""They take a variable's handle and leave the variable as it is."""
WHOLE_READS = Trait(READS)
WRITES = Trait()
"""They change a variable."""
BY_ROWS = Trait()
"""They read or write some rows of a variable. Without XLA, each read of it is then a copy."""
HIDDEN_EFFECTS = Trait()
"""They are stateless by their definitions, and still unsafe to run twice."""
INDEXING = Trait()
"""A CPU raises for an index or a label that is out of range."""
DIVIDING = Trait()
"""A CPU raises for an integer that is divided by zero, or raised to a negative power."""

# Control flow.

OPAQUE = Trait()
"""They run other graphs."""
CALLS, LOOPS = Trait(OPAQUE), Trait(OPAQUE)
BRANCHES = Trait(OPAQUE, FED)
"""They count as fed, since tf.distribute unpacks its inputs in a cond."""
STORES, FETCHES = Trait(), Trait()
"""With them a loop's body or a branch keeps a tensor, and its gradient takes that back."""
V1_CONTROL_FLOW = Trait()
V1_ENTRIES, V1_EXITS, V1_BACK_EDGES = (Trait(V1_CONTROL_FLOW) for _ in range(3))
V1_BRANCHING = Trait(V1_CONTROL_FLOW)
V1_SWITCHES, V1_MERGES = Trait(V1_BRANCHING), Trait(V1_BRANCHING)
