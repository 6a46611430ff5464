"""Python loads this in every process that a test starts. `conftest` runs it as well."""

import gc

# Importing and tracing make millions of lasting objects, which each collection walks in vain.
gc.set_threshold(200_000, 20, 100)
