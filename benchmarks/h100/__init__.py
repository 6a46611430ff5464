"""A GPU's memory figures without a GPU, from XLA's compiler for an H100."""
