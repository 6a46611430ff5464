"""Records the plans of many models, and compares them with an earlier record. No step is run.

It lists each plan whose peak, work or graph differs. A graph may do so between two runs of one
commit. Run it on the mock GPU too.
"""

import argparse
import hashlib
import json
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from . import measure  # isort: skip

import keras
import tensorflow as tf

import memory_saving_gradients as msg
from memory_saving_gradients._pipeline import whole_step
from memory_saving_gradients._report.plan import details_of

from . import apart, models, varied

# The audit's models, and two whose plans need chunks and tiles.
MODELS = varied.TUNED | varied.UNSEEN
MODELS |= {name: partial(models.by_name, name) for name in ("lm-4", "unet-256x1")}
# The audit's batches are sized for a CPU.
_LARGER_ON_A_GPU = 16
_BUDGETS = (None, 0.35)
# A plan is worse if its work, or its peak where it has no limit, grows by more than this.
_TOLERANCE = 0.03

Record = dict[str, dict[str, Any]]


def plans_of(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A CPU plans for an open batch. A GPU plans in float32, and in bfloat16 under XLA."""
    is_gpu = measure.device() == "GPU:0"
    for is_compiled in (False, True) if is_gpu else (False,):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("mixed_bfloat16" if is_compiled else "float32")
        work = MODELS[name]()
        for budget in _BUDGETS:
            label = f"{name}, {'XLA, ' if is_compiled else ''}budget {budget}"
            yield label, _planned(work, budget, is_gpu, is_compiled)


def _planned(
    work: models.Workload, budget: float | None, is_gpu: bool, is_compiled: bool
) -> dict[str, Any]:
    batch = len(work.inputs) * (_LARGER_ON_A_GPU if is_gpu else 1)
    fed, weights = (work.inputs, work.labels), work.model.trainable_variables

    @tf.function(autograph=False, jit_compile=is_compiled)
    def step(inputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        hints = [(tensor, (batch, *tensor.shape[1:])) for tensor in (inputs, labels)]
        with msg.GradientTape(shape_hints=hints, memory_budget=budget) as tape:
            loss = work.loss(inputs, labels)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(tf.convert_to_tensor(gradient))
        return loss

    specs = [tf.TensorSpec((batch if is_gpu else None, *t.shape[1:]), t.dtype) for t in fed]
    start = time.process_time()
    try:
        # XLA's count of a limited step changes no plan, and is no part of the planning time.
        with mock.patch.object(whole_step, "may_recount", return_value=False):
            graph = step.get_concrete_function(*specs).graph
    except ValueError as error:
        if "floor" not in str(error):
            raise
        return {"peak": 0, "work": 0, "graph": "refused", "seconds": time.process_time() - start}
    seconds, plan = time.process_time() - start, msg.last_plan()
    assert plan
    work_done = 1 + details_of(plan).extra_compute
    return {"peak": plan.peak_bytes, "work": work_done, "graph": _digest(graph), "seconds": seconds}


def _digest(graph: tf.Graph) -> str:
    """Stands for how many ops of each type the graph and its functions have, and their edges."""
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for body in definition.library.function for n in body.node_def)]
    counts = Counter((node.op, len(node.input)) for node in nodes)
    return hashlib.sha256(repr(sorted(counts.items())).encode()).hexdigest()[:12]


def report(old: Record, new: Record) -> bool:
    """Prints the plans that differ. Returns whether any is worse."""
    labels, has_worse = [label for label in new if label in old], False
    for label in labels:
        before, after = old[label], new[label]
        if any(before[figure] != after[figure] for figure in ("peak", "work", "graph")):
            peak, work = (after[name] / max(before[name], 1) for name in ("peak", "work"))
            is_worse = max(work, peak if label.endswith("None") else 0) > 1 + _TOLERANCE
            is_worse |= after["graph"] == "refused"
            has_worse |= is_worse
            print(f"{label}: {peak:.3f}x the peak, {work:.3f}x the work", "WORSE" * is_worse)
    was, now = (sum(record[label]["seconds"] for label in labels) for record in (old, new))
    print(f"{len(labels)} plans took {now:.0f} processor seconds, against {was:.0f}.")
    return has_worse


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--against", type=Path, help="an earlier one. A worse plan fails the run")
    options = parser.parse_args()
    old = json.loads(options.against.read_text()) if options.against else None
    warnings.filterwarnings("ignore", ".*(floor|more than doubles)")
    record = dict(pair for name in apart.chosen(MODELS) for pair in plans_of(name))
    options.output.write_text(json.dumps(record, indent=1))
    sys.exit(old is not None and report(old, record))


if __name__ == "__main__":
    main()
