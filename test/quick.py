"""Spares each new op a Python stack of its own, which under pytest is a hundred frames deep."""

from tensorflow.python.util import tf_stack

STACK = tf_stack.extract_stack()
tf_stack.extract_stack = lambda *args, **kwargs: STACK
