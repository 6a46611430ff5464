"""Runs ops a chunk at a time, in a loop. `entry` is the pass.

- Find: `offers` and `tile_offers` pick `candidates` and `cuts` from a `survey`. `grouping` follows
  their `axes`, at the planned `sizes`, into loops.
- Price: `compiling` says whether XLA runs a loop, `sizing` and `halos` measure it, and `merging`
  shows it to the planner as one op.
- Build: `build` makes each `loop`. Its `guard` proves or tests what it needs of the `whole_shapes`.
  The `cover` gives each op its rows, the `body` runs one turn, and `results` gathers the turns.
  Last, `counting` has XLA check the loops that it compiles by themselves.

Chunks are cut from the finished function, gradient ops included, so every reader of a large tensor
is known.

1. Each op's record labels its dimensions, as an einsum does.
2. The candidates are the tensors that make up the peak, or all that have the batch's axis.
3. A *sink* reads a candidate and gives a small result. It goes into a loop with the candidates that
   it needs. Sinks share a loop if they share work and neither waits for the other. Attention so
   gets a forward and a backward loop, and a loss shares one with its gradient.
4. The planner sees a loop as one op, and gives it the most rows that fit.

No result rests on a planned size. What a loop needs of its sizes is proved from symbolic shapes, or
tested at run time. If a test fails, the loop takes one turn over whole tensors. Where a chunk of an
op would skip the op's own check of its sizes, the op is tried once on a tensor with no entries. One
builder makes all these loops: a chunk is a tile whose windows are the identity. XLA needs turns of
one size, so where no fair size divides a known length, they overlap as tiles do. The background is
Rabe and Staats (2021) and Wijmans et al. (2024).

In tiles, working back from a loop's results, each op's window gives the rows that it must be given,
as in Halide's bounds inference (Ragan-Kelley et al., 2013). The op runs unchanged on a tile that
has lost whole strides at either end. Its own padding is then right at a true edge, and elsewhere
spoils only rows that are cropped. A sum, such as a filter's gradient or a normalisation's mean,
counts only the rows that a tile owns. A statistic is a sink: one loop sums it, and the next reads
it. Rows are left out by selecting, since NaN times zero is NaN. A CPU's filter gradient does
multiply, which is 15% to 40% quicker, and works a tap out again by selection if it is not finite.
An index that is out of range stays so in its tile, and the kernel treats it as in stock.

Halos grow with every convolution, and start again at a whole tensor. The offers differ in how many
resolutions are tiled, how many convolutions lie between whole tensors, and whether skips are kept.
"""
