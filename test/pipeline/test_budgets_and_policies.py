"""Budgets and policies, on real graphs."""

import re

import pytest
import tensorflow as tf
from support import (
    ACTIVATION,
    chain,
    chain_plan,
    check,
    check_chain,
    every,
    loss_of,
    plan_of,
    weights,
)

import memory_saving_gradients as msg
from memory_saving_gradients import CheckpointPolicy, policies


def wavy(index, x):
    return x * tf.sigmoid(x) + tf.sin(x)


def regrouped(index, x):
    return tf.nn.gelu(x) * 2


def recomputed(kind, plan=None):
    return [name for name in (plan or msg.last_plan()).recomputed if kind in name]


@pytest.mark.parametrize("share", [0.75, 0.5, 0.25])
def test_a_share_bounds_the_measured_peak(share):
    check_chain(wavy, memory_budget=share, saves=1 / share)
    assert "so near the floor" not in str(msg.last_plan())


@pytest.mark.slow
@pytest.mark.alone
def test_a_tenth_bounds_the_measured_peak_or_is_said_to_be_near_the_floor():
    """At 36 layers a tenth is 1.5 tensors above the floor, and rounding has added up to three.

    At 72 it is four above. In a heap with no small gaps left, the weights' gradients split the
    activations' blocks, and on a busy CPU a rare step is then counted five above.
    """
    with pytest.warns(UserWarning, match="so near the floor.*memory_budget=0.1[0-9]+ leaves room"):
        assert "so near the floor" in str(chain_plan(wavy, memory_budget=0.1))
    ws = weights(72)
    step = lambda gradients, x: gradients(loss_of(chain(x, ws, wavy)), ws)  # noqa: E731
    check(step, memory_budget=0.1, saves=10)
    assert "so near the floor" not in str(msg.last_plan())


@pytest.mark.parametrize("share", [0.75, 0.5, 0.25])
def test_a_share_holds_where_grappler_regroups_a_gradient_formula(share):
    check_chain(regrouped, memory_budget=share, saves=1 / share)


def centred_twice(index, x):
    mean = tf.reduce_mean(x, 1, keepdims=True)
    return (x - mean) * tf.math.rsqrt(tf.reduce_mean((x - mean) * (x - mean), 1, keepdims=True))


@pytest.mark.parametrize(
    "after",
    [centred_twice, lambda index, x: tf.clip_by_value(2 * x, -1, 1)],
    ids=["repeated_ops", "constants"],
)
def test_a_share_is_of_the_peak_that_grappler_leaves(after):
    check_chain(after, memory_budget=0.5, saves=2)


def test_bytes_bound_the_measured_peak():
    _, peak = check_chain(wavy, memory_budget="16MiB")
    assert 12 * 2**20 < peak <= 16 * 2**20


def test_a_loose_budget_recomputes_only_cheap_ops():
    assert not recomputed("MatMul", chain_plan(wavy, memory_budget=0.6))
    assert recomputed("MatMul", chain_plan(wavy, memory_budget=0.2))


def test_a_budget_of_one_is_the_plain_graph():
    plan = chain_plan(memory_budget=1)
    assert (plan.recomputed, plan.peak_bytes) == ((), plan.plain_peak_bytes)


def test_a_budget_of_zero_goes_below_one_pass_by_nesting():
    _, one_pass = check_chain(wavy, checkpoints="memory")
    _, nested = check_chain(wavy, memory_budget=0)
    assert nested < one_pass - ACTIVATION


def test_below_the_floor_a_share_warns_and_bytes_fail():
    floor = chain_plan(memory_budget=0)
    with pytest.warns(UserWarning, match="floor") as caught:
        assert chain_plan(memory_budget=0.01).peak_bytes == floor.peak_bytes
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f"{floor.peak_bytes} bytes"):
        chain_plan(memory_budget="1MiB")
    assert chain_plan(memory_budget=floor.peak_bytes).peak_bytes == floor.peak_bytes


def test_where_nothing_can_be_saved_the_floor_is_the_plain_peak():
    def step(x):
        return msg.gradients(tf.reduce_sum(x), x, memory_budget=1024)

    with pytest.raises(ValueError, match="100% of the plain peak"):
        plan_of(step)


def test_a_budget_keeps_marks_and_needs_none():
    check_chain(every(7, msg.mark), memory_budget=0.5, saves=2)
    assert "layer6/Tanh:0" in msg.last_plan().checkpoints
    assert "layer6/Tanh" not in msg.last_plan().recomputed
    assert chain_plan(checkpoints="collection", memory_budget=0.5).recomputed


@pytest.mark.parametrize(
    "options",
    [{"checkpoints": "memory"}, {"checkpoints": [re.compile(r"[16]/add")]}, {"memory_budget": 0.5}],
    ids=["memory", "list", "budget"],
)
def test_saved_products_are_not_recomputed(options):
    check_chain(wavy, policy=policies.save_products, saves=1.5, **options)
    assert msg.last_plan().recomputed and not recomputed("MatMul")


def test_speed_binds_under_a_budget():
    with pytest.warns(UserWarning, match='under checkpoints="speed"'):
        assert not recomputed("MatMul", chain_plan(wavy, checkpoints="speed", memory_budget=0.1))


def test_names_match_whole_parts_and_patterns_anywhere():
    plan = chain_plan(wavy, policy=policies.by_name("layer1", re.compile("r2/")))
    assert not recomputed("layer1/", plan) and not recomputed("layer2/", plan)
    assert recomputed("layer10/", plan)


def test_must_recompute_binds_even_when_all_would_fit():
    policy = policies.by_op_type("Sigmoid", verdict=CheckpointPolicy.MUST_RECOMPUTE)
    check_chain(wavy, policy=policy, memory_budget=1, saves=1.15)
    assert len(recomputed("Sigmoid")) == len(msg.last_plan().recomputed) == 36


def test_a_preference_holds_until_the_budget_needs_it():
    policy = policies.by_op_type("Sigmoid", verdict=CheckpointPolicy.PREFER_SAVE)
    assert not recomputed("Sigmoid", chain_plan(wavy, policy=policy))
    assert not recomputed("Sigmoid", chain_plan(wavy, policy=policy, memory_budget=0.8))
    assert recomputed("Sigmoid", chain_plan(wavy, policy=policy, memory_budget=0.2))


def test_what_is_preferred_for_recomputing_goes_first():
    def late(op):
        return False if re.match(r"layer(1[2-9]|2\d)/", op.name) else None

    plan = chain_plan(policy=late, memory_budget=0.8)
    assert plan.recomputed and all(
        late(type("Op", (), {"name": n})) is False for n in plan.recomputed
    )


def test_combined_policies_let_musts_win():
    plan = chain_plan(wavy, policy=policies.combine(policies.save_nothing, policies.save_products))
    assert plan.recomputed and not recomputed("MatMul", plan)


def drop(*types):
    return policies.by_op_type(*types, verdict=CheckpointPolicy.MUST_RECOMPUTE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": lambda op: 1 / 0}, r"ZeroDivisionError.*on op 'layer0/MatMul'"),
        ({"policy": lambda op: "save"}, r"returned 'save' for op 'layer0/MatMul'"),
        ({"policy": drop("RandomUniform")}, r"layer8/dropout.*RandomUniform.*stateful"),
        ({"policy": drop("MatMul"), "checkpoints": "speed"}, r"by_op_type\('MatMul'\).*\"speed\""),
        (
            {"policy": drop("Tanh"), "checkpoints": ["layer3/Tanh"]},
            r"'Tanh'.*'layer3/Tanh:0' is a check",
        ),
        (
            {"policy": policies.combine(policies.save_products, drop("MatMul"))},
            r"save_products must save op 'layer0/MatMul', and by_op_type\('MatMul'\) must recompute",
        ),
        ({"policy": policies.save_products, "memory_budget": "4MiB"}, r"4.0 MiB.*save_products"),
    ],
)
def test_a_bad_policy_or_a_conflict_names_both_sides(options, message):
    with pytest.raises(ValueError, match=message):
        chain_plan(every(9, lambda x: tf.nn.dropout(x, 0.1)), **options)


def test_names_that_match_nothing_get_a_warning():
    with pytest.warns(UserWarning, match="'Softmax' matches no op"):
        chain_plan(policy=policies.combine(policies.by_op_type("Softmax", "Tanh")))


def test_what_is_not_a_policy_is_refused():
    with pytest.raises(TypeError, match="not callable"):
        chain_plan(policy="save_products")
    with pytest.raises(TypeError, match="separate arguments"):
        policies.by_name(["dense"])
