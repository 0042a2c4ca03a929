"""Estimate a T1 scan's position and size as the training scans' own registration would.

Atrophy moves a brain's outline as shrinking does, so least squares confuses size with age. This
estimator is generalised least squares, which discounts the ways in which the training scans vary.
"""

from dataclasses import dataclass

import nibabel as nib
import numpy as np

from gpuvae.store.contract.alignment import AFFINE_PARAMETER_COUNT

_RIDGE = 0.1  # of the mean squared norm of the training residuals
_RESIDUAL_LIMIT = 0.7  # of the mean intensity
_FOLD_COUNT = 5
_MIN_SCANS = 10
_DEFAULT_STD = 0.15  # voxels, as in affinely registered T1 scans at 3 mm
_MIN_STD = 0.04
_SCALING_INDICES = [1, 6, 11]  # the diagonal of the (3, 4) parameters, after the translations


def _get_frame(mask: np.ndarray) -> np.ndarray:
    """Return (4, 4): homogeneous voxel indices to (1, x, y, z), with unit SD in `mask`."""
    voxels = np.argwhere(mask)
    radius = np.sqrt(voxels.var(axis=0).mean())
    frame = nib.affines.from_matvec(np.eye(3) / radius, -voxels.mean(axis=0) / radius)
    return np.asarray(frame[[3, 0, 1, 2]])


def _build_regressors(template: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return (17, n_voxels): the derivatives by 12 affine parameters, a linear gain, an offset."""
    volume = np.zeros(mask.shape, np.float32)
    volume[mask] = template
    gradient = np.array([values[mask] for values in np.gradient(volume)])
    basis = (_get_frame(mask) @ np.c_[np.argwhere(mask), np.ones(len(template))].T).astype("f")
    motion = (gradient[:, None] * basis).reshape(AFFINE_PARAMETER_COUNT, -1)
    return np.vstack([motion, basis * template, basis[:1]])


def _compute_residual(image: np.ndarray, template: np.ndarray) -> np.ndarray:
    level = float(template.mean())
    residual = image * (level / max(float(image.mean()), 1e-30)) - template
    return np.asarray(residual.clip(-_RESIDUAL_LIMIT * level, _RESIDUAL_LIMIT * level), np.float32)


def _solve_weights(gram: np.ndarray, scan_count: int, training: np.ndarray) -> np.ndarray:
    """Return (12, n_rows): the estimator, as a combination of the residuals and the regressors.

    Args:
        gram: Of those rows, with the `scan_count` residuals first.
        training: The indices of the residuals whose covariance is discounted.
    """
    rows = np.eye(len(gram))
    weights = rows[scan_count:]
    if len(training):
        centred = rows[training] - rows[training].mean(axis=0)
        kernel = centred @ gram @ centred.T
        kernel += (_RIDGE * kernel.diagonal().mean() + 1e-12) * np.eye(len(kernel))
        weights = weights - weights @ gram @ centred.T @ np.linalg.solve(kernel, centred)
    inverse = np.linalg.pinv(weights @ gram[:, scan_count:], 1e-9)
    return np.asarray(inverse[:AFFINE_PARAMETER_COUNT] @ weights)


@dataclass(frozen=True, eq=False)
class PoseModel:
    """A linear estimator of small affine displacements, and their spread among sound scans.

    Attributes:
        matrix: (12, n_voxels) float32, from a residual to the parameters, which are in voxels.
        covariance: (12, 12) of the training scans' parameters, by cross-validation.
    """

    matrix: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, template: np.ndarray, mask: np.ndarray, images: list[np.ndarray]) -> "PoseModel":
        """Fit to `images` (n_voxels,) around `template`. With too few, use plain least squares."""
        images = images if len(images) >= _MIN_SCANS else []
        residuals = [_compute_residual(image, template) for image in images]
        rows = np.vstack([*residuals, _build_regressors(template, mask)])
        gram = (rows @ rows.T).astype(float)
        indices = np.arange(len(images))
        covariance = _DEFAULT_STD**2 * np.eye(AFFINE_PARAMETER_COUNT)
        if images:
            estimates = []
            for fold in range(_FOLD_COUNT):
                training = indices[indices % _FOLD_COUNT != fold]
                products = _solve_weights(gram, len(images), training) @ gram
                offset = products[:, training].mean(axis=1, keepdims=True)
                estimates.append(products[:, indices[fold::_FOLD_COUNT]] - offset)
            covariance = np.cov(np.hstack(estimates))
            covariance += (covariance.trace() / len(images) + _MIN_STD**2) * np.eye(len(covariance))
        matrix = _solve_weights(gram, len(images), indices).astype(np.float32) @ rows
        return cls(matrix, covariance)

    def estimate_parameters(self, image: np.ndarray, template: np.ndarray) -> np.ndarray:
        """Return (12,): the displacement of `image` (n_voxels,)."""
        return np.asarray(self.matrix @ _compute_residual(image, template), float)

    def compute_distance(self, parameters: np.ndarray) -> float:
        """Return the Mahalanobis distance of `parameters` from the training scans'."""
        return float(np.sqrt(parameters @ np.linalg.solve(self.covariance, parameters)))

    def compute_size_score(self, parameters: np.ndarray) -> float:
        """Return the z-score of the scaling in `parameters`. A small brain's is positive."""
        variance = self.covariance[np.ix_(_SCALING_INDICES, _SCALING_INDICES)].sum()
        return float(parameters[_SCALING_INDICES].sum() / np.sqrt(variance))


def build_correction(parameters: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return (4, 4): maps each voxel of the template to its position in the displaced image."""
    displacement = np.vstack([parameters.reshape(3, 4) @ _get_frame(mask), np.zeros(4)])
    return np.asarray(np.linalg.inv(np.eye(4) + displacement))
