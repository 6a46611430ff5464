"""Runs ops a chunk at a time, in a loop."""
