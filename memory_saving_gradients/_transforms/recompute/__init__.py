"""Recomputation: copies of forward ops, and the gates that hold them back."""
