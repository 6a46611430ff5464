"""Small models, and the two checks that every rewrite gets: same gradients, less memory."""

import contextlib
import functools
import os
import re
import shlex
import subprocess
import sys
import textwrap
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import forked
import keras
import numpy as np
import pytest
import tensorflow as tf
from allocator import least_memory, working_memory

import memory_saving_gradients as msg
from benchmarks.measure import MIB, gradient_error, is_mock, same_state
from memory_saving_gradients._api import switch
from memory_saving_gradients._options import parse_options
from memory_saving_gradients._pipeline import advice, choice
from memory_saving_gradients._planner import ordering
from memory_saving_gradients._planner.problem import Chunks
from memory_saving_gradients._planner.simulator import simulate
from memory_saving_gradients._target import Target
from memory_saving_gradients._tensorflow import formulas, functions, graphs, programs, runtime
from memory_saving_gradients._tensorflow.eager import EagerOp
from memory_saving_gradients._tensorflow.host import on_host
from memory_saving_gradients._transforms.chunks import entry, grouping, offers, tile_offers
from memory_saving_gradients._transforms.chunks.axes import Axis
from memory_saving_gradients._transforms.chunks.cuts import Cuts
from memory_saving_gradients._transforms.patterns.stage import FOR_ANY_PLAN, respelled
from memory_saving_gradients._transforms.pieces import cuts as piece_cuts
from memory_saving_gradients._transforms.protocol import Change, Choice, Offers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ROWS, WIDTH, DEPTH = 4096, 32, 36
ACTIVATION = ROWS * WIDTH * 4
NUDGE = 1 + 2**-22

IS_2_16 = runtime.RELEASE == (2, 16)
IS_OLD = runtime.RELEASE < (2, 22)
needs_the_kernel = pytest.mark.skipif(IS_OLD, reason="This TensorFlow has no fused attention.")
needs_numpy_2 = pytest.mark.skipif(
    np.__version__ < "2", reason="Under NumPy 1, the newest Keras saves and quantises nothing."
)


def data(rows=ROWS, dtype=np.float32):
    return np.random.default_rng(0).normal(size=(rows, WIDTH)).astype(dtype)


def matrices(count=DEPTH):
    rng = np.random.default_rng(1)
    return [
        np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0].astype("f4") * 1.2 for _ in range(count)
    ]


def weights(count=DEPTH):
    return [tf.Variable(matrix) for matrix in matrices(count)]


def chain(x, ws, after=lambda index, x: x):
    """Dense layers. `after` may change each layer's output."""
    for index, w in enumerate(ws):
        with tf.name_scope(f"layer{index}"):
            x = after(index, tf.tanh(tf.matmul(x, w)))
    return x


def every(period, change):
    return lambda index, x: change(x) if index % period == period - 1 else x


def loss_of(x):
    return tf.reduce_mean(tf.square(x))


def assert_same(ours, stock, tolerance=1e-5):
    ours, stock = tf.nest.flatten(ours), tf.nest.flatten(stock)
    assert [type(g) for g in ours] == [type(g) for g in stock]
    if is_mock():
        assert [g.shape for g in ours] == [g.shape for g in stock]  # It computes no values.
    else:
        assert (error := gradient_error(ours, stock)) <= tolerance, error


def compare(
    stock, ours, saves=2.0, state=(), tolerance=1e-5, is_budget=False, cancels=False, exact=None
):
    """Runs two steps from the same state. Returns both peaks, and for a budget our worst.

    `cancels` says that some gradient is a sum that nearly cancels, as a bias's can be. `exact` gives
    the gradients in float64. Chunks add up in another order, and a long sum in float32 is not exact
    to the tolerance, so a tensor may then differ from stock's by as much as stock's is off.
    """
    restore = same_state(state)
    expected = stock()
    restore()
    result = ours()
    if cancels and not (is_mock() or gradient_error(result, expected) <= tolerance):
        # Such a sum shows each change of fusion. So hold ours to the tolerance without any, and
        # otherwise to stock's own change.
        with without_grappler():
            restore()
            unfused = stock()
            restore()
            assert_same(ours(), unfused, tolerance)
        tolerance = min(4 * gradient_error(unfused, expected), 1e-3)
        del unfused
    if exact and not (is_mock() or gradient_error(result, expected) <= tolerance):
        for own, plain, right in zip(result, expected, exact(), strict=True):
            assert_same(own, plain, max(tolerance, gradient_error(plain, right)))
    else:
        assert_same(result, expected, tolerance)
    del expected, result
    plain_peak = least_memory(stock, is_warm=True)
    peak = working_memory(ours, 5, is_warm=True) if is_budget else least_memory(ours, is_warm=True)
    if not is_budget and plain_peak < saves * peak:
        # On a busy machine both runs may have had a stalled thread. Each side gets more.
        plain_peak = min(plain_peak, least_memory(stock, True, runs=8))
        peak = min(peak, least_memory(ours, True, runs=8))
    assert plain_peak >= saves * peak, f"{plain_peak / MIB:.1f} MiB -> {peak / MIB:.1f} MiB"
    return plain_peak, peak


def check(step, *args, saves=2.0, state=(), function=None, stock=None, exact=None, **options):
    """Compares `step(gradients, *args)` under stock `gradients` and under ours, in a tf.function."""
    args = [tf.constant(a) if isinstance(a, np.ndarray) else a for a in args or [data()]]

    def traced(gradients):
        tf.random.set_seed(0)
        run = tf.function(lambda *xs: step(gradients, *xs), autograph=False, **(function or {}))
        run.get_concrete_function(*args)
        return lambda: run(*args)

    stock = stock or traced(tf.gradients)
    ours = traced(lambda *a, **k: msg.gradients(*a, **{**options, **k}))
    is_budget = bool(options.get("memory_budget"))
    return compare(stock, ours, saves, state, is_budget=is_budget, exact=exact)


def check_chain(after=lambda index, x: x, **kwargs):
    ws, stock = stock_chain(after) if "memory_budget" in kwargs else (weights(), None)
    step = lambda gradients, x: gradients(loss_of(chain(x, ws, after)), ws)  # noqa: E731
    return check(step, stock=stock, **kwargs)


@functools.lru_cache(1)
def stock_chain(after):
    """Several budgets in a row are held against one trace."""
    ws, x = weights(), tf.constant(data())
    step = tf.function(lambda x: tf.gradients(loss_of(chain(x, ws, after)), ws), autograph=False)
    return ws, lambda: step(x)


def in_float64(work):
    """Its gradients, from a twin of the model."""

    def widened(layer):
        dtype = {"dtype": "float64"} if isinstance(layer, keras.Layer) else {}
        return type(layer).from_config({**layer.get_config(), **dtype})

    given = keras.Input(work.model.input_shape[1:], dtype="float64")
    wide = keras.models.clone_model(work.model, given, widened)
    wide.set_weights(work.model.get_weights())
    with tf.GradientTape() as tape:
        logits = wide(work.inputs, training=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(work.labels, logits))
    return tape.gradient(loss, wide.trainable_weights)


def check_workload(work, **kwargs):
    def step(gradients, inputs, labels):
        return gradients(work.loss(inputs, labels), work.model.trainable_variables)

    return check(step, work.inputs, work.labels, state=work.model.variables, **kwargs)


def plan_of(step, spec=None):
    """Traces `step(x)` without running it."""
    tf.function(step, autograph=False).get_concrete_function(spec or tf.TensorSpec((ROWS, WIDTH)))
    return msg.last_plan()


def chain_plan(after=lambda index, x: x, spec=None, **options):
    ws = weights()
    return plan_of(lambda x: msg.gradients(loss_of(chain(x, ws, after)), ws, **options), spec)


def session_step(build):
    """Builds `fetches = build(x)` in a v1 graph. Returns a function that runs them."""
    with tf.Graph().as_default():
        tf.compat.v1.set_random_seed(0)
        x = tf.compat.v1.placeholder(tf.float32, (ROWS, WIDTH), name="x")
        fetches = build(x)
        session = tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables_initializer())
    feed = {x: data()}
    return lambda **kwargs: session.run(fetches, feed, **kwargs)


def v1_weights(use_resource=True, count=DEPTH):
    return [tf.compat.v1.Variable(m, use_resource=use_resource) for m in matrices(count)]


@contextlib.contextmanager
def v1_control_flow():
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


@contextlib.contextmanager
def without_grappler():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@contextlib.contextmanager
def nudged_copies():
    """Every recomputed product comes out a last bit too large, as a GPU's atomic sums may."""
    create_op, run = graphs.create_op, EagerOp.run

    def create_nudged(*args):
        copy = create_op(*args)
        is_nudged = copy.type == "MatMul" and "recompute" in copy.name
        return tf.multiply(copy.outputs[0], NUDGE).op if is_nudged else copy

    def run_nudged(op, inputs):
        with formulas.unrecorded():
            return [t * NUDGE if op.type == "MatMul" else t for t in run(op, inputs)]

    with mock.patch.object(graphs, "create_op", create_nudged):
        with mock.patch.object(EagerOp, "run", run_nudged):
            yield


@contextlib.contextmanager
def counting_copies():
    """Yields a count of the ops that are copied or replayed to save memory, by type."""
    create_op, run, counts = graphs.create_op, EagerOp.run, Counter()

    def create_counted(*args):
        copy = create_op(*args)
        if re.search("recompute|_replayed", f"{copy.name} {copy.graph!s}"):
            counts[copy.type] += 1
        return copy

    def run_counted(op, inputs):
        counts[op.type] += 1
        return run(op, inputs)

    with mock.patch.object(graphs, "create_op", create_counted):
        with mock.patch.object(EagerOp, "run", run_counted):
            yield counts


@contextlib.contextmanager
def forced_chunks(rows, dim=0, tiles=None):
    """Under a roomy budget, chunks all that follows this axis of the first input, however small.

    With `tiles`, ops may have windows, and loops end after so many convolutions.
    Yields a list, which gets an entry each time that a run takes a loop's tensors whole.
    """
    whole_runs = []

    def note_whole_runs(overflows, _):
        # On the mock GPU, a kernel's result is whatever its memory held before.
        with on_host():
            flag = tf.reduce_any(overflows)
        note = tf.numpy_function(lambda is_set: whole_runs.extend([1] * int(is_set)), [flag], [])
        flag.graph.control_outputs.append(note)

    def choose(self, limit):
        if not entry.ChunksPass(self.context).may_chunk:
            return self.plain
        own = offers.Chunking(self.context, Offers(self.plain.offer, list, None), ()).survey
        if tiles:
            own = tile_offers.TileOffers(own, 0, 0)._survey
        with own.swapped():
            (seed,) = next(op for op in own.ops if op.name in ("x", "xs_0")).outputs
            rules, sizes = own.rules.with_windows() if tiles else own.rules, own.rules.sizes
            axes = grouping.spread(seed, Axis(dim, sizes.of(seed)[dim], sizes.one), rules, None)
            large = [t for t in own.tensors if (t.op, t.value_index) in axes]
            cuts = tiles and Cuts(own.reading.step, axes, rules).every(tiles, axes, bool(rows % 2))
            found = grouping.group_into_loops(own.ops, own.needed, large, rules, {}, axes, cuts)
            priced = own.priced(found, 0)
        if not found:
            return self.plain
        (offer,) = priced.offers()
        problem = offer.problem.with_rows(dict.fromkeys(offer.problem.chunks, rows))
        # What is left outside the loops is recomputed, so that their order is put to the test.
        return Choice(offer, ordering.schedule(simulate(problem, problem.most), 0), True)

    with (
        mock.patch.object(choice.Chooser, "choose", choose),
        mock.patch.object(entry, "least_bytes", lambda _: 0),
        mock.patch.object(advice, "_slowness", lambda *_: ""),
        mock.patch.object(Chunks, "scratch", lambda *_: 0),
        mock.patch.object(grouping, "_LEAST_GAIN", 0),
        mock.patch.object(entry, "warn_when_unchunked", note_whole_runs),
    ):
        yield whole_runs


@contextlib.contextmanager
def small_pieces(slots):
    """Compiled steps are cut as often as every so many ops, however quick those are."""
    with mock.patch.multiple(piece_cuts, LEAST_SECONDS=0, LEAST_SLOTS=slots):
        yield


def traced_in_pieces(step, slots, signature, **options):
    """Traces a step as Keras's would be. It takes its gradients with `tf.GradientTape`."""
    defaults = dict.fromkeys(["memory_budget", "policy", "hints", "device_memory"])
    options = replace(parse_options("auto", **defaults | options), programs={}, is_training=True)
    with small_pieces(slots), programs.owning, switch.in_this_thread(lambda: options):
        compiled = tf.function(step, jit_compile=True, autograph=False)
        return compiled.get_concrete_function(**signature)


def pieces_of(plan):
    """How many pieces the plan's text names, and how many of them differ."""
    found = re.search(r"in (\d+) pieces, of which (\d+) differ", str(plan))
    return tuple(map(int, found.groups())) if found else (1, 1)


def with_patterns(loss, sources):
    """Our gradients, with the swaps of every pattern that serves any plan, and no other change."""

    def choose(self, limit):
        reading = respelled(self._reading, FOR_ANY_PLAN, 0, self.context.edits)
        offer = Change(reading.plain, swaps={}).offer(0)
        return Choice(offer, choice.unordered(offer), is_ordered=False)

    # The plan is made once the function is traced, between these two callbacks.
    graph, patch = (
        tf.compat.v1.get_default_graph(),
        mock.patch.object(choice.Chooser, "choose", choose),
    )
    functions.when_traced(graph, patch.start)
    gradients = msg.gradients(loss, sources, memory_budget="1GiB")
    functions.when_traced(graph, patch.stop)
    return gradients


def as_on_a_gpu():
    """Loops are built as they would be for a GPU, and run on the CPU, which computes values."""
    return mock.patch.object(Target, "is_gpu", True)


def python(*args, cwd=ROOT, check=True, fresh=False, **variables):
    """Runs Python in a new process. A variable set to None is removed from its environment.

    Unless it is `fresh`, TensorFlow has been imported there already.
    """
    # The other core is another test's, so threads that split one op would only spin.
    env = {**forked.inherited(), "TF_NUM_INTRAOP_THREADS": "1"}
    env |= {} if "ON_A_CARD" in env else {"CUDA_VISIBLE_DEVICES": "-1"}
    env |= {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'test'}", **variables}
    env = {name: value for name, value in env.items() if value is not None}
    args, where = list(map(str, args)), {"cwd": cwd, "env": env, "timeout": 500}
    if fresh:
        done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **where)
    else:
        done = forked.run(args, **where)
    assert "memory_saving_gradients failed" not in done.stderr, done.stderr[-4000:]
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def script(code, **kwargs):
    return python("-c", textwrap.dedent(code), **kwargs).stdout


def code_blocks(page):
    """The page's fenced blocks, as pairs of language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def manual_commands():
    blocks = [text for page in PAGES for kind, text in code_blocks(page) if kind == "sh"]
    return [
        c.removeprefix(".venv/bin/") for text in blocks for c in re.split(r" && |\n", text) if c
    ]


def manual_command(start):
    found = {command for command in manual_commands() if command.startswith(start)}
    (command,) = found & {start} or found
    return command


def same_bytes(saves, plain, old_plain):
    """The saving that allows us the same bytes, whichever of two plain peaks this TensorFlow has.

    The `moments` of 2.16 keep no centred input, so batch normalisation holds less in its plain step.
    """
    with tf.Graph().as_default() as graph:
        tf.nn.moments(tf.ones(2), [0])
    is_old = any(op.type == "SquaredDifference" for op in graph.get_operations())
    return saves * old_plain / plain if is_old else saves


def documented(start, *flags, **kwargs):
    """Runs the manual's one command that starts so, with `flags` added to override its own."""
    settings, _, args = manual_command(start).partition("python ")
    variables = dict(setting.split("=") for setting in settings.split())
    return python(*shlex.split(args), *flags, **{**variables, **kwargs})
