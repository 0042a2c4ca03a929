"""Format p-values for reports, figures and the terminal."""

import math

from gpuvae.evaluation.permutation_tests import ALPHA

_MIN_SHOWN_P = 1e-4  # a parametric test's assumptions do not support smaller values
_FLOOR_TOLERANCE = 1e-3  # relative, for values that were saved as float32 or as text


def _round_up(value: float) -> float:
    """Round a positive `value` up to two significant digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / step - 1e-6) * step


def format_p_value(p_value: float, permutation_count: int = 0, test_count: int = 1) -> str:
    """Format `p_value` for a table cell: "0.031", "≤ 0.001", "< 0.0001" or "n/a".

    Args:
        p_value: The p-value, or NaN.
        permutation_count: The permutations behind it, or 0 for a parametric test. The smallest
            value that they can give is an upper bound, and is written with "≤".
        test_count: The factor by which a Bonferroni or Holm correction raised that floor.
    """
    if math.isnan(p_value):
        return "n/a"
    floor = test_count / (1 + permutation_count)
    if permutation_count and floor < 1 and p_value <= floor * (1 + _FLOOR_TOLERANCE):
        return "≤ " + f"{_round_up(floor):.10f}".rstrip("0").rstrip(".")
    if p_value < _MIN_SHOWN_P:
        return f"< {_MIN_SHOWN_P:g}"
    # Rounding must not make a non-significant value look significant.
    digits = next((n for n in range(2, 6) if float(f"{p_value:.{n}g}") > ALPHA), 2)
    return f"{p_value:#.{digits if p_value > ALPHA else 2}g}"


def describe_p_value(p_value: float, permutation_count: int = 0, test_count: int = 1) -> str:
    """Format `p_value` for a sentence, as "p = 0.031" or "p ≤ 0.001". See `format_p_value`."""
    text = format_p_value(p_value, permutation_count, test_count)
    return f"p {text}" if text[0] in "≤<" else f"p = {text}"
