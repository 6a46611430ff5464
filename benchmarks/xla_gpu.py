"""Measures the rewrite under XLA on a machine that has JAX and no TensorFlow, such as a GPU's.

`export` needs TensorFlow, and writes each model's plain and rewritten step as StableHLO. `run`
needs only JAX and this file, and runs them on JAX's first device.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

MIB = 2**20
STEPS = ("plain", "rewritten")
# A GPU's products round to 10 bits, and the two steps are fused differently.
TOLERANCE = 1e-2


def export(name: str, folder: Path, memory_budget: str | None) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import tensorflow as tf

    import memory_saving_gradients as msg
    from benchmarks import models

    work = models.by_name(name)
    model = work.model
    # Variables are passed as arguments, so that the program's parameters are in a known order.
    weights, state = (
        [tf.constant(variable.numpy()) for variable in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    )
    arguments = work.inputs, work.labels, weights, state

    def program(gradients: Callable[..., Any]) -> str:
        @tf.function(jit_compile=True, autograph=False)
        def step(inputs: Any, labels: Any, weights: Any, state: Any) -> Any:
            logits, _ = model.stateless_call(weights, state, inputs, training=True)
            slopes = gradients(models.cross_entropy(labels, logits), weights)
            return [tf.convert_to_tensor(slope) for slope in slopes]

        return str(step.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))

    programs = (
        program(tf.gradients),
        program(lambda ys, xs: msg.gradients(ys, xs, memory_budget=memory_budget)),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for label, text in zip(STEPS, programs, strict=True):
        (folder / f"{label}.mlir").write_text(text, encoding="utf-8")
    np.savez(folder / "arguments.npz", *tf.nest.flatten(arguments))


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
    second = halves.add_parser("run", help="compile and measure them, with JAX")
    second.add_argument("--rounds", type=int, default=9, help="timed runs of each step")
    for half in (first, second):
        half.add_argument("--folder", type=Path, default="exported_steps", help="of the programs")
    options = parser.parse_args()

    if options.half == "export":
        try:
            for name in options.models:
                export(name, options.folder / name, options.memory_budget)
        except (OSError, ValueError) as error:
            parser.exit(2, f"{error}\n")
        return
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    exported = sorted(path.parent for path in options.folder.glob("*/arguments.npz"))
    if not exported:
        parser.error(f"{options.folder} holds no exported step; fill it with `export` first")
    rows = [row for folder in exported for row in run(folder, options.rounds)]
    for line in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str, line))} |")
    if any(row["agree"] == "no" for row in rows):
        sys.exit(f"The gradients differ by more than {TOLERANCE} of their largest entry.")


if __name__ == "__main__":
    main()
