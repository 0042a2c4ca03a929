"""Voxelwise statistics, adjusted for confounds: difference maps and patterns.

A pattern is each voxel's covariance with the predictions (Haufe et al.). A probe's weights are not
mapped, because they also cancel noise, so a large weight need not indicate signal.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.linalg import block_diag
from torch import Tensor

from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.out_of_fold import FoldPredictions
from gpuvae.evaluation.permutation_tests import PermutationScheme, is_testable
from gpuvae.evaluation.study import Study
from gpuvae.residuals import residualize
from gpuvae.runtime.arrays import Array, to_host

_VOXEL_CHUNK_SIZE = 8192
_VARIANCE_PRIOR_SAMPLES = 30  # the effective n at which voxel and pooled variances weigh equally


@dataclass(frozen=True, eq=False)
class Contrast:
    """One encoded column of a target, residualised on its confounds, with its permutations."""

    basis: np.ndarray  # (n_samples, rank) of the confounds
    permuted: np.ndarray  # (1 + count, n_samples); row 0 is the observed one
    step: float  # the change in the target that a map represents

    @classmethod
    def build_all(cls, scheme: PermutationScheme, count: int) -> list["Contrast"]:
        """Build the contrasts with `count` permutations: one, or one-vs-rest if multiclass."""
        scheme = replace(scheme, blocks=np.zeros_like(scheme.blocks))  # maps do not use folds
        columns = residualize(scheme.draw_labellings(count), scheme.basis) * is_testable(scheme)
        step = 1 if scheme.n_classes else 2 * scheme.values.std()
        return [cls(scheme.basis, column, step) for column in columns.T]

    @property
    def weights(self) -> np.ndarray:
        """(n_samples,): least-squares weights that combine sample maps into the difference."""
        observed = self.permuted[0]
        return np.asarray(self.step * observed / max(observed @ observed, 1e-300))

    @property
    def high_low_weights(self) -> np.ndarray:
        """(2, n_samples): weights that give the fitted means at the high end and the low end."""
        return np.asarray(1 / len(self.basis) + np.outer([0.5, -0.5], self.weights))


@dataclass(frozen=True, eq=False)
class DifferenceMap:
    """A contrast's voxelwise effect sizes and test statistics, with the null maxima."""

    values: np.ndarray  # (n_voxels,)
    statistic: np.ndarray  # (n_voxels,), unsigned
    max_statistics: np.ndarray  # (1 + count,): the maximum over voxels in each permutation


def _compute_voxel_residuals(chunk: Tensor, basis: Tensor) -> Tensor:
    """Regress the mean and `basis` (n_samples, rank) out of `chunk` (n_samples, n_voxels)."""
    residuals: Tensor = residualize(chunk - chunk.mean(dim=0), basis)
    # A constant voxel's residuals are only rounding error.
    return residuals * (residuals.square().mean(dim=0).sqrt() > 1e-5 * chunk.abs().amax(dim=0))


def _compute_mean_square(residuals: Tensor) -> Tensor:
    return residuals.square().mean(dim=0).clamp(min=1e-30)


def compute_difference_map(maps: Tensor, contrast: Contrast) -> DifferenceMap:
    """Estimate `contrast` at each voxel of `maps` (n_samples, n_voxels), with its permutations.

    The statistic is divided by a heteroscedasticity-robust standard error, which keeps the test
    valid for groups of unequal variance. Few samples estimate a voxel's variance poorly, so it is
    shrunk towards an estimate from each sample's noise level over the whole map.
    """
    basis, permuted, weights = (
        torch.from_numpy(np.ascontiguousarray(array)).to(maps)
        for array in (contrast.basis, contrast.permuted, contrast.weights)
    )
    chunks = maps.split(_VOXEL_CHUNK_SIZE, dim=1)
    sample_noise = maps.new_zeros(len(maps))
    for chunk in chunks:
        residuals = _compute_voxel_residuals(chunk, basis)
        sample_noise += (residuals.square() / _compute_mean_square(residuals)).sum(dim=1)
    squares = permuted.square()
    pooled_variance = squares @ (sample_noise / sample_noise.mean().clamp(min=1e-30))
    # The number of equally weighted samples that would give the same precision.
    effective_count = squares[0].sum() ** 2 / squares[0].square().sum().clamp(min=1e-30)
    voxel_weight = effective_count / (effective_count + _VARIANCE_PRIOR_SAMPLES)
    values = []
    statistics = []
    max_statistics = maps.new_zeros(len(permuted))
    for chunk in chunks:
        residuals = _compute_voxel_residuals(chunk, basis)
        variance = (pooled_variance[:, None] * _compute_mean_square(residuals)).lerp(
            squares @ residuals.square(), voxel_weight
        )
        chunk_statistics = (permuted @ residuals).abs() / variance.sqrt().clamp(min=1e-30)
        max_statistics = max_statistics.maximum(chunk_statistics.amax(dim=1))
        values.append(weights @ residuals)
        statistics.append(chunk_statistics[0].clone())
    tensors = (torch.cat(values), torch.cat(statistics), max_statistics)
    return DifferenceMap(*(tensor.cpu().numpy() for tensor in tensors))


def compute_corrected_p_values(differences: list[DifferenceMap]) -> list[np.ndarray]:
    """Return each map's voxelwise p-values, FWE-corrected over all maps by the max statistic."""
    max_statistics = np.sort(
        np.max([difference.max_statistics for difference in differences], axis=0)
    )
    counts_below = (
        np.searchsorted(max_statistics, difference.statistic * (1 - 1e-5))
        for difference in differences
    )
    return [1 - count / len(max_statistics) for count in counts_below]


@dataclass(frozen=True, eq=False)
class ActivationPattern:
    """Each voxel's slope on the predictions, and its stability across folds."""

    slopes: DifferenceMap
    agreement: np.ndarray  # (n_voxels,): the fraction of folds whose slope has the same sign
    correlation: float | None  # the mean over pairs of folds' maps
    is_symmetric: bool = False  # the predictions are invariant to left-right mirroring


def _centre_in_folds(parts: Sequence[Array], fold_indices: np.ndarray) -> np.ndarray:
    """Concatenate the folds' predictions as (k, n), and subtract each fold's mean."""
    table = pd.DataFrame(np.concatenate([to_host(part) for part in parts]), dtype=float)
    return np.asarray((table - table.groupby(fold_indices).transform("mean")).to_numpy().T)


def _estimate_pattern(
    maps: Tensor, contrast: Contrast, fold_indices: np.ndarray
) -> ActivationPattern:
    """Estimate the slopes of `maps` (n, n_voxels) on `contrast`, and compare them across folds."""
    slopes = compute_difference_map(maps, contrast)
    weights = (fold_indices == np.unique(fold_indices)[:, None]) * contrast.weights
    weights = np.ascontiguousarray(residualize(weights.T, contrast.basis).T)
    by_fold = (torch.from_numpy(weights).to(maps) @ maps).cpu().numpy()
    agreement = (by_fold * slopes.values > 0).mean(axis=0)
    if len(by_fold) < 2 or not by_fold.std(axis=1).all():
        return ActivationPattern(slopes, agreement, None)
    pairs = np.corrcoef(by_fold)[np.triu_indices(len(by_fold), 1)]
    return ActivationPattern(slopes, agreement, float(pairs.mean()))


@dataclass(frozen=True, eq=False)
class PredictionContrast:
    """One column of a target's out-of-fold predictions, as a contrast for a pattern map."""

    rows: list[int]  # indices into the target's samples
    fold_indices: np.ndarray
    contrast: Contrast
    # With mirrored features: the contrasts of the symmetric and antisymmetric components.
    mirror_contrasts: tuple[Contrast, Contrast] | None = None

    @classmethod
    def build_all(
        cls, study: Study, target: Variable, fold_predictions: Sequence[FoldPredictions], count: int
    ) -> list["PredictionContrast"]:
        """Build a contrast with `count` permutations for each column of the predictions."""
        ids = [sample_id for fold in fold_predictions for sample_id in fold.people]
        fold_indices = np.array([fold.fold for fold in fold_predictions for _ in fold.people])

        def build_contrast(values: np.ndarray) -> Contrast:
            confounds = study.get_confounds(target)
            scheme = PermutationScheme(
                tuple(ids),
                values,
                0,
                confounds,
                study.get_groups(ids),
                0 * fold_indices,
                study.recipe.seed,
            )
            return Contrast.build_all(scheme, count)[0]

        columns = _centre_in_folds(
            [fold.predicted[:, 0] for fold in fold_predictions], fold_indices
        )
        contrasts = [
            cls(target.get_indices(ids), fold_indices, build_contrast(column)) for column in columns
        ]
        parts = [fold.antisymmetric for fold in fold_predictions if fold.antisymmetric is not None]
        if len(parts) < len(fold_predictions):
            return contrasts
        triples = zip(contrasts, columns, _centre_in_folds(parts, fold_indices), strict=True)
        return [
            replace(
                contrast, mirror_contrasts=(build_contrast(column - part), build_contrast(part))
            )
            for contrast, column, part in triples
        ]

    def estimate_pattern(
        self, maps: Tensor, mirror_columns: np.ndarray | None = None
    ) -> ActivationPattern:
        """Estimate each voxel's slope on the predictions.

        With mirrored features, the slope is over both the images and their mirror images, so it is
        lateralised only to the extent that the predictions are. The images' symmetric and
        antisymmetric components are each regressed on the same component of the predictions.

        Args:
            maps: (n_samples, n_voxels), for all the target's samples.
            mirror_columns: (n_voxels,): the index of each voxel's left-right mirror, for 3D images.
        """
        maps = maps[self.rows]
        if mirror_columns is None or self.mirror_contrasts is None:
            return _estimate_pattern(maps, self.contrast, self.fold_indices)
        symmetric, antisymmetric = self.mirror_contrasts
        mirror_indices = torch.as_tensor(mirror_columns, dtype=torch.long, device=maps.device)
        symmetric_maps = maps[:, mirror_indices].add_(maps).div_(2)
        if not antisymmetric.permuted.any():
            pattern = _estimate_pattern(symmetric_maps, symmetric, self.fold_indices)
            return replace(pattern, is_symmetric=True)
        stacked = Contrast(
            block_diag(symmetric.basis, antisymmetric.basis),
            np.hstack([symmetric.permuted, antisymmetric.permuted]),
            self.contrast.step,
        )
        maps = torch.cat([symmetric_maps, maps.sub_(symmetric_maps)])
        return _estimate_pattern(maps, stacked, np.tile(self.fold_indices, 2))
