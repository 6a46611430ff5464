"""Runs ops a chunk at a time, in a loop.

- Find: `offers` and `tile_offers` pick `candidates` and `cuts` from a `survey`. `regions` follows
  their `axes`, at the planned `sizes`, into loops.
- Price: `sizing` and `halos` measure each loop, and `merging` shows it to the planner as one op.
- Build: `build` makes a `loop` or a `tile_loop`, which share a `body`. `guard` and `tiling` prove
  or test what those need of the `whole_shapes`.
"""
