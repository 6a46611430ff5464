"""What TensorFlow has of each GPU. Devices go by short names, such as "/gpu:0"."""

import functools
import gc
import os

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context

from . import formulas

# The MiB that TensorFlow leaves to the driver and its libraries, from each generation of card on.
_HELD_BACK = {0: 500, 7: 1050, 8: 1536, 9: 1800}
_NEWEST = (9, 0)


def _index(device: str) -> int | None:
    """The index of a GPU of this process, or None for any other device."""
    is_here = device.startswith("/gpu:") and tf.config.get_visible_devices("GPU")
    return int(device.removeprefix("/gpu:")) if is_here else None


def memory_limit(device: str) -> int | None:
    """The most that TensorFlow will allocate on it. Asking opens the visible cards."""
    if (index := _index(device)) is None:
        return None
    return _limits().get(f"/device:GPU:{index}")


@functools.cache
def _limits() -> dict[str, int]:
    # Any other configuration would open hidden cards, or clash with the allocators that exist.
    context.ensure_initialized()
    devices = device_lib.list_local_devices(context.context().config)
    return {device.name: int(device.memory_limit) for device in devices}


def counts(device: str, strategy: tf.distribute.Strategy | None = None) -> tuple[int, int] | None:
    """The bytes in use and the allocator's peak, if it counts for this device alone.

    A CPU's allocator counts only under TF_CPU_ALLOCATOR_USE_BFC, and its replicas share it.
    Keras 3 calls a step outside its model's `strategy`, which must then be given.
    """
    replicas = (strategy or tf.distribute.get_strategy()).num_replicas_in_sync
    is_shared = "/cpu:" in device and replicas > 1
    is_here = _index(device) is not None or device.startswith("/cpu:")
    if is_shared or not (is_here and tf.compat.v1.executing_eagerly_outside_functions()):
        return None
    try:
        info = tf.config.experimental.get_memory_info(device)
    except ValueError:
        return None
    return (info["current"], info["peak"]) if info["peak"] else None


def in_use(device: str, strategy: tf.distribute.Strategy | None = None) -> int:
    return (counts(device, strategy) or (0, 0))[0]


def held_alive(device: str, strategy: tf.distribute.Strategy | None = None) -> int:
    """The bytes in use once garbage is gone. A model that was dropped waits for the collector."""
    if in_use(device, strategy):
        gc.collect()
    return in_use(device, strategy)


def allocatable(device: str, named: int) -> int:
    """How much of a card that the user says has `named` bytes."""
    if _index(device) is None:
        return named
    if tf.compat.v1.executing_eagerly_outside_functions():
        return min(named, memory_limit(device) or named)
    # Opening the cards now would override the options of a Session that is still to come.
    held_back = _HELD_BACK[max(start for start in _HELD_BACK if start <= generation()[0])]
    return max(named - held_back * 2**20, named // 2)


@functools.cache
def generation() -> tuple[int, int]:
    """The first card's compute capability. With none, plans are for a recent one."""
    cards = tf.config.get_visible_devices("GPU")
    details = tf.config.experimental.get_device_details(cards[0]) if cards else {}
    major, minor = details.get("compute_capability", _NEWEST)
    return major, minor


def grows(device: str) -> bool:
    """Whether its allocator takes the card a region at a time."""
    if _index(device) is None or allocates_exactly(device):
        return False
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")
    is_asked = any(
        map(tf.config.experimental.get_memory_growth, tf.config.get_visible_devices("GPU"))
    )
    return forced == "true" or (is_asked and forced != "false")


def allocates_exactly(device: str) -> bool:
    """CUDA's own pool does. TensorFlow's allocator rounds alike on a CPU and on a GPU."""
    return "/gpu:" in device and os.environ.get("TF_GPU_ALLOCATOR", "").startswith("cuda_malloc")


def cudnn_workspace_limit() -> int | None:
    """Unless this is set, a convolution takes up to 8 GiB, and does without if it is refused."""
    mebibytes = os.environ.get("TF_CUDNN_WORKSPACE_LIMIT_IN_MB")
    return int(mebibytes) * 2**20 if mebibytes else None


@functools.cache
def can_compile(device: str) -> bool:
    """Whether XLA works there. Many installations lack its compiler, and train without it."""
    if _index(device) is None or not tf.compat.v1.executing_eagerly_outside_functions():
        return False
    with formulas.outside_the_trace(), formulas.unrecorded(), tf.device(device):
        try:
            tf.function(lambda x: x * x + x, jit_compile=True, autograph=False)(tf.ones(2))
        except tf.errors.OpError:
            return False
    return True
