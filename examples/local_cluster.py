"""Trains on a cluster of local processes, with plain and then with memory-saving gradients."""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import counting  # isort: skip

import numpy as np
import tensorflow as tf
import tf_keras as keras  # Keras 3's fit runs under neither of these strategies.

import memory_saving_gradients as msg

ROWS, WIDTH = 8192, 32
SECONDS = 400


def build_model(words: int, synchronized: bool) -> Any:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(words, WIDTH)]
    for _ in range(2):
        layers += [keras.layers.Dense(WIDTH, "tanh", use_bias=False) for _ in range(16)]
        layers.append(keras.layers.BatchNormalization(synchronized=synchronized))
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
    model.compile(keras.optimizers.legacy.SGD(0.01), "mse")
    return model


def batches(_: object) -> Any:
    ids = np.arange(ROWS, dtype=np.int32) % 100
    targets = np.sin(np.outer(ids, range(WIDTH))).astype(np.float32)
    return tf.data.Dataset.from_tensors((ids, targets)).repeat()


def custom_loop(strategy: Any, model: Any, ours: bool) -> Callable[[], Any]:
    def replica_step(ids: tf.Tensor, targets: tf.Tensor) -> None:
        with (msg.GradientTape if ours else tf.GradientTape)() as tape:
            loss = tf.reduce_mean((model(ids, training=True) - targets) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        assert isinstance(gradients[0], tf.IndexedSlices), "The embedding's gradient is sparse."
        model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    step = tf.function(lambda iterator: strategy.run(replica_step, next(iterator)))
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        iterator = iter(strategy.distribute_datasets_from_function(batches))
        return lambda: step(iterator)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    per_worker = tf.function(lambda: strategy.distribute_datasets_from_function(batches))
    iterator = iter(coordinator.create_per_worker_dataset(per_worker))
    return lambda: (coordinator.schedule(step, (iterator,)), coordinator.join())


def keras_fit(strategy: Any, model: Any, ours: bool) -> Callable[[], Any]:
    if ours:
        msg.enable(model)
    data = keras.utils.experimental.DatasetCreator(batches)
    return lambda: model.fit(data, steps_per_epoch=1, verbose=0)


def peak_meter() -> Iterator[int]:
    """One `next` starts a count of this process's working memory, and the following one ends it."""
    while True:
        peak = counting.meter("CPU:0")
        yield 0
        yield peak()


def train(strategy: Any, meter: Iterator[int], name: str, **model_options: Any) -> None:
    for loop in (custom_loop, keras_fit):
        peaks, weights = [], []
        for ours in (False, True):
            with strategy.scope():
                model = build_model(**model_options)
            step = loop(strategy, model, ours)
            step()
            next(meter)
            step()
            peaks.append(next(meter) / 2**20)
            weights.append(model.get_weights())
        difference = max(np.abs(a - b).max() for a, b in zip(*weights, strict=True))
        plan = msg.last_plan()
        assert plan and not any("embedding" in op or "Collective" in op for op in plan.recomputed)
        print(
            f"{name}, {loop.__name__}: plain {peaks[0]:.1f} MiB, rewritten {peaks[1]:.1f} MiB, "
            f"{len(plan.recomputed)} ops recomputed, weights differ by {difference:.0e}",
            flush=True,
        )


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"localhost:{server.getsockname()[1]}" for server in servers]


@contextlib.contextmanager
def task(strategy: str, cluster: dict[str, list[str]], job: str, index: int) -> Iterator[Any]:
    config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
    with subprocess.Popen(
        [sys.executable, __file__, "--strategy", strategy, "--task"],
        env={**os.environ, "TF_CONFIG": config},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def multi_worker() -> None:
    cluster = {"worker": free_addresses(2)}
    with task("multi-worker", cluster, "worker", 0) as first:
        with task("multi-worker", cluster, "worker", 1) as second:
            for worker in (first, second):
                if worker.wait(SECONDS):
                    sys.exit("A worker failed.")
                print(worker.stdout.read(), end="")


def parameter_server() -> None:
    """This process is the coordinator. It asks the worker for its peaks over a pipe."""
    cluster = dict(zip(("worker", "ps"), ([address] for address in free_addresses(2)), strict=True))
    with task("parameter-server", cluster, "ps", 0):
        with task("parameter-server", cluster, "worker", 0) as worker:

            def ask() -> int:
                print(file=worker.stdin, flush=True)
                return int(worker.stdout.readline())

            spec = tf.train.ClusterSpec(cluster)
            resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")
            strategy = tf.distribute.ParameterServerStrategy(resolver)
            train(strategy, iter(ask, None), "worker 0", words=200_000, synchronized=False)


def run_task(strategy: str) -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if strategy == "multi-worker":
        name = f"worker {resolver.task_id}"
        mirrored = tf.distribute.MultiWorkerMirroredStrategy()
        counting.reserve()
        train(mirrored, peak_meter(), name, words=100, synchronized=True)
        return
    server = tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, 0, protocol="grpc")
    counting.reserve()
    for _, peak in zip(sys.stdin, peak_meter(), strict=False):
        print(peak, flush=True)
    os._exit(0 if server else 1)  # A server cannot be stopped.


def main() -> None:
    launchers = {"multi-worker": multi_worker, "parameter-server": parameter_server}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", choices=launchers, default="multi-worker")
    parser.add_argument("--task", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        run_task(options.strategy)
    else:
        launchers[options.strategy]()


if __name__ == "__main__":
    main()
