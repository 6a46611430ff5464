"""Compares all that a program does: its values, its errors and what it writes."""

import os

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, Phase, seed, settings
from support import assert_same


def examples(share, quick=3):
    """Runs a property test on its share of PROPERTY_EXAMPLES, or without --slow on `quick` ones.

    Pinned examples are not among the quick ones. The others are the same in every run, unless
    PROPERTY_SEED names others.
    """
    total = os.environ.get("PROPERTY_EXAMPLES") or 60 * ("SLOW_TESTS" in os.environ)
    chosen = settings(
        max_examples=max(round(share * int(total)), quick),
        database=None,
        deadline=None,
        # Each try traces a graph, so shrinking would take minutes.
        phases=[Phase.explicit, Phase.generate] if int(total) else [Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(seed(int(os.environ.get("PROPERTY_SEED", 0)))(test))


def outcome_of(run, variables=()):
    """The kind of its error or None, its results, and then the variables' values."""
    try:
        error, results = None, run()
    except Exception as raised:
        # AutoGraph and Keras raise subclasses of their own.
        kinds = (kind for kind in type(raised).__mro__ if "autograph" not in kind.__module__)
        error, results = (next(kinds).__name__, str(raised)[-2000:]), []
    return error, results, [np.array(variable.numpy()) for variable in variables]


def assert_alike(ours, stock, tolerance=1e-4):
    """Of two outcomes. The same entries are finite, and those agree."""
    assert (ours[0] or [None])[0] == (stock[0] or [None])[0], (ours[0], stock[0])
    for own, plain in zip(ours[1:], stock[1:], strict=True):
        own, plain = (list(map(_dense, tf.nest.flatten(side))) for side in (own, plain))
        assert [a.shape for a in own] == [a.shape for a in plain]
        for a, b in zip(own, plain, strict=True):
            np.testing.assert_array_equal(np.isfinite(a), np.isfinite(b))
        assert_same(*([np.where(np.isfinite(a), a, 0) for a in s] for s in (own, plain)), tolerance)


def _dense(value):
    return np.zeros(0) if value is None else np.asarray(tf.convert_to_tensor(value), float)
