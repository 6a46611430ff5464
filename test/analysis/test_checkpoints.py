"""Lists of checkpoints, marks, and what is wrong with them."""

import re

import keras
import pytest
import tensorflow as tf
from support import (
    DEPTH,
    WIDTH,
    chain,
    chain_plan,
    check,
    check_chain,
    data,
    every,
    loss_of,
    plan_of,
    weights,
)

import memory_saving_gradients as msg

NAMES = [f"layer{index}/Tanh" for index in (5, 11, 17, 23, 29)]


@pytest.mark.parametrize(
    "checkpoints",
    [NAMES, tuple(f"{name}:0" for name in NAMES), [re.compile(r"layer(5|11|17|23|29)/Tanh")]],
    ids=["op names", "tensor names", "pattern"],
)
def test_a_list_is_kept_and_all_between_is_recomputed_but_the_last_segment(checkpoints):
    check_chain(checkpoints=checkpoints)
    plan = msg.last_plan()
    assert set(plan.checkpoints) == {f"{name}:0" for name in NAMES}
    expected = {f"layer{index}/Tanh" for index in range(30)} - set(NAMES)
    assert {name for name in plan.recomputed if "Tanh" in name} == expected


def test_a_segment_is_replayed_only_after_the_gradient_has_reached_it():
    ws = weights()

    @tf.function(autograph=False)
    def step(x):
        return msg.gradients(loss_of(chain(x, ws)), ws, checkpoints=NAMES)

    graph = step.get_concrete_function(data()).graph
    copy = graph.get_operation_by_name("recompute/layer12/MatMul")
    (waited_for,) = copy.inputs[0].op.control_inputs
    assert re.match(r"gradients/layer(17|18|19|20|21|22|23)/", waited_for.name)
    assert "layer12/MatMul" in msg.last_plan().recomputed


def test_checkpoints_may_repeat_be_sources_or_losses_or_get_no_gradient():
    ws = weights()

    def step(gradients, x):
        kept = []
        side = tf.sin(x)
        last = chain(x + tf.stop_gradient(side), ws, every(6, lambda y: kept.append(y) or y))
        listed = {} if gradients is tf.gradients else {"checkpoints": [*kept, *kept, side, x]}
        return gradients([last, kept[2]], [*ws, kept[1]], **listed)

    check(step)


def test_auto_follows_marks_and_memory_ignores_them():
    check_chain(every(9, msg.mark))
    assert len(msg.last_plan().checkpoints) == DEPTH // 9
    assert chain_plan(every(9, msg.mark), checkpoints="memory") == chain_plan()


def test_marks_made_eagerly_or_in_an_outer_graph_do_not_leak():
    x = tf.constant(data())
    assert msg.mark(x) is x
    assert not tf.compat.v1.get_collection("checkpoints")
    with tf.Graph().as_default():
        msg.mark(tf.ones([3]))
        assert "checkpoints: memory" in str(chain_plan())


def test_marks_inside_calls_are_each_counted_once_and_those_in_loops_are_used():
    def body(index, y):
        return index + 1, msg.mark(tf.sin(y))

    def loop(x):
        return tf.while_loop(lambda index, _: index < 2, body, (0, x))[1]

    call = tf.function(lambda x: msg.mark(tf.cos(x)), autograph=False)
    assert "not used" not in str(chain_plan(every(DEPTH, loop)))
    assert "not used: 1." in str(chain_plan(every(DEPTH, call)))
    assert "not used: 1." in str(chain_plan(every(DEPTH, lambda x: loop(call(x)))))


def test_an_unused_checkpoint_is_a_warning_in_a_list_and_a_line_in_the_collection():
    def stray(x):
        msg.mark(tf.sin(x, name="stray"))
        return msg.mark(x)

    with pytest.warns(UserWarning, match="layer5/stray:0"):
        chain_plan(every(6, stray), checkpoints=[*NAMES, "layer5/stray"])
    assert "layer5/stray:0" in str(chain_plan(every(6, stray)))


def foreign_tensor():
    with tf.Graph().as_default():
        return tf.ones([2], name="foreign")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"checkpoints": "memroy"}, ValueError, "'auto', 'collection', 'memory', 'speed'"),
        ({"checkpoints": None}, TypeError, "'auto', 'collection', 'memory', 'speed'"),
        ({"checkpoints": []}, ValueError, "empty"),
        ({"checkpoints": "collection"}, ValueError, r"mark\(tensor\).*memory_budget.*\"memory\""),
        ({"checkpoints": ["layer99/Tanh"]}, ValueError, "'layer99/Tanh' names no.*such as"),
        ({"checkpoints": [re.compile("Relu")]}, ValueError, "'Relu' matches no"),
        ({"checkpoints": [foreign_tensor()]}, ValueError, "'foreign:0' is from another graph"),
        ({"checkpoints": [keras.Input([2], name="k")]}, TypeError, "'k' is a symbolic Keras"),
        ({"checkpoints": [tf.ones([2])]}, TypeError, "eager tensor"),
        ({"shape_hints": {"y": (2, WIDTH)}}, ValueError, r"'y'.*inputs are \['x'"),
        ({"shape_hints": {"x": (2, 3)}}, ValueError, "has the shape"),
        ({"shape_hints": {"x": (None, WIDTH)}}, ValueError, "full shapes"),
        ({"memory_budget": 2048}, ValueError, "floor"),
    ],
)
def test_wrong_input_names_its_cause_and_rewires_nothing(options, error, message):
    ws = weights()

    def step(x):
        loss = loss_of(chain(x, ws))
        with pytest.raises(error, match=message):
            msg.gradients(loss, ws, **options)
        assert not [op for op in x.graph.get_operations() if op.name.startswith("recompute")]

    plan_of(step)


def test_marking_a_keras_tensor_is_an_error():
    with pytest.raises(TypeError, match="Lambda"):
        msg.mark(keras.Input([2]))


def test_a_stray_mark_that_holds_the_default_high_is_named(caplog):
    chain_plan(every(6, msg.mark))
    chain_plan(lambda index, x: msg.mark(x) if index == 1 else x, checkpoints="collection")
    assert "follows the marks" not in caplog.text
    plan = chain_plan(lambda index, x: msg.mark(x) if index == 30 else x)
    assert "follows the marks, such as 'layer30/Tanh:0'" in caplog.text
    assert "follows the marks" in str(plan)
