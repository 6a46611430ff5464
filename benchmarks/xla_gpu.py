"""Measures the rewrite under XLA, without a GPU or on one whose machine has no TensorFlow.

`h100` compiles each model's steps for an H100 that is not there, and needs jax[cuda12].
`export` needs TensorFlow, and writes each model's plain and rewritten step as StableHLO. `run`
needs only JAX and this file, and runs them on JAX's first device.
"""

import argparse
import importlib.util
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

MIB = 2**20
PLAIN = "plain"
# A GPU's products round to 10 bits, and the two steps are fused differently.
TOLERANCE = 1e-2
# A gradient so far below the largest is 0 but for rounding, as a bias's before a normalisation.
ROUNDING = 1e-6
H100_MODELS = ("resnet-56x512", "gpt-12x64", "lm-4", "unet-128x64", "recurrent")
DTYPES = ("float32", "mixed_bfloat16")


def export(name: str, dtype: str, folder: Path, budgets: list[str], device: str) -> None:
    import keras
    import tensorflow as tf

    import memory_saving_gradients as msg
    from benchmarks import models
    from benchmarks.h100 import folders, steps

    keras.config.set_dtype_policy(dtype)
    work = models.by_name(name)
    ways = {PLAIN: tf.gradients, "default": msg.gradients}
    ways |= {f"budget {size}": partial(msg.gradients, memory_budget=size) for size in budgets}
    programs = {label: steps.program(work, way, f"/{device}:0") for label, way in ways.items()}
    folders.save(folder, programs, tf.nest.flatten(steps.arguments(work)))


def worst_error(ours: list[Any], plain: list[Any]) -> float:
    """As `measure.gradient_error`, which needs TensorFlow: each tensor against its own size."""
    scales = np.array([np.abs(slope).max() for slope in plain], float)
    scales[scales < ROUNDING * scales.max()] = scales.max()
    return float(np.max([np.abs(a - b).max() for a, b in zip(ours, plain, strict=True)] / scales))


def compiled(path: Path) -> Any:
    import jax
    from jax.extend.backend import get_backend, get_compile_options
    from jaxlib.xla_client import DeviceList

    return get_backend().compile_and_load(
        path.read_text(encoding="utf-8"),
        DeviceList((jax.devices()[0],)),
        get_compile_options(num_replicas=1, num_partitions=1),
    )


def run(folders: list[Path], rounds: int) -> Iterator[dict[str, Any]]:
    import jax

    jax.config.update("jax_enable_x64", True)  # Keras's seeds are 64-bit.
    paths = [path for folder in folders for path in sorted(folder.glob("*.mlir"))]
    # Compiling takes most of the time. All of it ends before anything is timed.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = dict(zip(paths, pool.map(compiled, paths), strict=True))
    for folder in folders:
        own = {path.stem: programs[path] for path in paths if path.parent == folder}
        yield from compare(folder, {PLAIN: own[PLAIN], **own}, rounds)


def compare(folder: Path, programs: dict[str, Any], rounds: int) -> Iterator[dict[str, Any]]:
    import jax

    device = jax.devices()[0]
    with np.load(folder / "arguments.npz") as arrays:
        arguments = [jax.device_put(array, device) for array in arrays.values()]
    results = {
        label: [np.asarray(slope) for slope in program.execute(arguments)]
        for label, program in programs.items()
    }
    times: dict[str, list[float]] = {label: [] for label in programs}
    for _, (label, program) in itertools.product(range(rounds), programs.items()):
        start = time.perf_counter()
        jax.block_until_ready(program.execute(arguments))
        times[label].append(time.perf_counter() - start)

    peaks = {
        label: program.get_compiled_memory_stats().temp_size_in_bytes
        for label, program in programs.items()
    }
    for label, seconds in times.items():
        error = worst_error(results[label], results[PLAIN])
        yield {
            "model": folder.name,
            "device": device.device_kind,
            "gradients": label,
            "temporary MiB": round(peaks[label] / MIB, 1),
            "less by": round(peaks[PLAIN] / peaks[label], 2),
            "step ms": round(1000 * statistics.median(seconds), 1),
            "time": round(statistics.median(np.divide(seconds, times[PLAIN])), 2),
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
    first.add_argument("--memory-budget", nargs="+", default=[], help="each beside the default")
    first.add_argument("--peer", action="store_true", help="also under JAX and jax.checkpoint")
    first.add_argument("--device", choices=("cpu", "gpu"), default="gpu", help="to plan for")
    third = halves.add_parser("h100", help="the GPU compiler's figures, with no GPU")
    third.add_argument("--models", nargs="+", default=H100_MODELS, help="as for export")
    for half, dtypes in ((first, DTYPES[:1]), (third, DTYPES)):
        half.add_argument("--dtypes", nargs="+", default=dtypes, choices=DTYPES, help="Keras's")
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
        from benchmarks.h100 import steps

        try:
            for name, dtype in itertools.product(options.models, options.dtypes):
                folder = options.folder / f"{name}, {dtype}"
                export(name, dtype, folder, options.memory_budget, options.device)
                if options.peer:
                    steps.save_peer(name, dtype, options.folder / f"{folder.name}, JAX")
        except (OSError, ValueError) as error:
            parser.exit(2, f"{error}\n")
        return
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    exported = sorted(path.parent for path in options.folder.glob("*/arguments.npz"))
    if not exported:
        parser.error(f"{options.folder} holds no exported step; fill it with `export` first")
    rows = list(run(exported, options.rounds))
    show(rows)
    if any(row["agree"] == "no" for row in rows):
        sys.exit(f"A gradient differs by more than {TOLERANCE} of its largest entry.")


if __name__ == "__main__":
    main()
