"""Measures the rewrite under XLA, without a GPU or on one whose machine has no TensorFlow.

`h100` compiles each model's steps for an H100 that is not there, and needs jax[cuda12].
`export` needs TensorFlow, and writes each model's plain and rewritten step as StableHLO. `run`
needs only JAX and this file, and runs them on JAX's first device.
"""

import argparse
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

MIB = 2**20
STEPS = ("plain", "rewritten")
# A GPU's products round to 10 bits, and the two steps are fused differently.
TOLERANCE = 1e-2
H100_MODELS = ("resnet-56x512", "gpt-12x64", "lm-4", "unet-128x64", "recurrent")
DTYPES = ("float32", "mixed_bfloat16")


def export(name: str, folder: Path, memory_budget: str | None, device: str) -> None:
    import tensorflow as tf

    import memory_saving_gradients as msg
    from benchmarks import models
    from benchmarks.h100 import steps

    work, ours = models.by_name(name), partial(msg.gradients, memory_budget=memory_budget)
    programs = [
        steps.program(work, gradients, f"/{device}:0") for gradients in (tf.gradients, ours)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for label, text in zip(STEPS, programs, strict=True):
        (folder / f"{label}.mlir").write_text(text, encoding="utf-8")
    np.savez(folder / "arguments.npz", *tf.nest.flatten(steps.arguments(work)))


def run(folder: Path, rounds: int) -> Iterator[dict[str, Any]]:
    import jax
    from jax.extend.backend import get_backend, get_compile_options
    from jaxlib.xla_client import DeviceList

    jax.config.update("jax_enable_x64", True)  # Keras's seeds are 64-bit.
    device = jax.devices()[0]
    with np.load(folder / "arguments.npz") as arrays:
        arguments = [jax.device_put(array, device) for array in arrays.values()]
    programs = [
        get_backend().compile_and_load(
            (folder / f"{label}.mlir").read_text(encoding="utf-8"),
            DeviceList((device,)),
            get_compile_options(num_replicas=1, num_partitions=1),
        )
        for label in STEPS
    ]
    results = [[np.asarray(slope) for slope in program.execute(arguments)] for program in programs]
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(rounds):
        for program, own in zip(programs, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(program.execute(arguments))
            own.append(time.perf_counter() - start)

    peaks = [program.get_compiled_memory_stats().temp_size_in_bytes for program in programs]
    expected = np.concatenate([slope.ravel() for slope in results[0]])
    for label, peak, seconds, slopes in zip(STEPS, peaks, times, results, strict=True):
        difference = np.concatenate([slope.ravel() for slope in slopes]) - expected
        error = np.abs(difference).max() / np.abs(expected).max()
        yield {
            "model": folder.name,
            "device": device.device_kind,
            "gradients": label,
            "temporary MiB": round(peak / MIB, 1),
            "less by": round(peaks[0] / peak, 2),
            "step s": round(statistics.median(seconds), 3),
            "time": round(statistics.median(np.divide(seconds, times[0])), 2),
            "error": f"{error:.0e}",
            "agree": "yes" if error <= TOLERANCE else "no",
        }


def show(rows: list[dict[str, Any]]) -> None:
    for line in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join('' if cell is None else str(cell) for cell in line)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    halves = parser.add_subparsers(dest="half", required=True)
    first = halves.add_parser("export", help="write the steps, with TensorFlow")
    first.add_argument(
        "--models",
        nargs="+",
        default=["resnet-56x64", "gpt-12x8"],
        help="each as NAME-DEPTHxBATCH; for a GPU, try resnet-56x1024 gpt-12x128",
    )
    first.add_argument("--memory-budget", help="default: the lowest peak in one pass")
    first.add_argument("--device", choices=("cpu", "gpu"), default="gpu", help="to plan for")
    third = halves.add_parser("h100", help="the GPU compiler's figures, with no GPU")
    third.add_argument("--models", nargs="+", default=H100_MODELS, help="as for export")
    third.add_argument(
        "--dtypes", nargs="+", default=DTYPES, choices=DTYPES, help="Keras's policies"
    )
    second = halves.add_parser("run", help="compile and measure them, with JAX")
    second.add_argument("--rounds", type=int, default=9, help="timed runs of each step")
    for half in (first, second, third):
        half.add_argument("--folder", type=Path, default="exported_steps", help="of the programs")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parent.parent))

    if options.half == "h100":
        if not importlib.util.find_spec("jax_cuda12_plugin"):
            parser.error('the GPU\'s compiler is missing; pip install ".[h100]" brings it')
        from benchmarks.h100 import table

        cases = itertools.product(options.models, options.dtypes)
        show([row for case in cases for row in table.rows(*case, options.folder / "h100")])
        return
    if options.half == "export":
        try:
            for name in options.models:
                export(name, options.folder / name, options.memory_budget, options.device)
        except (OSError, ValueError) as error:
            parser.exit(2, f"{error}\n")
        return
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    exported = sorted(path.parent for path in options.folder.glob("*/arguments.npz"))
    if not exported:
        parser.error(f"{options.folder} holds no exported step; fill it with `export` first")
    rows = [row for folder in exported for row in run(folder, options.rounds)]
    show(rows)
    if any(row["agree"] == "no" for row in rows):
        sys.exit(f"The gradients differ by more than {TOLERANCE} of their largest entry.")


if __name__ == "__main__":
    main()
