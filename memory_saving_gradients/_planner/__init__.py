"""Turns a `Problem` into a `Schedule`. Nothing in this package imports TensorFlow."""
