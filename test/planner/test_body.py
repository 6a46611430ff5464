"""A body goes through the step's simulator."""

import pytest

from memory_saving_gradients._planner.body import Body


def forked(is_serial=False, is_queued=False, is_awaited=False):
    """Two kernels with 30 bytes of scratch each read one tensor of 4."""
    body = Body(is_serial, is_queued)
    body.add((), {"x": 4})
    body.add(["x"], {"a": 1}, scratch=30)
    body.add(["x"], {"b": 1}, scratch=30, after="a" if is_awaited else None)
    body.add(["a", "b"], {})
    return body


@pytest.mark.parametrize(
    ("options", "peak"),
    [({}, 66), ({"is_awaited": True}, 36), ({"is_serial": True}, 36), ({"is_queued": True}, 36)],
)
def test_kernels_overlap_only_on_a_cpu_and_where_neither_waits(options, peak):
    assert forked(**options).peak() == peak


def test_one_more_op_may_lag_on_a_gpu_too():
    assert forked(is_queued=True).peak(more_lagging=1) == 66


def test_a_chain_holds_one_buffer_through_views_and_ops_in_place():
    body = Body(is_serial=False, is_queued=False)
    body.add(["a weight"], {"x": 8})
    body.view("flat", "x")
    body.add(["flat"], {"y": 8}, in_place=True)
    body.add(["y"], {"loss": 1})
    assert body.peak(more_lagging=1) == 9


def test_a_gpu_makes_a_late_broadcast_at_the_start():
    def peak(is_queued):
        body = Body(is_serial=not is_queued, is_queued=is_queued)
        body.add((), {"x": 1})
        body.add(["x"], {"y": 1}, scratch=20)
        body.add((), {"mask": 10})
        body.add(["y", "mask"], {})
        return body.peak()

    assert (peak(False), peak(True)) == (22, 32)
