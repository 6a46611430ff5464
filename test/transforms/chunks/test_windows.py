"""Each window against the whole op, forward and backward, at random kernels, strides and sizes.

Tiles have one to four rows, and so are mostly smaller than their halos. PROPERTY_EXAMPLES sets how
many times each case is drawn.
"""

import os
from dataclasses import replace

import pytest
import tensorflow as tf
from support import as_on_a_gpu
from window_cases import CASES, ONLY_COMPILED, check

from memory_saving_gradients._ops import RECORDS

DRAWS = int(os.environ.get("PROPERTY_EXAMPLES", 2))


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("name", CASES)
def test_a_tiled_op_gives_what_the_whole_one_does(name, seed):
    assert not set(CASES[name][1]) - check(name, seed, bool(seed % 2), name in ONLY_COMPILED)


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, seed) for name in CASES for seed in range(2) if CASES[name][3]]
    if "PROPERTY_EXAMPLES" in os.environ
    else [("pooling", 0), ("transposed", 1), ("strided", 1), ("normalised", 0)],
)
def test_under_xla_too(name, seed):
    assert not set(CASES[name][1]) - check(name, seed, bool(seed % 2), jit_compile=True)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [name for name in CASES if name not in ONLY_COMPILED])
def test_as_a_gpu_builds_them_too(name):
    """There a crop is a copy, a mask is a select, and a convolution's gradients are stock's."""
    with as_on_a_gpu():
        for seed in range(DRAWS, 2 * DRAWS) if "PROPERTY_EXAMPLES" in os.environ else [len(name)]:
            assert not set(CASES[name][1]) - check(name, seed, bool(seed % 2))


def changed(**changes):
    return lambda window: replace(window, **changes)


def shifted(window):
    """To the next dimension, at the first place that has the axis."""
    at = next(at for at, dim in enumerate(window.dims) if dim is not None)
    return replace(window, dims=(*window.dims[:at], window.dims[at] + 1, *window.dims[at + 1 :]))


def in_reverse(window):
    """The first part is taken for the whole."""
    return replace(
        window, whole=next(at for at, d in enumerate(window.dims) if d and at != window.whole)
    )


# For each rule: one of its op types, a way to break its windows, and a case that must then fail.
BREAKS = [
    ("Conv2DBackpropInput", changed(extent=1), "transposed"),
    ("AvgPool3DGrad", changed(extent=1, before=0), "pooling_a_volume"),
    ("ResizeBilinearGrad", changed(before=0, extent=1), "bilinear"),
    ("DepthToSpace", changed(stride=1), "shuffled"),
    ("SpaceToBatchND", changed(stride=1), "dilated_in_blocks"),
    ("MirrorPadGrad", changed(entries=((1, 0),)), "mirrored_edges"),
    ("Slice", changed(entries=()), "cropped"),
    ("SplitV", in_reverse, "joined_and_split"),
    ("StridedSlice", changed(entries=(), stride=1), "strided"),
    ("GatherV2", shifted, "gathered"),
]


@pytest.mark.parametrize(("kind", "spoil", "name"), BREAKS, ids=[row[0] for row in BREAKS])
def test_a_wrong_window_is_found_out(monkeypatch, kind, spoil, name):
    record = RECORDS[kind]
    broken = replace(record, windows=lambda *args: [*map(spoil, record.windows(*args))])
    monkeypatch.setitem(RECORDS, kind, broken)
    with pytest.raises((AssertionError, UserWarning, tf.errors.InvalidArgumentError)):
        for seed in range(4):
            assert not set(CASES[name][1]) - check(name, seed, is_open=False)


def test_every_rule_is_broken_once():
    rules = {record.windows for record in RECORDS.values()} - {None}
    assert {RECORDS[kind].windows for kind, *_ in BREAKS} == rules
