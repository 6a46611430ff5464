"""The records, against TensorFlow's registry and against what its kernels do."""

import numpy as np
import tensorflow as tf

from memory_saving_gradients._ops import RECORDS, traits
from memory_saving_gradients._tensorflow import graphs

# The runtime and XLA register these, and `tf.raw_ops` lacks them.
UNLISTED = {"HostConst", "XlaAllReduce", "XlaEinsum", "XlaReduceScatter"}
# Those of older graphs, of v1 loops, or for debugging.
UNTRIED = ("Batch", "CheckPinned", "Debug", "Exit", "NextIteration", "Serialize")


def takes_only_like_tensors(definition):
    """Whether it has one result, up to three operands of one type, and nothing to set."""
    operands = definition.input_arg
    return (
        not definition.is_stateful
        and len(definition.output_arg) == 1
        and 1 <= len(operands) <= 3
        and all(attribute.type == "type" for attribute in definition.attr)
        and all(o.type_attr == operands[0].type_attr != "" and not o.number_attr for o in operands)
        and not any(operand.is_ref for operand in operands)
    )


def acts_elementwise(name):
    """Whether shuffling the operands' entries only shuffles the result. None if it cannot be run."""
    rng, names = np.random.default_rng(0), [o.name for o in graphs.op_definition(name).input_arg]
    order = rng.permutation(9)
    for dtype, scale in ("f4", 1), ("c8", 1 + 2j), ("i4", 9):
        given = [(scale * rng.uniform(0.2, 0.9, 9)).astype(dtype) for _ in names]

        def run(shuffle, given=given):
            operands = (tf.constant(operand[shuffle].reshape(3, 3)) for operand in given)
            return getattr(tf.raw_ops, name)(**dict(zip(names, operands, strict=True))).numpy()

        try:
            plain, shuffled = run(slice(None)), run(order)
        except (tf.errors.OpError, TypeError):
            continue
        return plain.shape == (3, 3) and np.allclose(
            plain.ravel()[order], shuffled.ravel(), equal_nan=True
        )
    return None


def test_the_ops_that_act_elementwise_are_those_that_are_recorded_so():
    names = (name for name in dir(tf.raw_ops) if name[0].isupper() and not name.startswith(UNTRIED))
    found = {
        name: acts_elementwise(name)
        for name in names
        if takes_only_like_tensors(graphs.op_definition(name))
    }
    assert found["Erfinv"] and found["RGBToHSV"] is False
    assert [name for name, acts in found.items() if acts and name not in traits.ELEMENTWISE] == []
    assert [name for name in traits.ELEMENTWISE if found.get(name) is False] == []


def test_every_record_is_of_a_real_op():
    assert {name for name in RECORDS if not hasattr(tf.raw_ops, name)} <= UNLISTED


def test_an_op_with_windows_also_has_labels():
    """A loop takes only ops with labels, so the windows would be dead."""
    assert [name for name, record in RECORDS.items() if record.windows and not record.labels] == []
