"""Random graphs through every way in, against stock TensorFlow.

Each test takes a few. With --slow it takes more, and its pinned examples. PROPERTY_EXAMPLES sets
how many there are in all, such as 2000, and PROPERTY_SEED picks others. So many need
`-o faulthandler_timeout=0`.
"""

import contextlib
from functools import partial

import keras
import nested_programs
import numpy as np
import open_programs
import pytest
import tensorflow as tf
from allocator import working_memory
from hypothesis import assume, example, given
from hypothesis import strategies as st
from outcomes import examples
from random_graphs import (
    CALLS,
    COARSE,
    EFFECTS,
    FLOW,
    ROWS,
    SMOOTH,
    WIDTH,
    World,
    X,
    graphs,
    traced,
)
from support import (
    assert_same,
    counting_copies,
    forced_chunks,
    loss_of,
    nudged_copies,
    v1_control_flow,
    without_grappler,
)

import memory_saving_gradients as msg
from benchmarks.measure import gradient_error
from memory_saving_gradients import CheckpointPolicy, policies

pytestmark = pytest.mark.filterwarnings("ignore:.*below this step's floor")

POLICIES = [
    None,
    policies.save_products,
    policies.save_nothing,
    lambda op: CheckpointPolicy.MUST_RECOMPUTE if op.type in ("Tanh", "Sin") else None,
    lambda op: [True, False, CheckpointPolicy.PREFER_SAVE, None, None][len(op.name) % 5],
]
FED = (1021, 1, 7)
budgets = st.sampled_from([None, 0, 0.5, 0.8])


def agree(graph, outcome, is_nudged=False, is_ill_conditioned=False, took_place=None):
    """Compares `outcome(world, is_ours)` on both sides.

    An example must agree in any case. It counts only if the rewrite took place, which by default
    is that some op was recomputed.
    """

    def result(ours, dtype="float32"):
        tf.random.set_seed(0)
        with nudged_copies() if is_nudged else contextlib.nullcontext():
            return outcome(World(msg.checkpoint, dtype) if ours else World(dtype=dtype), ours)

    stock = result(False)
    with counting_copies() as counts:
        ours = result(True)
    tolerance = 2e-2 if any(kind in COARSE for kind, *_ in graph) else 1e-4
    if gradient_error(ours, stock) > tolerance and is_ill_conditioned:
        # A third derivative can be so ill-conditioned that Grappler's fusions move stock's too far.
        with without_grappler():
            if gradient_error(unfused := result(False), stock) > tolerance:
                stock, ours = unfused, result(True)
    if gradient_error(ours, stock) > tolerance and is_ill_conditioned:
        # Or so that stock's is itself 2% off the true one. Only then is float32 excused.
        exact = result(False, "float64")
        if gradient_error(stock, exact) > tolerance:
            stock, ours = exact, result(True, "float64")
    assert_same(ours, stock, tolerance)
    assume(took_place() if took_place else counts)


@examples(0.15)
@given(
    graph=graphs(),
    strategy=st.sampled_from(["auto", "memory", "speed"]),
    budget=budgets,
    policy=st.sampled_from(POLICIES),
    way=st.sampled_from(["gradients", "tape", "patched gradients", "patched tape"]),
    rows=st.sampled_from([ROWS, None]),
    is_nudged=st.booleans(),
)
def test_planned_gradients(graph, strategy, budget, policy, way, rows, is_nudged):
    options, peaks = {"checkpoints": strategy, "memory_budget": budget, "policy": policy}, []

    def outcome(world, ours):
        def step(x):
            with (
                msg.GradientTape(**options) if ours and way == "tape" else tf.GradientTape() as tape
            ):
                tape.watch(x)
                loss = loss_of(world.forward(graph, x, marks=policy is not POLICIES[3])[-1])
            if "tape" in way:
                return tape.gradient(loss, [x, *world.weights])
            is_direct = ours and way == "gradients"
            gradients = partial(msg.gradients, **options) if is_direct else tf.gradients
            return gradients(loss, [x, *world.weights])

        with msg.patch(**options) if ours and "patched" in way else contextlib.nullcontext():
            run = traced(step).get_concrete_function(tf.TensorSpec((rows, WIDTH)))
        result = [run(x[:count]) for count in ([ROWS] if rows else FED)], world.counter.numpy()
        peaks.append(working_memory(lambda: run(x), 1))
        return result

    x = tf.constant(X)
    agree(graph, outcome, is_nudged)
    plan = msg.last_plan()
    if plan.peak_bytes < plan.plain_peak_bytes / 2:
        assert peaks[1] < peaks[0]


@examples(0.05)
@given(
    graph=graphs(SMOOTH | EFFECTS | {"loop": None, "sort": None}),
    dim=st.integers(0, 1),
    chunk=st.sampled_from([3, 256, 300]),
    rows=st.sampled_from([ROWS, None]),
    is_tape=st.booleans(),
)
def test_chunks_along_either_axis(graph, dim, chunk, rows, is_tape):
    options = {"memory_budget": "1GiB", "shape_hints": {"x": X.shape}}

    def outcome(world, ours):
        def step(x):
            with msg.GradientTape(**options) if ours else tf.GradientTape() as tape:
                tape.watch(x)
                values = world.forward(graph, x)
                loss = loss_of(values[-1])
            gradients = partial(msg.gradients, **options) if ours else tf.gradients
            slopes = (tape.gradient if is_tape else gradients)(loss, [x, *world.weights])
            return loss, values[len(values) // 2], slopes

        with forced_chunks(3 if dim else chunk, dim):
            run = traced(step).get_concrete_function(tf.TensorSpec((rows, WIDTH)))
        return [run(X[:count]) for count in ([ROWS] if rows else FED)], world.counter.numpy()

    agree(graph, outcome, took_place=lambda: msg.last_plan().chunked)


@examples(0.15)
@given(
    kinds=open_programs.programs,
    dim=st.integers(0, 1),
    chunk=st.integers(1, 4),
    feeds=st.lists(open_programs.feeds, min_size=8, max_size=8),
    is_tape=st.booleans(),
)
def test_chunks_traced_once_and_fed_any_sizes(kinds, dim, chunk, feeds, is_tape):
    """The plan sees the two lengths as equal, and no size of 1."""
    w, planned = tf.Variable(open_programs.MATRIX), open_programs.feed(4, 6, 6)
    options = {"memory_budget": "1GiB", "shape_hints": {n: t.shape for n, t in planned.items()}}

    def step(ours, x, y, mask, scale, ids):
        with msg.GradientTape(**options) if ours else tf.GradientTape() as tape:
            tape.watch(y)
            result = open_programs.forward(kinds, w, x, y=y, mask=mask, scale=scale, ids=ids)
            loss = tf.reduce_sum(tf.sin(result))
        gradients = partial(msg.gradients, **options) if ours else tf.gradients
        slopes = (tape.gradient if is_tape else gradients)(loss, [w, y])
        return loss, tf.shape(result), [tf.convert_to_tensor(g) for g in slopes if g is not None]

    stock = traced(partial(step, False)).get_concrete_function(**open_programs.SIGNATURE)
    with forced_chunks(chunk, dim) as whole_runs:
        ours = traced(partial(step, True)).get_concrete_function(**open_programs.SIGNATURE)
    assert_same(ours(**planned), stock(**planned), 1e-4)
    assert msg.last_plan().chunked and not whole_runs
    for fed in (open_programs.feed(*sizes) for sizes in feeds):
        try:
            expected = stock(**fed)
        except tf.errors.InvalidArgumentError:
            continue  # Some kernels take no empty tensor.
        assert_same(ours(**fed), expected, 1e-4)


@examples(0.15)
@given(
    wrappers=st.lists(st.sampled_from(sorted(nested_programs.WRAPPERS)), min_size=1, max_size=3),
    leaf=st.sampled_from(sorted(nested_programs.LEAVES)),
    way=st.sampled_from(nested_programs.WAYS),
    place=st.integers(0, 3),
    budget=st.sampled_from([None, 0, 0.5]),
)
def test_nested_control_flow_traced_once_and_fed_any_batch(wrappers, leaf, way, place, budget):
    if way not in nested_programs.PLANNED:
        wrappers = [*wrappers[:place], "region", *wrappers[place:]]
    step_of = partial(nested_programs.step_of, wrappers, leaf, way)
    stock, ours = step_of(False), step_of(True, memory_budget=budget)
    xs = [tf.constant(X[:rows]) for rows in (131, 1, 5)[:: 2 if leaf == "ctc" else 1]]
    try:
        expected = list(map(stock, xs))
    except (AttributeError, ValueError):
        # Stock TensorFlow runs no `Defun` eagerly, and loses a custom gradient's variables in a loop.
        assume(leaf not in ("defun", "defun with gradient", "custom with variables"))
        raise
    with counting_copies() as counts:
        for x, wanted in zip(xs, expected, strict=True):
            assert_same(ours(x), wanted, 1e-4)
    # A plan may find nothing worth opening. A region has no such choice.
    assume(counts or way not in nested_programs.PLANNED)
    assert counts


@examples(0.05)
@given(graph=graphs(SMOOTH | FLOW | CALLS), budget=budgets)
def test_keras_training(graph, budget):
    def outcome(world, ours):
        class Model(keras.Model):
            def call(self, x):
                return world.forward(graph, x)[-1] @ world.weights[0]

        model = Model()
        for index, matrix in enumerate(world.weights):
            world.weights[index] = model.add_weight((WIDTH, WIDTH), keras.initializers.Zeros())
            world.weights[index].assign(matrix)
        model.built = True
        model.compile(keras.optimizers.SGD(0.1), "mse")
        if ours:
            msg.enable(model, memory_budget=budget)
        return [model.train_on_batch(X, -X) for _ in range(2)], model.get_weights()

    agree(graph, outcome)


@examples(0.15)
@given(
    graph=graphs(most=10),
    mode=st.sampled_from(["eager", "eager", "traced", "traced forward"]),
    span=st.integers(2, 5),
    is_persistent=st.booleans(),
    is_nudged=st.booleans(),
)
def test_regions_with_state_changed_between_steps(graph, mode, span, is_persistent, is_nudged):
    def outcome(world, ours):
        forward = partial(world.in_regions, graph, span=span)
        forward = traced(forward) if mode == "traced forward" else forward

        def step(x):
            with tf.GradientTape(is_persistent) as tape:
                tape.watch(x)
                y, middle = forward(x)
                loss = loss_of(y)
            world.weights[0].assign(world.weights[0] * 0.9)
            return y, tape.gradient(loss, [x, middle, *world.weights])

        run, results = traced(step) if mode == "traced" else step, []
        for world.scale in (1.0, 0.5):
            results.append(run(tf.constant(X)))
        return results, world.counter.numpy()

    agree(graph, outcome, is_nudged)


def derivative(way, ours, fn, x, others=()):
    """The gradients of `fn(x)`'s first result, and all its results."""
    if way == "gradients":
        loss, *more = fn(x)
        return (msg.gradients if ours else tf.gradients)(loss, [x, *more, *others]), more
    if way == "forward":
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            loss, *more = fn(x)
        return [accumulator.jvp(loss, tf.UnconnectedGradients.ZERO)], more
    with (msg.GradientTape if ours else tf.GradientTape)() as tape:
        tape.watch(x)
        loss, *more = fn(x)
    return tape.gradient(loss, [x, *more, *others]), more


@examples(0.15)
@example(  # An older op reads a region's copy of a call, which so must not wait for it.
    graph=[
        *(("centre", 1, 2, False), ("add", 4, 1, True), ("add", 6, 0, True)),
        *(("swish", 3, 0, True), ("double", 4, 0, False), ("gate", 6, 0, False)),
    ],
    ways=[("forward", False), ("gradients", False), ("tape", True)],
    span=3,
    is_eager=True,
)
@example(  # An earlier plan's fence keeps a call in the step beside its own shadows.
    graph=[
        *[("centre", 3, 1, False), ("python", 1, 0, False), ("call", 6, 0, False)],
        *[
            ("softmax", 2, 2, True),
            ("swish", 2, 1, True),
            ("view", 3, 1, True),
            ("swish", 2, 1, True),
        ],
    ],
    ways=[("tape", True)] * 3,
    span=3,
    is_eager=False,
)
@example(  # A part of a gradient formula is put off, and its original still reads a shadow.
    graph=[
        *[("softmax", 5, 0, False), ("count", 6, 1, False), ("python", 1, 2, False)],
        *[("add", 1, 0, False), ("centre", 1, 0, False), ("call", 1, 0, False)],
    ],
    ways=[("gradients", True), ("gradients", False)],
    span=None,
    is_eager=False,
)
@example(  # The outer tape gives the call outputs that the plan has not seen.
    graph=[
        *[("add", 3, 2, True), ("swish", 5, 0, True), ("max", 2, 2, False), ("swish", 5, 0, False)],
        *[
            ("call", 4, 2, False),
            ("double", 4, 2, True),
            ("stop", 6, 1, True),
            ("double", 4, 2, True),
        ],
    ],
    ways=[("tape", True), ("tape", False)],
    span=None,
    is_eager=False,
)
@example(  # Stock's result in float32 is mostly rounding.
    graph=[
        *[
            ("max", 4, 1, False),
            ("count", 4, 1, True),
            ("stop", 1, 1, False),
            ("centre", 2, 1, True),
        ],
        *[("count", 4, 1, True), ("add", 4, 1, True), ("gate", 1, 0, False)],
    ],
    ways=[("gradients", True)] * 3,
    span=None,
    is_eager=False,
)
@example(  # A tape over `gradients` of a call.
    graph=[(kind, 2, 1, False) for kind in "dense call gate call dense softmax".split()],
    ways=[("gradients", True), ("tape", True)],
    span=None,
    is_eager=False,
)
@given(
    graph=graphs({*SMOOTH, "call", "count"}, most=8),
    ways=st.lists(
        st.tuples(st.sampled_from(["gradients", "tape", "forward"]), st.booleans()),
        min_size=2,
        max_size=3,
    ),
    span=st.sampled_from([None, 3]),
    is_eager=st.booleans(),
)
def test_any_mix_of_higher_derivatives(graph, ways, span, is_eager):
    """Each derivative is also taken with respect to a tensor in the middle of the forward pass."""
    # Stock TensorFlow can raise an IndexError under two accumulators round a gradient.
    assume([way for way, _ in ways[1:]] != ["forward", "forward"] or ways[0][0] == "forward")
    kinds = {way for way, _ in ways}
    is_eager = is_eager and span and "gradients" not in kinds
    if "forward" in kinds and len(ways) == 3:
        # Stock TensorFlow raises on calls there.
        graph = [("dense" if kind == "call" else kind, *rest) for kind, *rest in graph]

    def outcome(world, ours):
        def function(x, depth):
            if not depth:
                values = world.in_regions(graph, x, span) if span else world.forward(graph, x)[::-3]
                return loss_of(values[0]) * ROWS, values[1]
            way, is_planned = ways[depth - 1]
            if way == "gradients" and any(outer != "gradients" for outer, _ in ways[depth:]):
                # Stock is wrong where a tape or an accumulator differentiates its `gradients` of a
                # call, and an accumulator makes calls. So a tape gives the right values there.
                way, is_planned = way if ours else "tape", is_planned or not span
            inner = partial(function, depth=depth - 1)
            others = world.weights if depth == len(ways) else ()
            slopes, more = derivative(way, ours and is_planned and not is_eager, inner, x, others)
            if depth == len(ways):
                return slopes
            return loss_of(tf.sin(slopes[0] + 1)) * ROWS, *more

        step = partial(function, depth=len(ways))
        try:
            return (step if is_eager else traced(step))(tf.constant(X, world.counter.dtype))
        except tf.errors.InternalError as error:
            # Stock TensorFlow can fail so under a tape round two eager accumulators.
            assume(ours or "too few gradients" not in error.message)
            raise

    agree(graph, outcome, is_ill_conditioned=True)


@examples(0.1)
@example(  # A weight's sum leaves the first loop's gradient, which needs the second region's copies.
    towers=[
        [
            (kind, 2, 1, False)
            for kind in "dense,long loop,softmax,stop,loop,dense,cond,softmax,gate".split(",")
        ]
    ],
    budget=None,
    is_planned=False,
    is_nudged=False,
)
@given(
    towers=st.lists(
        graphs({*SMOOTH, *FLOW, "dropout"}) | graphs({*FLOW, "dense"}), min_size=1, max_size=2
    ),
    budget=budgets,
    is_planned=st.booleans(),
    is_nudged=st.booleans(),
)
def test_sessions_with_v1_control_flow_and_partial_fetches(towers, budget, is_planned, is_nudged):
    v1 = tf.compat.v1

    def outcome(template, ours):
        with v1_control_flow(), tf.Graph().as_default(), v1.Session() as session:
            worlds = [World(template.wrap) for _ in towers]
            xs, flag = (
                [v1.placeholder(tf.float32, X.shape) for _ in towers],
                v1.placeholder(tf.bool, []),
            )
            losses, sources = [], []
            for world, graph, x in zip(worlds, towers, xs, strict=True):
                world.flag = flag
                y = world.forward(graph, x)[-1] if is_planned else world.in_regions(graph, x, 3)[0]
                losses.append(loss_of(y))
                sources += [x, *world.weights]
            planned = partial(msg.gradients, memory_budget=budget)
            slopes = (planned if ours and is_planned else v1.gradients)(losses, sources)
            session.run(v1.global_variables_initializer())
            return [
                session.run([g for g in slopes[4 * i :][:4] if g is not None], {x: X, flag: value})
                for i, x in enumerate(xs)
                for value in (True, False)
            ]

    agree([node for graph in towers for node in graph], outcome, is_nudged)


@examples(0.05)
@given(
    graph=graphs({*SMOOTH, *EFFECTS, "call"} - {"python", "dropout"}, least=1, most=4),
    length=st.integers(1, 6),
    is_eager=st.booleans(),
    is_second=st.booleans(),
)
def test_scans(graph, length, is_eager, is_second):
    def outcome(world, ours):
        def cell(carry, row):
            y = tf.tanh(world.forward(graph, tf.sin(carry) + row)[-1])
            return y, y[0]

        def function(xs):
            if ours:
                carry, ys = msg.scan(cell, tf.constant(X[:64]), xs)
            else:
                carry, ys = tf.constant(X[:64]), []
                for row in tf.unstack(xs):
                    carry, y = cell(carry, row)
                    ys.append(y)
            return [loss_of(carry) + loss_of(tf.stack(ys))]

        def penalty(xs):
            return [loss_of(derivative("tape", False, function, xs)[0][0])]

        def step(xs):
            return derivative("tape", False, penalty if is_second else function, xs, world.weights)

        slopes = (step if is_eager else traced(step))(tf.constant(X[:length]))
        return slopes, np.float32(world.counter)

    agree(graph, outcome)
