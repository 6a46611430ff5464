"""Regions: stretches of the forward pass that are recomputed under stock gradients.

`running` starts one. In a graph it leaves `marks`, which `backward` reads once the gradient ops
exist. Eagerly it is a `recording`, with `calls` and `closures` seen to, and a tape's backward pass
goes through `replaying`.
"""
