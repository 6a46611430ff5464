import gc
import logging

import pytest

from benchmarks import measure

import tensorflow as tf  # isort: skip

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
measure.device()


def pytest_collection_finish():
    """Tracing collects garbage often, and each full pass would walk every imported module."""
    gc.freeze()


@pytest.fixture(autouse=True)
def autograph_leaves_the_library_alone(caplog):
    yield
    messages = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    assert not [m for m in messages if "AutoGraph could not transform" in m and "<lambda>" not in m]


@pytest.fixture(scope="session")
def mirrored():
    """The process's one strategy. A second would reuse its collectives' keys, and abort them."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
