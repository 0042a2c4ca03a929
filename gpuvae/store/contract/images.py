"""Reference statistics of the training images of one modality."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from gpuvae.indexing import sample_evenly
from gpuvae.store.contract.alignment import AFFINE_PARAMETER_COUNT, build_affine_estimator
from gpuvae.store.contract.pose import PoseModel
from gpuvae.store.intensity_types import UNNORMALIZED_INTENSITY_TYPES
from gpuvae.store.measurements import SMOOTHNESS, get_measured_frame_rows
from gpuvae.store.smoothness import (
    find_column_triples,
    find_interior_columns,
    has_sharpness,
    measure_sharpness,
)
from gpuvae.store.space import Space, VolumeSpace
from gpuvae.store.space_detection import can_hold_brain
from gpuvae.store.store import Store

_MAX_FITTED_SCANS = 500
_MAX_POSE_VALUES = 2**24
_MIN_COVARIANCE_SCANS = 10
_CLIP_PERCENTILE = 80
_FOREGROUND_THRESHOLD = 0.1  # of a sparse map's peak
_OUTSIDE_MASK_BOUNDS = (0.25, 0.75)


class ImageLimits(BaseModel):
    """Statistics of the training images. Those that are None were not recorded."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    peak: float
    min_correlation: float = -1  # with the template, that a new image must reach
    median_distance: float = 0  # root mean square, from the template
    level_range: tuple[float, float] = (0, 0)  # of the mean absolute value
    sharpness_range: tuple[float, float] | None = None
    median_sharpness: float | None = None
    affine_covariances: list[list[list[float]]] = []  # (12, 12) for each estimate, in voxels
    max_outside_mask_fraction: float = 0.5


class MeanImages:
    """A store's mean images on a reference mask, globally normalised if in scanner units."""

    def __init__(self, store: Store, space: Space, scan_indices: Sequence[int]) -> None:
        self.store = store
        self.space = space
        self.scans = [store.scans[index] for index in scan_indices]
        self.is_unnormalized = store.recipe.prepare.values in UNNORMALIZED_INTENSITY_TYPES
        self.is_interior = find_interior_columns(space)
        self._columns = store.space.column_indices[space.mask]

    def remask_row(self, row: np.ndarray) -> np.ndarray:
        """Return a row of the store on the reference mask, with 0 where the store has no column."""
        return np.asarray(row).take(self._columns) * (self._columns >= 0)

    def __iter__(self) -> Iterator[np.ndarray]:
        for scan in self.scans:
            image = self.remask_row(self.store.means[scan.row])
            yield image if self.is_unnormalized else image / measure_level(image[self.is_interior])

    def measure_sharpness(self) -> np.ndarray:
        """Return each image's sharpness, which the store has measured if its mask is the same.

        For demeaned series, it is the mean sharpness of a few frames.
        """
        smoothness = np.array([(s.measurements or {}).get(SMOOTHNESS, 0) for s in self.scans])
        # A surface's sharpness also depends on the store's mesh.
        is_comparable = isinstance(self.space, VolumeSpace) or self.space is self.store.space
        if (
            is_comparable
            and smoothness.all()
            and np.array_equal(self.space.mask, self.store.space.mask)
        ):
            return 1 / smoothness
        triples = find_column_triples(self.space)
        if self.store.recipe.prepare.values != "demeaned":
            return np.array([measure_sharpness(image, triples) for image in self])
        rows = np.array([get_measured_frame_rows(scan) for scan in self.scans])
        frames = (self.remask_row(self.store.frames[row]).astype(np.float32) for row in rows.flat)
        return np.reshape([measure_sharpness(f, triples) for f in frames], rows.shape).mean(axis=1)

    def compare_with_template(self, get_template: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return (3, n_scans): each image's correlation, RMS distance and mean absolute value.

        All use interior voxels. `get_template` maps an image to the template to compare it with.
        """
        rows = []
        for image in (image[self.is_interior].astype(float) for image in self):
            template = get_template(image)
            centered = image - image.mean(), template - template.mean()
            norms = np.prod([np.linalg.norm(part) for part in centered])
            level = measure_level(image)
            # The global mean is a measured map's signal, so it is compared separately.
            difference = image * (measure_level(template) / level) - template
            correlation = np.dot(*centered) / max(norms, 1e-30)
            rows.append((correlation, np.sqrt(np.square(difference).mean()), level))
        return np.transpose(rows)

    def estimate_affines(
        self, template: np.ndarray, distance: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each image's misalignment (n_scans, 12), and its covariance under white noise.

        The first estimate follows the anatomy inside the mask. If `template` has the mask's edge,
        a second follows the outline too, which a fixed brain mask would keep constant.
        """
        has_edge = len(template) == self.space.n_voxels
        mask = self.space.mask.copy()
        mask[mask] = has_edge | self.is_interior
        backgrounds = (np.nan, 0) if has_edge else (np.nan,)
        estimators = np.array([build_affine_estimator(template, mask, b) for b in backgrounds])
        level = measure_level(template)

        bright_indices = np.flatnonzero(np.abs(template) > level / 2)
        bright_template = template[bright_indices]

        def estimate_affine(image: np.ndarray) -> list[np.ndarray]:
            residual = image * (level / measure_level(image)) - template
            # A lesion changes the mean level, so the typical voxel sets the gain.
            if len(bright_indices):
                gains = residual.take(bright_indices) / bright_template
                residual -= template * _select_percentile(gains, 50)
            # A misalignment changes most voxels and a lesion few, so the largest are clipped. A
            # displaced outline is few voxels too, so its estimate has a fixed limit.
            limits = _select_percentile(np.abs(residual), _CLIP_PERCENTILE), level / 2
            pairs = zip(estimators, np.maximum(limits, 2 * distance), strict=False)
            return [estimator @ residual.clip(-limit, limit) for estimator, limit in pairs]

        images = (image if has_edge else image[self.is_interior] for image in self)
        parameters = np.stack([estimate_affine(image) for image in images], axis=1)
        for estimates, estimator in zip(parameters, estimators, strict=True):
            yield estimates.astype(float), distance**2 * (estimator @ estimator.T)


def measure_level(image: np.ndarray) -> float:
    """Return the mean absolute value of `image`, floored above zero."""
    return max(float(np.abs(image).mean()), 1e-30)


def _select_percentile(values: np.ndarray, percentile: int) -> float:
    """Return `np.percentile(values, percentile, method="lower")`, several times faster."""
    index = (len(values) - 1) * percentile // 100
    return float(np.partition(values, index)[index])


def _round_significant(value: float) -> float:
    return float(f"{value:.3g}")


def _fit_correlation_limit(correlations: np.ndarray) -> float:
    """Return a correlation far below the training images', whether those are high or variable."""
    lowest = np.percentile(correlations, 2, method="lower")
    return _round_significant(
        min(0.6 * lowest, lowest - 0.25, np.median(correlations) - 6 * correlations.std())
    )


def _fit_sharpness_limits(images: MeanImages) -> dict[str, Any]:
    """Return the fields of `ImageLimits` that describe sharpness, if `images` have one."""
    if not has_sharpness(images.space):
        return {}
    sharpness = images.measure_sharpness()
    return {
        "sharpness_range": (
            _round_significant(np.percentile(sharpness, 1, method="lower")),
            _round_significant(np.percentile(sharpness, 99, method="higher")),
        ),
        "median_sharpness": _round_significant(np.median(sharpness)),
    }


def _fit_covariance(parameters: np.ndarray) -> list[list[float]]:
    """Return the ridge-regularised covariance of affine `parameters` (n_scans, 12)."""
    covariance = np.cov(parameters.T)
    # A small sample underestimates its weakest directions.
    ridge = np.trace(covariance) / (2 * len(parameters))
    return (covariance + ridge * np.eye(AFFINE_PARAMETER_COUNT)).tolist()


def _fit_outside_mask_limit(images: MeanImages) -> float:
    """Return the maximum fraction of a lesion outside the mask, estimated by leave-one-out."""
    lesions = [np.flatnonzero(row > _FOREGROUND_THRESHOLD * row.max()) for row in map(abs, images)]
    is_unique = np.bincount(np.concatenate(lesions), minlength=images.space.n_voxels) == 1
    fractions = [
        max(is_unique[lesion].mean(), scan.outside_mask_fraction or 0)
        for lesion, scan in zip(lesions, images.scans, strict=True)
        if len(lesion)
    ]
    return _round_significant(np.clip(np.percentile(fractions or [0], 99), *_OUTSIDE_MASK_BOUNDS))


def _needs_pose_model(store: Store) -> bool:
    """Return whether new scans may have to be aligned to the mean image of `store`."""
    settings = store.recipe.prepare
    return (
        (settings.registration, settings.values) == ("auto", "scanner")
        and not (store.is_series or store.others)
        and isinstance(store.space, VolumeSpace)
        and can_hold_brain(store.space.grid)
    )


@dataclass(frozen=True, eq=False)
class ImageReference:
    """The training scans' mean image for one modality, and their variation around it.

    Attributes:
        template: (n_voxels,) of the mask. It may cover only its interior. It is empty
            for sparse maps and demeaned series.
        limits: Statistics of the training images.
        pose: Only for scans that may be T1 scans, and that gpuvae did not register.
    """

    template: np.ndarray
    limits: ImageLimits
    pose: PoseModel | None = None

    @classmethod
    def fit(cls, store: Store, scan_indices: np.ndarray) -> "ImageReference":
        """Summarise the scans of a single-modality `store` at `scan_indices`."""
        scans = [store.scans[index] for index in scan_indices]
        peak = _round_significant(np.percentile([max(-scan.low, scan.high) for scan in scans], 95))
        step = -(-len(scans) // _MAX_FITTED_SCANS)
        images = MeanImages(store, store.space, scan_indices[::step].tolist())
        if store.recipe.prepare.values == "demeaned":
            is_volume = isinstance(store.space, VolumeSpace)
            sharpness_limits = {} if is_volume else _fit_sharpness_limits(images)
            return cls(np.zeros(0, np.float32), ImageLimits(peak=peak, **sharpness_limits))
        if store.recipe.prepare.values == "sparse":
            limit = _fit_outside_mask_limit(images)
            limits = ImageLimits(peak=peak, max_outside_mask_fraction=limit)
            return cls(np.zeros(0, np.float32), limits)
        count = len(images.scans)
        total = sum(images, np.zeros(store.space.n_voxels))
        template = (total / count).astype(np.float32)
        interior_total = total[images.is_interior]
        correlations, distances, levels = images.compare_with_template(
            lambda image: (interior_total - image) / max(count - 1, 1)
        )
        distance = _round_significant(np.median(distances))
        has_covariance = count >= _MIN_COVARIANCE_SCANS and isinstance(store.space, VolumeSpace)
        affines = images.estimate_affines(template, distance) if has_covariance else ()
        limits = ImageLimits(
            peak=peak,
            min_correlation=_fit_correlation_limit(correlations),
            median_distance=distance,
            level_range=(
                _round_significant(np.percentile(levels, 5)),
                _round_significant(np.percentile(levels, 95)),
            ),
            affine_covariances=[_fit_covariance(rows) for rows, _ in affines],
            **_fit_sharpness_limits(images),
        )
        if not _needs_pose_model(store):
            return cls(template, limits)
        sampled = sample_evenly(scan_indices, _MAX_POSE_VALUES // len(template)).tolist()
        rows = list(MeanImages(store, store.space, sampled))
        return cls(template, limits, PoseModel.fit(template, store.space.mask, rows))
