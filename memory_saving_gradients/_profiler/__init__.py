"""Measures the memory of real steps.

`profile` is the way in. It reads a step's `allocations`, or those of `sessions`. `next_step` does
so for a script's own step, and `peaks` gives only the peak.
"""
