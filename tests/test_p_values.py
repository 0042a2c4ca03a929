"""The formatting of p-values."""

import math

import pandas as pd
import pytest

from gpuvae.evaluation.p_values import describe_p_value
from gpuvae.reporting.html import format_table


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.0312,), "p = 0.031"),
        ((0.5,), "p = 0.50"),
        ((0.0504,), "p = 0.0504"),
        ((0.00031,), "p = 0.00031"),
        ((1e-12,), "p < 0.0001"),
        ((0.0,), "p < 0.0001"),
        ((1 / 1001, 1000), "p ≤ 0.001"),
        ((2 / 1001, 1000), "p = 0.0020"),
        ((3 / 1001, 1000, 3), "p ≤ 0.003"),
        ((1 / 70, 69), "p ≤ 0.015"),  # an upper bound is rounded up
        ((1 / 20, 19), "p ≤ 0.05"),
        ((1.0, 1, 3), "p = 1.0"),
        ((math.nan, 100), "p = n/a"),
    ],
)
def test_p_value_is_never_zero_and_a_permutation_floor_is_an_upper_bound(arguments, expected):
    assert describe_p_value(*arguments) == expected


def test_table_formats_only_p_value_columns_as_p_values():
    table = format_table(pd.DataFrame({"p_value": [1e-9], "percent": [1e-9]}))
    assert table["rows"] == [["< 0.0001", "0.000"]]
