"""Tells users' mistakes, which raise, from the library's own failures, which training survives."""


class UsageError(ValueError):
    """What was asked cannot be done. Its message names the way out."""
