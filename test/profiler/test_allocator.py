import pytest
from allocator import fill_holes, untouched, working_memory

from benchmarks.measure import MIB, peak_of


@pytest.mark.parametrize("gaps", [[7], [11], [11, 9, 9, 7, 30]], ids=str)
def test_gaps_left_by_other_tests_are_not_counted(gaps):
    def step():
        untouched(6 * MIB)

    _fillers = fill_holes()
    buffers = [untouched(size * MIB) for gap in gaps for size in (gap, 40)]
    del buffers[::2]
    assert peak_of(step) >= min(gaps) * MIB
    assert working_memory(step) == pytest.approx(6 * MIB, abs=2**14)
