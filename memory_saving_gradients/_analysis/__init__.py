"""Reads graphs, and changes nothing."""
