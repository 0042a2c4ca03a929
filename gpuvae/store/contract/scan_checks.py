"""Check single scans against the training scans. A failed check withholds that scan's result."""

from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto

import numpy as np

from gpuvae.store.contract.alignment import AFFINE_PARAMETER_COUNT
from gpuvae.store.contract.images import ImageReference, MeanImages, measure_level
from gpuvae.store.quality_control import MAX_MISSING_FRACTION
from gpuvae.store.space import Space, VolumeSpace
from gpuvae.store.store import Store

_DISTANCE_FACTOR = 5
_LEVEL_FACTOR = 2.5
_MIN_SURFACE_LEVEL_FACTOR = 1.4
_MAX_SPARSE_DENSITY = 0.9
# Blur biases a prediction far more than noise does.
_MIN_SHARPNESS_FACTOR = 0.9
_MAX_SHARPNESS_FACTOR = 4 / 3
# A cohort's median varies less than one scan does, so it reveals a smaller shared difference.
_MIN_COHORT_SCANS = 5
# A displacement must exceed both a Mahalanobis distance and a root mean square in voxels.
_MAX_SCAN_DISTANCE = 8.0
_MAX_SCAN_VOXELS = 1 / 3
_MAX_COHORT_DISTANCE = 3.0  # before sampling error; IXI's oldest lie about 2 from its youngest
_MAX_COHORT_VOXELS = 0.15
_MAX_ESTIMATE_VARIANCE = 1.0  # voxels squared; above it, the images lack the detail to be aligned
_NOISE_CORRELATION_FACTOR = 5  # individual differences are smooth, and not white noise
_DEFAULT_AFFINE_STD = 0.15  # voxels, as in affinely registered T1 scans at 3 mm
_TYPE_MISMATCH = "unlike the training scans in image type or space"
_SCALE_MISMATCH = f"{_TYPE_MISMATCH}: its values are on another scale"


class Check(Enum):
    """A property of a scan that is compared with the training scans'."""

    IMAGE_TYPE = auto()  # contrast, scale and sparsity
    SMOOTHNESS = auto()
    ALIGNMENT = auto()
    MASK_COVERAGE = auto()  # of a sparse map's foreground, or of a surface series
    SCAN_LENGTH = auto()


def _check_demeaned(_: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each scan's rejection reason, or "" unless it is not demeaned."""
    return (
        "" if scan.is_flat else f"{_TYPE_MISMATCH}: it is not demeaned" for scan in images.scans
    )


def _check_sparse(reference: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each map's rejection reason, or "" unless it is dense or on another scale."""
    for image in images:
        if np.count_nonzero(image) > _MAX_SPARSE_DENSITY * len(image):
            yield f"{_TYPE_MISMATCH}: it fills the mask, and the training maps were sparse"
        elif np.abs(image).max() > _LEVEL_FACTOR * reference.limits.peak:
            yield _SCALE_MISMATCH
        else:
            yield ""


def _check_mask_coverage(reference: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each map's rejection reason, or "" unless too much lies outside the training mask."""
    store = images.store
    is_outside = ~images.space.mask[store.space.mask]
    for scan in images.scans:
        magnitude = np.abs(store.means[scan.row])
        unstored = scan.outside_mask_fraction or 0
        stored = magnitude[is_outside].sum() / max(magnitude.sum(), 1e-30)
        fraction = unstored + (1 - unstored) * stored
        yield (
            f"{fraction:.0%} of its foreground lies outside the mask of the training maps, so the "
            "model cannot use it"
            if fraction > reference.limits.max_outside_mask_fraction
            else ""
        )


def _check_series_coverage(_: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each scan's rejection reason, or "" unless it is a surface series with many blanks."""
    is_surface_series = images.store.is_series and not isinstance(images.space, VolumeSpace)
    for scan in images.scans:
        deviation = images.remask_row(images.store.deviations[scan.row]) if is_surface_series else 1
        fraction = np.mean(deviation == 0)
        yield (
            f"has no data in {fraction:.0%} of the training scans' {images.space.element_names[1]}"
            if fraction > MAX_MISSING_FRACTION
            else ""
        )


def _check_contrast(reference: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each scan's rejection reason, or "" unless it differs from the template."""
    limits = reference.limits
    template = reference.template
    if len(template) == images.space.n_voxels:
        template = template[images.is_interior]
    if not images.is_unnormalized:
        template = template / measure_level(template)
    min_level, max_level = limits.level_range
    factor = _LEVEL_FACTOR
    if images.is_unnormalized and not isinstance(images.space, VolumeSpace):
        # Thickness and myelin vary so little that another measure is within `_LEVEL_FACTOR`.
        factor = np.clip((max_level / min_level) ** 2, _MIN_SURFACE_LEVEL_FACTOR, _LEVEL_FACTOR)
    for correlation, distance, level in images.compare_with_template(lambda _: template).T:
        if correlation < limits.min_correlation:
            yield (
                f"{_TYPE_MISMATCH}: its correlation with their mean image is {correlation:.2f}, "
                f"and must be at least {limits.min_correlation:.2f}"
            )
        elif not min_level / factor < level < max_level * factor:
            yield _SCALE_MISMATCH
        elif distance > _DISTANCE_FACTOR * limits.median_distance:
            yield f"{_TYPE_MISMATCH}: it lies far from their mean image"
        else:
            yield ""


def _check_smoothness(reference: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each scan's rejection reason, or "" unless its sharpness is out of range."""
    limits = reference.limits
    if limits.sharpness_range is None:
        yield from [""] * len(images.scans)
        return
    low, high = limits.sharpness_range
    values = images.measure_sharpness()
    # A small mask measures sharpness noisily, which the width of the training range shows.
    minimum = min(_MIN_SHARPNESS_FACTOR * low, low - (high - low) / 2)
    maximum = max(_MAX_SHARPNESS_FACTOR * high, high + (high - low) / 2)
    min_median = min(low, _MIN_SHARPNESS_FACTOR * (limits.median_sharpness or 0))
    if len(values) >= _MIN_COHORT_SCANS and np.median(values) < min_median:
        minimum = low
    for value in values:
        yield (
            ""
            if minimum <= value <= maximum
            else f"{'smoother' if value < low else 'sharper'} than the training scans, which would "
            f"bias its result: its sharpness is {value:.2f}, and theirs {low:.2f} to {high:.2f}. "
            "Smooth it as they were and write it on their grid, or accept the bias with "
            "prepare.check_sharpness=false"
        )


def _find_misaligned(
    parameters: np.ndarray, covariance: np.ndarray, tests_median: bool
) -> np.ndarray:
    """Return which rows of affine `parameters` are far outside the training `covariance`."""
    precision = np.linalg.inv(covariance + 1e-12 * np.eye(AFFINE_PARAMETER_COUNT))

    def exceeds_limits(rows: np.ndarray, max_distance: float, max_voxels: float) -> np.ndarray:
        is_outlier = (rows @ precision * rows).sum(axis=-1) > max_distance**2
        return np.asarray(is_outlier & (np.linalg.norm(rows, axis=-1) > max_voxels))

    is_misaligned = exceeds_limits(parameters, _MAX_SCAN_DISTANCE, _MAX_SCAN_VOXELS)
    median = np.median(parameters, axis=0)
    count = len(parameters)
    max_distance = np.hypot(_MAX_COHORT_DISTANCE, _MAX_SCAN_DISTANCE / np.sqrt(count))
    has_median = tests_median and count >= _MIN_COHORT_SCANS
    if has_median and exceeds_limits(median, max_distance, _MAX_COHORT_VOXELS):
        # These scans are nearer to the cohort's median than to the training scans.
        is_misaligned |= parameters @ precision @ median > median @ precision @ median / 2
    return is_misaligned


def _check_alignment(reference: ImageReference, images: MeanImages) -> Iterator[str]:
    """Yield each scan's rejection reason, or "" unless it is misaligned with the template."""
    if not isinstance(images.space, VolumeSpace):  # a surface's vertices cannot be displaced
        yield from [""] * len(images.scans)
        return
    limits = reference.limits
    estimates = images.estimate_affines(reference.template, limits.median_distance)
    displacements = np.zeros(len(images.scans))
    for index, (parameters, noise_covariance) in enumerate(estimates):
        if limits.affine_covariances:
            covariance = np.array(limits.affine_covariances[index])
        else:
            covariance = _DEFAULT_AFFINE_STD**2 * np.eye(AFFINE_PARAMETER_COUNT)
            covariance += _NOISE_CORRELATION_FACTOR * noise_covariance
        if np.trace(covariance) > _MAX_ESTIMATE_VARIANCE:
            continue
        # Resampling softens a whole cohort's outline, so only the anatomy's median is tested.
        is_misaligned = _find_misaligned(parameters, covariance, tests_median=index == 0)
        sizes = np.linalg.norm(parameters, axis=1) * is_misaligned
        displacements = np.maximum(displacements, sizes)
    for displacement_mm in displacements * images.space.grid.voxel_mm.mean():
        yield (
            f"shifted, rotated or scaled by {displacement_mm:.1f} mm or more against the training "
            "scans, which would bias its result. Register and mask it as they were, or accept the "
            "bias with prepare.check_space=false"
            if displacement_mm
            else ""
        )


type _Tests = dict[Check, Callable[[ImageReference, MeanImages], Iterator[str]]]
_DENSE_TESTS: _Tests = {
    Check.IMAGE_TYPE: _check_contrast,
    Check.SMOOTHNESS: _check_smoothness,
    Check.ALIGNMENT: _check_alignment,
}
_COVERAGE_TESTS: _Tests = {Check.MASK_COVERAGE: _check_series_coverage}
_TESTS_BY_VALUES: dict[str, _Tests] = {
    "scanner": _COVERAGE_TESTS | _DENSE_TESTS,
    "measured": _DENSE_TESTS,
    "sparse": {Check.IMAGE_TYPE: _check_sparse, Check.MASK_COVERAGE: _check_mask_coverage},
    "demeaned": _COVERAGE_TESTS
    | {Check.IMAGE_TYPE: _check_demeaned, Check.SMOOTHNESS: _check_smoothness},
}


def check_images(
    reference: ImageReference, store: Store, space: Space, checks: Collection[Check]
) -> list[list[str]]:
    """Compare the scans of one modality with the training scans.

    Args:
        reference: The training scans' statistics.
        store: On the grid of `space`, and prepared as the training scans were.
        space: The training scans' grid and mask.
        checks: The checks to apply.

    Returns:
        For each check that applies to these values, each scan's rejection reason or "".
    """
    images = MeanImages(store, space, range(len(store.scans)))
    tests = _TESTS_BY_VALUES[store.recipe.prepare.values]
    return [list(test(reference, images)) for check, test in tests.items() if check in checks]
