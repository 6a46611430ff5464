"""The benchmarks run. Their times are not judged here."""

import importlib.util
import json

import pytest
import tensorflow as tf
from support import documented, python


def test_a_suite_prints_its_table_and_keeps_its_rows(tmp_path):
    output = documented("python -m benchmarks", "loops", "--rounds=1", "--output", tmp_path).stdout
    _, ours = json.loads((tmp_path / "loops.json").read_text())
    assert ours["less by"] > 10 and ours["error"] < 1e-5 and f"| {ours['MiB']} |" in output


@pytest.mark.skipif(tf.__version__ < "2.20", reason="It cannot export StableHLO.")
def test_steps_exported_by_tensorflow_save_under_jax_alone(tmp_path):
    flags = "--folder", tmp_path
    documented("python benchmarks/xla_gpu.py export", *flags, "--models=gpt-3x2", "--device=cpu")
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    done = documented(
        "python benchmarks/xla_gpu.py run", *flags, "--rounds=1", fresh=True, PYTHONPATH=tmp_path
    )
    names, _, _, values = (line.strip("| ").split(" | ") for line in done.stdout.splitlines())
    ours = dict(zip(names, values, strict=True))
    assert float(ours["less by"]) > 2 and ours["agree"] == "yes"


def test_running_before_exporting_says_so(tmp_path):
    done = python("benchmarks/xla_gpu.py", "run", "--folder", tmp_path, check=False, fresh=True)
    assert done.returncode == 2 and "`export` first" in done.stderr


def test_compiling_for_an_h100_without_its_compiler_names_the_extra():
    if importlib.util.find_spec("jax_cuda12_plugin"):
        pytest.skip("The compiler is installed.")
    done = documented("python benchmarks/xla_gpu.py h100", check=False, fresh=True)
    assert done.returncode == 2 and '".[h100]"' in done.stderr
