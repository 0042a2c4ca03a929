"""Detection of numeric missing-value codes, without false positives on signed scales."""

import numpy as np
import pytest

from gpuvae.cohort.numeric_parsing import require_no_missing_codes
from gpuvae.errors import CohortError


@pytest.mark.parametrize(
    ("measurements", "codes"),
    [
        (range(8), [-3]),
        (range(8), [-3, -1]),
        (range(25), [-10, -3, -1]),
        ([0, 1], [-3, -1]),
        ([1, 2, 3], [-818, -121]),
        ([0, 10, 15, 30, 60, 120], [-3, -1]),
        (range(4, 30), [-3, -2, -1]),
        ([0, 0.5, 1, 2, 3], [-1]),
        (range(18, 31), [-4, -1]),
        ([1, 2], [-4]),
        ([1, 2, 3], [-1]),
        ([0, 5, 12, 20, 30], [-9]),
        ([5120.5, 6233.1, 7015.9], [-4]),
        (range(1, 11), [555, 777, 999]),
    ],
)
def test_missing_codes_among_measurements_are_rejected(measurements, codes):
    with pytest.raises(CohortError, match=f"holds {','.join(map(str, codes))}, which"):
        require_no_missing_codes("score", np.array([*measurements, *codes] * 2, dtype=float))


@pytest.mark.parametrize(
    "values",
    [
        [-1, 1],
        [-1, 0, 1],
        range(-3, 4),
        range(-2, 15),
        [-3, -1, 1, 3],
        [-10, -5, 0, 5, 10, 15],
        [-6, -3, -1, 0, 2, 3, 5, 9],
        [-100, 60, 80, 100],
        [-84, -5, 40, 73, 100],
        [-3, -0.4, 0.2, 1.7, 2.5],
        [-9, -7, -5, -4, -1, *range(20)],
    ],
    ids=str,
)
def test_signed_scales_are_accepted(values):
    require_no_missing_codes("score", np.array(values, dtype=float))


@pytest.mark.parametrize("name", ["2443-2.0", "f.2443.2.0", "p2443_i2", "diabetes_f2443_2_0"])
def test_minus_one_in_a_biobank_field_is_a_missing_code(name):
    with pytest.raises(CohortError, match="holds -1, which"):
        require_no_missing_codes(name, np.array([0.0, 1, -1, 0]))


def test_difference_column_accepts_a_few_negative_values():
    require_no_missing_codes("MMSE change", np.array([-4, -1, *range(9)], dtype=float))
