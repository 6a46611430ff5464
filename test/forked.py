"""Runs Python in a process that has TensorFlow imported but not started, which saves seconds."""

import ctypes.util
import functools
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from mock_gpu import driver

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tensorflow", "keras", "networkx", "scipy.sparse.csgraph"])


@functools.cache
def _start_server():
    """TensorFlow finds its CUDA driver as it loads. With no real one, that is the mock."""
    is_mocked = not (driver.why_not() or ctypes.util.find_library("cuda"))
    path = {"LD_LIBRARY_PATH": driver.environment()["LD_LIBRARY_PATH"]} if is_mocked else {}
    with mock.patch.dict(os.environ, path):
        forkserver.ensure_running()


def run(args, cwd, env, timeout):
    """As `subprocess.run` of Python with `args`: a script, or `-m` or `-c` and theirs.

    The mock GPU has no card unless `env` gives it some.
    """
    _start_server()
    env = {"MOCK_GPUS": "0", **env}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = CONTEXT.Process(target=_child, args=(args, cwd, env, outputs))
        process.start()
        process.join(timeout)
        process.kill()
        return subprocess.CompletedProcess(args, process.exitcode, *map(Path.read_text, outputs))


def inherited():
    """The environment for a new process. Importing transformers has it ask for the old Keras."""
    return {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}


def run_test(item, settings):
    """Runs one test in a process of its own, with these environment variables added."""
    root = item.config.rootpath
    env = {name: value for name, value in inherited().items() if "PYTEST" not in name}
    env |= {"PYTHONPATH": str(root), **{name: str(value) for name, value in settings.items()}}
    plugins = [f"-pno:{name}" for name in ("cacheprovider", "hypothesispytest", "xdist")]
    done = run(["-m", "pytest", "-q", "--slow", *plugins, item.nodeid], root, env, timeout=500)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def _child(args, cwd, env, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    gc.freeze()
    runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))
    first, *rest = args
    home = os.path.abspath("." if first.startswith("-") else os.path.dirname(first))
    sys.path[:0] = [home, *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv = rest if first.startswith("-") else args
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(first), run_name="__main__")
