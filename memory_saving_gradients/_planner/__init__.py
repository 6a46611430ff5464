"""Turns a `Problem` into a `Schedule`. Nothing in this package imports TensorFlow.

A `menu` holds the offers, each with a `problem`. A `search` cuts one into `blocks`, gives those
options by `mincut`, picks along the `chain`, and improves the `frontier`. The `simulator` judges
each plan, and `ordering` makes the chosen one a schedule. `body` puts a loop's turn to those two.
`heap` is the allocator, for the blocks of a step in pieces, and `placing` picks what waits on the
host between those.

For example, four layers each make one unit, `h0` to `h3`. Each layer's gradient op `g` reads that
output and the gradient before it. The plain step peaks at 5 units. Dropping `h0` and `h1` gives:

    tick          h0  h1  h2  h3  g3  g2  copy of h0  copy of h1  g1  g0
    units in use   1   2   2   2   3   3           2           3   4   3

The peak is 4, for the price of two ops. TensorFlow runs an op as soon as its inputs exist, so the
copies need a gate that waits for `g2`. A slow op may also lag and hold its inputs. Strict order
would cost a CPU a fifth of its speed, so fences go only where an overlap would pass the limit.
"""
