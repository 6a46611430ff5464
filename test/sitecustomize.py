"""Python loads this in every process that a test starts. `conftest` runs it as well."""

import gc
import os

# Importing and tracing make millions of lasting objects, which each collection walks in vain.
gc.set_threshold(200_000, 20, 100)
# Two workers share two cores, and threads that split one op only spin. Ops still run side by side.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
