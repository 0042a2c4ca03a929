"""The model of one measure: from images to plain z maps, focal z maps and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpuvae.display import iterate_with_progress
from gpuvae.normative.calibration import Calibration, transform_to_normal
from gpuvae.normative.denoiser import Denoiser, SpatialContext
from gpuvae.normative.geometry import Geometry
from gpuvae.normative.samples import Samples, to_tensor
from gpuvae.normative.scores import ScoreModel, compute_statistics
from gpuvae.normative.site_effects import IntensityCorrection, compute_length_scales
from gpuvae.runtime.backend import Backend

_SMOOTHING_SIGMA = 0.7  # in the geometry's unit
_CLIP_Z = 4.0
_BACKGROUND_SIGMA = 10  # in the geometry's unit
_BACKGROUND_CLIP_Z = 2  # so that a lesion causes no ring of the opposite sign
_BACKGROUND_FRACTION = 0.5
_VALUES_PER_VOXEL = 1024  # more than the denoiser holds, so that a chunk fits a core's own cache


def extract_features(
    context: SpatialContext, image: Tensor, plain_z: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one image's features (n_voxels, n_features), and its z beyond `_CLIP_Z` (n_voxels,).

    The denoiser is not trained on extreme values, so they are clipped and added to its output.
    """
    excess = F.softshrink(plain_z, _CLIP_Z)
    std = context.regression.spread
    columns = torch.arange(len(image), device=image.device)
    features = context((image - excess * std)[None], ((plain_z - excess) * std)[None], columns)
    return features.T, excess


@dataclass(frozen=True, eq=False)
class FoldModel:
    """A denoiser that was trained without one fold of the reference group.

    Attributes:
        context: `fit_norm` shares one among all folds. The difference between two
            folds' regressions can reveal an individual's image.
        knots: The quantiles of its training maps, which put all folds on one scale.
    """

    context: SpatialContext
    denoiser: Denoiser
    knots: Tensor | None
    backend: Backend

    def predict(self, features: Tensor, excess: Tensor) -> Tensor:
        """Return an uncalibrated map (n_voxels,) from the output of `extract_features`."""
        chunks = features.split(self.backend.max_values_per_pass // _VALUES_PER_VOXEL)
        with self.backend.autocast():
            perturbations = torch.cat([self.denoiser(chunk) for chunk in chunks])
        perturbations, excess = self.context.geometry.smooth_rows(
            torch.stack([perturbations, excess]), _SMOOTHING_SIGMA
        )
        return (
            perturbations
            if self.knots is None
            else transform_to_normal(perturbations, self.knots) + excess
        )

    def predict_maps(self, images: Tensor, plain_z: Tensor) -> Tensor:
        """Return uncalibrated maps of `images` and their `plain_z`, all (n, n_voxels)."""
        maps = torch.empty_like(images)
        for row, (image, z) in enumerate(zip(images, plain_z, strict=True)):
            maps[row] = self.predict(*extract_features(self.context, image, z))
        return maps


type Ensemble = Sequence[tuple[FoldModel, Calibration]]


def predict_focal_z(
    ensemble: Ensemble, images: Tensor, plain_z: Mapping[SpatialContext, Tensor]
) -> Tensor:
    """Return the folds' mean z maps (n, n_voxels), from the plain z maps of each context.

    One model of the whole reference group would outperform the folds' models, and so would make
    new participants look more typical than the reference group.
    """
    focal_z = torch.empty_like(images)
    for row in iterate_with_progress(range(len(images)), "maps", "maps") if len(images) else ():
        inputs = {c: extract_features(c, images[row], z[row]) for c, z in plain_z.items()}
        maps = torch.cat(
            [calibrate(fold.predict(*inputs[fold.context])[None]) for fold, calibrate in ensemble]
        )
        # Averaging cancels each model's noise, so the mean is rescaled to a single map's norm.
        focal_z[row] = F.normalize(maps.sum(dim=0), dim=0) * maps.norm(dim=1).mean()
    return focal_z


def suppress_background(focal_z: Tensor, geometry: Geometry) -> None:
    """Subtract part of each map's low-frequency component from `focal_z` (n, n_voxels) in place."""
    for chunk in focal_z.split(16):
        clipped = chunk.clamp(-_BACKGROUND_CLIP_Z, _BACKGROUND_CLIP_Z)
        chunk.sub_(geometry.smooth_rows(clipped, _BACKGROUND_SIGMA), alpha=_BACKGROUND_FRACTION)


@dataclass(frozen=True, eq=False)
class MeasureMaps:
    """One measure's results.

    Attributes:
        focal_z, plain_z: (n, n_voxels), on the host.
        scores: (n, 2), focal and diffuse. Without a site model, only the focal column.
    """

    focal_z: np.ndarray
    plain_z: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class SiteModel:
    """Each site's effects on one measure. Its mean image is part of the regression.

    Attributes:
        plain_scales, focal_scales: (n_sites, n_voxels): the standard deviations of the two maps.
        length_exponent: From `fit_length_exponent`.
    """

    intensity: IntensityCorrection | None
    plain_scales: Tensor
    focal_scales: Tensor
    length_exponent: float
    scores: ScoreModel


@dataclass(frozen=True, eq=False)
class MeasureNorm:
    """The norm of one measure.

    Attributes:
        folds: Each fold's denoiser and calibration.
        sites: None unless `Norm.has_site_models`.
    """

    modality_index: int
    folds: Ensemble
    sites: SiteModel | None

    @property
    def contexts(self) -> list[SpatialContext]:
        """The distinct spatial contexts of the folds' denoisers. Folds may share one."""
        return list(dict.fromkeys(fold.context for fold, _ in self.folds))

    @property
    def geometry(self) -> Geometry:
        return self.contexts[0].geometry

    def predict(self, images: Tensor, samples: Samples, frame_ranges: np.ndarray) -> MeasureMaps:
        """Compute z maps and scores of new `images` (n, n_voxels).

        `frame_ranges` (n_sites, 2) holds each site's minimum and maximum reference frame count.
        """
        sites, indices = self.sites, samples.site_indices
        if sites and sites.intensity:
            images = sites.intensity.apply(images, indices)
        design = to_tensor(samples.design, images)
        by_context = {c: c.regression.standardize(images, design) for c in self.contexts}
        if sites:
            length_scales = compute_length_scales(
                samples.frame_counts, frame_ranges[indices], sites.length_exponent
            )
            scales = sites.plain_scales[indices.tolist()] * to_tensor(length_scales, images)
            by_context = {context: z / scales for context, z in by_context.items()}
        focal_z = predict_focal_z(self.folds, images, by_context)
        if sites:
            suppress_background(focal_z, self.geometry)
            focal_z /= sites.focal_scales[indices.tolist()]
        plain_z = sum(by_context.values(), torch.zeros_like(images)) / len(by_context)
        statistics = compute_statistics(focal_z, plain_z, self.geometry)
        scores = sites.scores.compute_scores(statistics, indices) if sites else statistics[:, :1]
        return MeasureMaps(focal_z.cpu().numpy(), plain_z.cpu().numpy(), scores)
