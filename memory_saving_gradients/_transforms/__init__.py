"""Everything that changes a graph, or what a tape has recorded.

- While tracing: `taped_calls`, `calls` and `inline` open nested functions, `taped_gradients` lets a
  tape differentiate them again, and `regions` recomputes by a fixed rule.
- With a plan: `patterns` come first. The `passes` then follow the `protocol`: `loops`, `chunks` and
  `recompute`. They work through `edits` and `gates`, and `fallback` takes a failed one back.
- Last: `phases` orders the whole step, `fills` and `additions` keep large tensors from becoming
  constants, `size_check` watches open sizes, and `streams` carries seeded draws from trace to
  trace. The last pass, `pieces`, cuts up a compiled step, and `host` puts its variables in their
  places.
"""
