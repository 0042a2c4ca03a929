"""Fit the norm of one measure, or adapt it to new sites. Reference samples get held-out maps."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpuvae.cohort.splits import assign_groups_to_folds
from gpuvae.config.recipe import Recipe
from gpuvae.display import iterate_with_progress
from gpuvae.indexing import sample_evenly
from gpuvae.normative.calibration import (
    Calibration,
    compute_quantile_knots,
    estimate_voxel_std,
    transform_to_normal,
)
from gpuvae.normative.covariates import CovariateModel
from gpuvae.normative.denoiser import SpatialContext, train_denoiser
from gpuvae.normative.geometry import Geometry
from gpuvae.normative.model import (
    Ensemble,
    FoldModel,
    MeasureMaps,
    MeasureNorm,
    SiteModel,
    predict_focal_z,
    suppress_background,
)
from gpuvae.normative.regression import (
    VoxelwiseRegression,
    fit_voxelwise_regression,
    fit_weighted_ridge,
)
from gpuvae.normative.samples import Samples, to_tensor
from gpuvae.normative.scores import ScoreModel, compute_statistics
from gpuvae.normative.site_effects import (
    IntensityCorrection,
    compute_length_scales,
    equalize_site_variance,
    fit_length_exponent,
)
from gpuvae.runtime.backend import Backend

_NO_FOLD = -1  # of samples that are neither in the reference group nor related to it
_KNOT_SAMPLE_COUNT = 20


def _assign_folds(samples: Samples, recipe: Recipe) -> np.ndarray:
    """Return each sample's fold, or `_NO_FOLD` if its group has no reference sample."""
    group_ids = samples.group_ids[samples.is_reference]
    folds = assign_groups_to_folds(group_ids, max(recipe.split.folds, 2), recipe.seed)
    fold_by_group = dict(zip(group_ids, folds, strict=True))
    return np.array([fold_by_group.get(group_id, _NO_FOLD) for group_id in samples.group_ids])


def _fit_ensemble(
    context: SpatialContext,
    images: Tensor,
    plain_z: Tensor,
    samples: Samples,
    recipe: Recipe,
    backend: Backend,
) -> tuple[Ensemble, Tensor]:
    """Train a denoiser for each fold. Return the ensemble, and every sample's focal z map."""

    def get_indices(mask: np.ndarray) -> list[int]:
        return np.flatnonzero(mask).tolist()

    folds = _assign_folds(samples, recipe)
    fold_ids = np.unique(folds[samples.is_reference]).tolist()
    # Each model takes its knots from the same samples, less its own fold, so the scales agree.
    members = np.flatnonzero(samples.is_reference)
    knot_rows = sample_evenly(members[np.argsort(folds[members], stable=True)], _KNOT_SAMPLE_COUNT)
    models = []
    maps = torch.empty_like(images)
    for fold in iterate_with_progress(fold_ids, "normative model", "folds"):
        rows = get_indices(samples.is_reference & (folds != fold))
        denoiser = train_denoiser(
            context, images[rows], plain_z[rows], recipe.deviations.steps, recipe.seed, backend
        )
        model = FoldModel(context, denoiser, None, backend)
        rows = knot_rows[folds[knot_rows] != fold].tolist()
        model = replace(
            model, knots=compute_quantile_knots(model.predict_maps(images[rows], plain_z[rows]))
        )
        rows = get_indices(folds == fold)
        maps[rows] = model.predict_maps(images[rows], plain_z[rows])
        models.append(model)
    std, *held_out_stds = [
        estimate_voxel_std(
            maps[get_indices(samples.is_reference & (folds != fold))], context.geometry
        )
        for fold in (_NO_FOLD, *fold_ids)
    ]
    for fold, held_out_std in zip(fold_ids, held_out_stds, strict=True):
        maps[get_indices(folds == fold)] /= held_out_std
    # One monotone function for all samples. Held-out knots would inflate each reference outlier.
    calibration = Calibration(std, compute_quantile_knots(maps[members.tolist()]))
    for row in get_indices(folds != _NO_FOLD):
        maps[row] = transform_to_normal(maps[row], calibration.knots)
    ensemble = [(model, calibration) for model in models]
    rows = get_indices(folds == _NO_FOLD)
    maps[rows] = predict_focal_z(ensemble, images[rows], {context: plain_z[rows]})
    return ensemble, maps


def _fit_site_model(
    plain_z: Tensor,
    map_focal_z: Callable[[Tensor], tuple[Ensemble, Tensor]],
    *,
    intensity: IntensityCorrection | None,
    samples: Samples,
    covariates: CovariateModel,
    geometry: Geometry,
    prior: ScoreModel | None = None,
) -> tuple[Ensemble, SiteModel, MeasureMaps]:
    """Equalise site variances before and after `map_focal_z`, and standardise scores by site."""
    exponent = fit_length_exponent(plain_z, samples)
    frame_ranges = covariates.sites.frame_ranges[samples.site_indices]
    length_scales = compute_length_scales(samples.frame_counts, frame_ranges, exponent)
    plain_z /= to_tensor(length_scales, plain_z)
    plain_scales = equalize_site_variance(plain_z, samples, geometry)
    ensemble, focal_z = map_focal_z(plain_z)
    suppress_background(focal_z, geometry)
    focal_scales = equalize_site_variance(focal_z, samples, geometry)
    score_model, scores = ScoreModel.fit(
        compute_statistics(focal_z, plain_z, geometry), samples, prior
    )
    sites = SiteModel(intensity, plain_scales, focal_scales, exponent, score_model)
    return ensemble, sites, MeasureMaps(focal_z.cpu().numpy(), plain_z.cpu().numpy(), scores)


def fit_measure(
    images: Tensor,
    *,
    modality_index: int,
    samples: Samples,
    covariates: CovariateModel,
    geometry: Geometry,
    recipe: Recipe,
    backend: Backend,
) -> tuple[MeasureNorm, MeasureMaps]:
    """Fit a norm to the reference rows of `images` (n, n_voxels), and map every row."""
    intensity = None
    if samples.site_count > 1:
        pooled = fit_voxelwise_regression(images, covariates.penalties, samples)[0]
        targets = pooled.mean.expand(samples.site_count, -1)
        intensity = IntensityCorrection.fit(images, targets, pooled.rms_std, samples, geometry)
    if intensity:
        images = intensity.apply(images, samples.site_indices)
    regression, plain_z = fit_voxelwise_regression(images, covariates.penalties, samples)
    context = SpatialContext(geometry, regression)
    ensemble, sites, maps = _fit_site_model(
        plain_z,
        lambda z: _fit_ensemble(context, images, z, samples, recipe, backend),
        intensity=intensity,
        samples=samples,
        covariates=covariates,
        geometry=geometry,
    )
    return MeasureNorm(modality_index, ensemble, sites), maps


def adapt_measure(
    norm: MeasureNorm,
    images: Tensor,
    *,
    slope_indices: list[int],
    samples: Samples,
    covariates: CovariateModel,
) -> tuple[MeasureNorm, MeasureMaps]:
    """Replace the sites of `norm` by those of `samples`. Its networks and covariates' slopes stay.

    Args:
        norm: The saved norm.
        images: (n, n_voxels). The reference rows are the local controls.
        slope_indices: The rows of the saved slopes that belong to `covariates.covariates`.
        samples: With the design of `covariates`.
        covariates: The new sites, and the saved covariates.
    """
    geometry = norm.geometry
    # A saved norm may have a regression for each fold.
    saved = VoxelwiseRegression(
        *(
            torch.stack(parts).mean(dim=0)
            for parts in zip(*(c.regression.tensors.values() for c in norm.contexts), strict=True)
        )
    )
    indicators, covariate_columns = np.split(samples.design, [samples.site_count], axis=1)
    slopes = saved.slopes[slope_indices]
    effects = to_tensor(covariate_columns, images) @ slopes
    weights = to_tensor(samples.site_weights, images)
    targets = saved.mean + weights @ effects / weights.sum(dim=1, keepdim=True)
    intensity = IntensityCorrection.fit(images, targets, saved.rms_std, samples, geometry)
    if intensity:
        images = intensity.apply(images, samples.site_indices)
    site_means, uncertainty, residuals = fit_weighted_ridge(
        images - effects, indicators, np.zeros(samples.site_count), samples
    )
    # The error of the saved slopes is part of the variance that each site's controls show.
    uncertainty = torch.block_diag(uncertainty, slopes.new_zeros(len(slopes), len(slopes)))
    context = SpatialContext(
        geometry, replace(saved, slopes=torch.cat([site_means, slopes]), uncertainty=uncertainty)
    )
    ensemble = [(replace(fold, context=context), calibration) for fold, calibration in norm.folds]
    _, sites, maps = _fit_site_model(
        residuals.div_(saved.spread),
        lambda z: (ensemble, predict_focal_z(ensemble, images, {context: z})),
        intensity=intensity,
        samples=samples,
        covariates=covariates,
        geometry=geometry,
        prior=norm.sites.scores if norm.sites else None,
    )
    return MeasureNorm(norm.modality_index, ensemble, sites), maps
