"""Finds the ops that can run a chunk of one axis at a time."""
