"""The settings that users assign on the package, for the code below it to read."""

from typing import Any

values: dict[str, Any] = {}
"""The package's own names. It puts them here as it loads."""
