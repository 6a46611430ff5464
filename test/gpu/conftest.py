"""Each test here runs in a process of its own that has a GPU: a real one, or else the mock.

`@pytest.mark.mock(NAME=value)` says that a test needs the mock itself, with these settings.
"""

import os

import forked
import pytest
import tensorflow as tf
from mock_gpu import driver

IS_INSIDE = "ON_A_CARD" in os.environ


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if IS_INSIDE:
        return None
    needs_mock = pyfuncitem.get_closest_marker("mock")
    if tf.config.list_physical_devices("GPU"):
        if needs_mock:
            pytest.skip("It needs the mock GPU's counters or settings, and there is a real GPU.")
        card = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    elif reason := driver.why_not():
        (pytest.fail if "REQUIRE_GPU_TESTS" in os.environ else pytest.skip)(reason)
    else:
        card = {"MOCK_GPUS": 1, **driver.environment(), **(needs_mock.kwargs if needs_mock else {})}
    forked.run_test(pyfuncitem, {"ON_A_CARD": 1, **card})
    return True
