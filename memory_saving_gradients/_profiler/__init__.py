"""Measures the memory of real steps."""
