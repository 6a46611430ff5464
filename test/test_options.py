import numpy as np
import pytest

from memory_saving_gradients._options import Budget, parse_budget


@pytest.mark.parametrize(
    ("typed", "amount"),
    [(0, 0), (1, 1), (0.5, 0.5), ("0.5", 0.5), (" 50 %", 0.5), (np.float32(0.25), 0.25)],
)
def test_shares_are_understood(typed, amount):
    assert parse_budget(typed) == Budget(amount, is_share=True)


@pytest.mark.parametrize(
    ("typed", "amount"),
    [
        ("6 gb", 6e9),
        ("6G", 6e9),
        ("1.5GiB", 1.5 * 2**30),
        (6e9, 6e9),
        ("6e9", 6e9),
        (1024, 1024),
        ("512Mi", 2**29),
        ("2048 B", 2048),
        (np.int64(4096), 4096),
    ],
)
def test_bytes_are_understood(typed, amount):
    assert parse_budget(typed) == Budget(amount, is_share=False)


@pytest.mark.parametrize(
    "typed",
    [
        -1,
        float("nan"),
        float("inf"),
        True,
        False,
        1.5,
        50,
        "150%",
        "1B",
        "6 gigs",
        "",
        "1,5GB",
        [1],
    ],
)
def test_other_budgets_get_the_accepted_forms(typed):
    with pytest.raises(ValueError, match=r'0 to 1 or as "50%".*1024 up or as "6GiB"'):
        parse_budget(typed)
