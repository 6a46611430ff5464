"""Makes TensorFlow count a CPU's memory. Import it before TensorFlow; a GPU needs none of this."""

import os
from collections.abc import Callable

# Only this CPU allocator keeps a count, and oneDNN bypasses it.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf


def reserve() -> str:
    """Readies the device that TensorFlow trains on, and returns its name."""
    if tf.config.get_visible_devices("GPU"):
        return "GPU:0"
    # One large region of address space, never touched. Otherwise each large buffer gets a region
    # of its own, rounded up to a power of two.
    mebibytes = int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", 8192))
    tf.raw_ops.Empty(shape=[min(mebibytes - 4, 8192), 2**20], dtype=tf.uint8, init=False)
    return "CPU:0"


def meter(device: str) -> Callable[[], int]:
    """Returns a function that gives the most bytes held from now on, beyond those held now."""
    tf.config.experimental.reset_memory_stats(device)
    before = tf.config.experimental.get_memory_info(device)["current"]
    return lambda: int(tf.config.experimental.get_memory_info(device)["peak"] - before)
