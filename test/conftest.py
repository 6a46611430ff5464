"""Three tiers of tests. `--fast` runs those that need no TensorFlow, and `--slow` runs them all.

A test of a rewrite checks each gradient against stock's, and the memory by the allocator's count. A
budget is judged by the worst of five peaks. Property tests send random programs through every way
in, and compare errors and writes too. Each rule for labels and windows is broken once on purpose,
and each formula for a size is held against its op. The manual's code and commands run as tests.

Those in `gpu/` use a real card, or else the mock. All others hide the card. The host's values are
checked with a second CPU device, and fused attention's through `attention_stand_in.py`, which has
the kernel's wrong cases too.
"""

import gc
import importlib
import logging
import os
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest

HERE = Path(__file__).parent
runpy.run_path(str(HERE / "sitecustomize.py"))
FAST = [HERE / name for name in ("planner", "report", "test_layout.py", "test_options.py")]


def is_fast(path):
    return any(path.is_relative_to(place) for place in FAST)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="only the tests that need no TensorFlow")
    parser.addoption("--slow", action="store_true", help="also downloads and long tests")
    parser.addoption("--card", action="store_true", help="only the values that need a real GPU")


def pytest_configure(config):
    if config.getoption("--card"):
        if not importlib.import_module("tensorflow").config.list_physical_devices("GPU"):
            raise pytest.UsageError(
                '--card needs a GPU, and TensorFlow finds none. Check pip install ".[gpu]".'
            )
        config.option.slow, config.option.markexpr = True, "values"
    if config.getoption("--slow"):
        os.environ["SLOW_TESTS"] = "1"  # Property tests then take more examples.


def pytest_collection_modifyitems(config, items):
    cases = Counter()
    for item in () if config.getoption("--slow") else items:
        cases[item.function] += 1
        is_left_out = item.get_closest_marker("sampled") and cases[item.function] % 3 != 1
        if item.get_closest_marker("slow") or is_left_out:
            item.add_marker(pytest.mark.skip("It runs only with --slow."))


def pytest_ignore_collect(collection_path, config):
    is_test = collection_path.name.startswith("test_")
    if config.getoption("--card") and is_test and collection_path.parent != HERE / "gpu":
        return True
    return (config.getoption("--fast") and is_test and not is_fast(collection_path)) or None


def pytest_pycollect_makemodule(module_path):
    # A test that has a card to itself configures it too.
    if not is_fast(module_path) and "ON_A_CARD" not in os.environ:
        importlib.import_module("devices")  # It must configure TensorFlow before any test does.


def is_short_of_mappings():
    """XLA maps memory for each program that it compiles, keeps it, and crashes at Linux's limit."""
    if sys.platform != "linux":
        return False
    most = int(Path("/proc/sys/vm/max_map_count").read_text())
    return Path("/proc/self/maps").read_bytes().count(b"\n") > 0.85 * most


def pytest_pyfunc_call(pyfuncitem):
    is_inside = "ALONE" in os.environ or "ON_A_CARD" in os.environ
    if is_inside or not (pyfuncitem.get_closest_marker("alone") or is_short_of_mappings()):
        return None
    importlib.import_module("forked").run_test(pyfuncitem, {"ALONE": 1})
    return True


def pytest_collection_finish():
    """Tracing collects garbage often, and each full pass would walk every imported module."""
    gc.freeze()


@pytest.fixture(autouse=True)
def nothing_happens_behind_a_tests_back(caplog, pytestconfig):
    yield
    messages = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.WARNING]
    failed = [m for m in messages if "AutoGraph could not transform" in m]
    # Stock tf-keras 2.16 logs this of its own `create_autocast_variable`.
    assert not [m for m in failed if "<lambda>" not in m and "create_autocast_variable" not in m]
    assert not (pytestconfig.getoption("--fast") and "tensorflow" in sys.modules)


@pytest.fixture(scope="session")
def mirrored():
    """The process's one strategy. A second would reuse its collectives' keys, and abort them."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def empty_device(monkeypatch):
    """Under `device_memory`, what earlier tests have left on the device would count."""
    from memory_saving_gradients._tensorflow import cards

    monkeypatch.setattr(cards, "counts", lambda *_: None)


@pytest.fixture
def counts(monkeypatch):
    """Gives a list, which gets the bytes of each step or piece that XLA compiles to count it."""
    from memory_saving_gradients._tensorflow import runtime

    counted, compile_ = [], runtime.compiled_blocks

    def counting(*args):
        counted.append(sum(blocks := compile_(*args)))
        return blocks

    monkeypatch.setattr(runtime, "compiled_blocks", counting)
    return counted


@pytest.fixture
def calls_of(monkeypatch):
    """Gives a list, which gets the arguments of each call of a function."""

    def watch(owner, name):
        calls, run = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or run(*args))
        return calls

    return watch
