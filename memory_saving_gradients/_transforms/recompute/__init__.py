"""Recomputation: copies of forward ops, and the gates that hold them back.

`entry` is the pass, and `build` carries out its schedule.
"""
