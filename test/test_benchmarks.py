"""The benchmarks run. Their times are not judged here."""

import importlib.util
import json

import pytest
import tensorflow as tf
from mock_gpu import driver
from support import documented, python


@pytest.mark.slow
def test_a_suite_prints_its_table_and_keeps_its_rows(tmp_path):
    output = documented("python -m benchmarks", "loops", "--rounds=1", "--output", tmp_path).stdout
    _, ours = json.loads((tmp_path / "loops.json").read_text())
    assert ours["less by"] > 10 and ours["error"] < 1e-5 and f"| {ours['MiB']} |" in output


@pytest.mark.slow
@pytest.mark.skipif(tf.__version__ < "2.20", reason="It cannot export StableHLO.")
def test_steps_exported_by_tensorflow_save_under_jax_alone(tmp_path):
    flags = "--folder", tmp_path
    chosen = "--models=gpt-3x2", "--device=cpu", "--memory-budget=0.6", "--peer"
    documented("python benchmarks/xla_gpu.py export", *flags, *chosen)
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    done = documented(
        "python benchmarks/xla_gpu.py run", *flags, "--rounds=1", fresh=True, PYTHONPATH=tmp_path
    )
    names, _, *lines = (line.strip("| ").split(" | ") for line in done.stdout.splitlines())
    rows = [dict(zip(names, values, strict=True)) for values in lines]
    savings = {row["gradients"]: float(row["less by"]) for row in rows}
    assert savings["default"] > 2 and 1 < savings["budget 0.6"] < savings["default"]
    assert "jax.checkpoint, every 1" in savings and {row["agree"] for row in rows} == {"yes"}


def test_running_before_exporting_says_so(tmp_path):
    done = python("benchmarks/xla_gpu.py", "run", "--folder", tmp_path, check=False, fresh=True)
    assert done.returncode == 2 and "`export` first" in done.stderr


def test_compiling_for_an_h100_without_its_compiler_names_the_extra():
    if importlib.util.find_spec("jax_cuda12_plugin"):
        pytest.skip("The compiler is installed.")
    done = documented("python benchmarks/xla_gpu.py h100", check=False, fresh=True)
    assert done.returncode == 2 and '".[h100]"' in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(bool(driver.why_not()), reason=str(driver.why_not()))
def test_the_mock_gpu_runs_a_suite_and_counts_its_launches(tmp_path):
    start = "python test/mock_gpu/driver.py"
    documented(start, "--output", tmp_path, fresh=True, BENCHMARK_MODELS="resnet-8x256")
    plain, default, _, peer, *_ = json.loads((tmp_path / "gpu.json").read_text())
    assert default["MiB"] < 0.8 * plain["MiB"]
    # Grappler can save as many launches in our step as its few copies add.
    assert 0 < plain["launches"] < peer["launches"] > default["launches"] > 0
