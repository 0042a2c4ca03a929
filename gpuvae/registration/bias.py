"""Correct the smooth multiplicative bias field of brains that are aligned to a template."""

import numpy as np
import torch
from torch import Tensor

from gpuvae.registration.volumes import (
    apply_axis_matrices,
    build_polynomial_basis,
    list_exponents,
    solve_weighted_least_squares,
    to_tensor,
)

_DEGREE = 3
_INITIAL_STEP_COUNT = 3
_MIXTURE_STEP_COUNT = 12
_MIN_LOG_STD = 0.04
_OUTLIER_DENSITY = 0.15  # of log intensities: fluid, lesions, vessels and fat
_MAX_LOG_BIAS = 1.5  # bounds the polynomial outside the brain


def fit_bias_fields(values: Tensor, points: Tensor, template: Tensor) -> Tensor:
    """Fit each scan's log bias field as a polynomial, so that white matter becomes 1.

    A robust regression on the template starts expectation maximisation for a mixture of grey
    matter, white matter and outliers (Van Leemput et al., 1999).

    Args:
        values: (n_scans, n) intensities in the template's brain.
        points: (n, 3) their positions, from -1 to 1 across the grid.
        template: (n,) the template's intensities, with white matter near 1.

    Returns:
        (n_scans, n_terms) coefficients for `evaluate_bias_fields`.
    """
    basis = build_polynomial_basis(points, _DEGREE)
    level = values.mean(dim=1, keepdim=True).clamp(min=1e-12)
    is_tissue = values > 0.2 * level
    logs = (values / level).clamp(min=0.2).log()
    log_ratios = logs - template.clamp(min=0.1).log()
    prior = is_tissue * torch.sigmoid((template - 0.88) / 0.04)
    weights = prior
    for _ in range(_INITIAL_STEP_COUNT):
        coefficients = solve_weighted_least_squares(basis, log_ratios, weights)
        weights = prior * torch.sigmoid((log_ratios - coefficients @ basis + 0.1) / 0.05)
    # Axis 1 is the class: grey matter, then white matter.
    is_white = torch.sigmoid((template - 0.88) / 0.08).clamp(0.1, 0.9)
    class_priors = torch.stack([1 - is_white, is_white])
    means, stds = (
        to_tensor([[[grey], [white]]], values) for grey, white in ((-0.35, 0), (0.2, 0.08))
    )
    for _ in range(_MIXTURE_STEP_COUNT):
        corrected = (logs - coefficients @ basis)[:, None]
        exponents = ((corrected - means) / stds).square().clamp(max=60) / -2
        densities = class_priors * exponents.exp() / (stds * np.sqrt(2 * np.pi))
        posteriors = (
            is_tissue[:, None] * densities / (densities.sum(1, keepdim=True) + _OUTLIER_DENSITY)
        )
        counts = posteriors.sum(dim=2, keepdim=True) + 1e-6
        means = (posteriors * corrected).sum(dim=2, keepdim=True) / counts
        variances = (posteriors * (corrected - means).square()).sum(dim=2, keepdim=True) / counts
        stds = variances.sqrt().clamp(min=_MIN_LOG_STD)
        means = means - means[:, 1:]
        precisions = posteriors / stds.square()
        weights = precisions.sum(dim=1)
        expected = (precisions * means).sum(dim=1) / weights.clamp(min=1e-12)
        coefficients = solve_weighted_least_squares(basis, logs - expected, weights)
    coefficients[:, :1] += level.log()
    return coefficients


def evaluate_bias_fields(coefficients: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return (n_scans, *shape): the fields of `fit_bias_fields`, on a grid from -1 to 1."""
    cube = coefficients.new_zeros(len(coefficients), *[_DEGREE + 1] * 3)
    x, y, z = zip(*list_exponents(_DEGREE)[1:], strict=True)
    cube[:, x, y, z] = coefficients[:, 1:]
    powers = [
        to_tensor(np.vander(np.linspace(-1, 1, size), _DEGREE + 1, increasing=True), cube)
        for size in shape
    ]
    logs = apply_axis_matrices(cube, powers).clamp(-_MAX_LOG_BIAS, _MAX_LOG_BIAS)
    return (logs + coefficients[:, 0, None, None, None]).exp()
