"""The fluctuation view: each stored frame, cleaned and z-scored over time."""

import numpy as np
import torch
from torch import Tensor

from gpuvae.config.components import VIEW_TRAITS
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.basic import TimeMeanExtractor, TimeStepsExtractor
from gpuvae.feature_extractors.tangent import TangentExtractor, iterate_covariances
from gpuvae.store.store import Store
from gpuvae.views.base import Decode, Measure, View, ViewSpec


def _linearize_decoder(latents: ViewLatents, decode: Decode) -> Tensor:
    """Return the decoder's Jacobian (latent_dim, n_voxels), by central differences of one SD."""
    rows = torch.from_dlpack(latents.rows)
    centre = rows.mean(dim=0)
    std = rows.std(dim=0).clamp(min=1e-12)
    difference = decode(centre + std.diag()) - decode(centre - std.diag())
    return difference / (2 * std[:, None])


def compute_voxel_variances(covariances: Tensor, jacobian: Tensor) -> Tensor:
    """Return the diagonal of `jacobian.T @ covariance @ jacobian` per covariance: (n, n_voxels)."""
    variances = jacobian.new_empty(len(covariances), jacobian.shape[1])
    for variance, covariance in zip(variances, covariances, strict=True):
        variance.copy_(torch.linalg.vecdot(covariance @ jacobian, jacobian, dim=0))
    return variances


def _compute_covariances(latents: ViewLatents, jacobian: Tensor) -> Tensor:
    """Return each scan's latent covariance, with the dtype and device of `jacobian`."""
    covariances = jacobian.new_empty(len(latents.spans), len(jacobian), len(jacobian))
    for scan_indices, chunk in iterate_covariances(latents.rows, latents.spans):
        covariances[torch.from_numpy(scan_indices)] = torch.from_dlpack(chunk).to(covariances)
    return covariances


def _compute_variance_maps(latents: ViewLatents, decode: Decode) -> Tensor:
    """Return each scan's decoded temporal variance at each voxel (n_scans, n_voxels)."""
    jacobian = _linearize_decoder(latents, decode)
    return compute_voxel_variances(_compute_covariances(latents, jacobian), jacobian)


def _compute_connectivity_maps(latents: ViewLatents, decode: Decode) -> Tensor:
    """Return each voxel's mean decoded covariance with all voxels (n_scans, n_voxels)."""
    jacobian = _linearize_decoder(latents, decode)
    return _compute_covariances(latents, jacobian) @ jacobian.mean(dim=1) @ jacobian


def _to_scan_units(frames: np.ndarray, store: Store, scan_index: int) -> np.ndarray:
    """Convert z-scored `frames` back to the scan's native intensities."""
    row = store.scans[scan_index].row
    return np.asarray(store.means[row] + store.deviations[row] * frames)


FLUCTUATION = ViewSpec(
    traits=VIEW_TRAITS["fluctuation"],
    columns=("frames",),
    build_view=lambda space, recipe, modality: View(),
    feature_extractors={
        "summary": TangentExtractor,
        "time_mean": TimeMeanExtractor,
        "steps": TimeStepsExtractor,
        "series": TimeStepsExtractor,
    },
    measures=(
        Measure("variance", "proportion of voxel variance", _compute_variance_maps),
        Measure("connectivity", "mean correlation", _compute_connectivity_maps),
    ),
    unit="z score",
    to_scan_units=_to_scan_units,
    is_signed=True,
    is_fitted=False,
)
