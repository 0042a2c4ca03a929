"""Infer a cohort's intensity type (`prepare.values`), which sets its mask, scaling and views."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.id_matching import TISSUE_PREFIX
from gpuvae.cohort.paths import get_stem
from gpuvae.config.recipe import IntensityType
from gpuvae.errors import FileProblem

INTENSITY_TYPE_DESCRIPTIONS = {
    "scanner": "in arbitrary scanner units, with global normalisation of each scan",
    "measured": "measured maps, with no global normalisation",
    "sparse": "sparse maps, with no global normalisation, masked to the union of their foregrounds",
    "demeaned": "demeaned series, which have no mean view",
}
UNNORMALIZED_INTENSITY_TYPES = ("measured", "sparse")

_MEASURED_NAME = re.compile(
    r"(?<![a-z])(probseg|pve|gm|wm|lesions?|[tzf]stat|statmap|spm[tf]|con_\d{4}|beta|cope|fa|md"
    r"|[zms]*(reho|f?alff)(map)?|cbf|suvr?|jacobian|[a-z0-9]+map)(?![a-z])",
    re.IGNORECASE,
)
_ANATOMICAL_NAME = re.compile(r"(?<![a-z])(t1w?|t2w?|flair|pdw?)(_brain)?$", re.IGNORECASE)
_MAX_MEASURED_VALUE = 10  # densities and ratios stay below this, and scanners' units do not
_MAX_SPARSE_FRACTION = 0.1  # of the grid; a brain fills more
_MAX_SPARSE_DICE = 0.7
_MAX_SCALE_RATIO = 20


@dataclass(frozen=True)
class IntensitySummary:
    """Intensity statistics of a scan's first frames."""

    foreground_fraction: float  # of the grid
    robust_max: float  # the foreground's 98th percentile, less the background
    is_signed: bool
    is_binary: bool


def is_named_as_measure(scan: Scan) -> bool:
    """Return whether the file name indicates a quantitative map, such as FA or grey matter."""
    name = get_stem(scan.path)
    # An id may spell a measure by chance, as sub-FA01 does.
    return bool(TISSUE_PREFIX.match(name) or _MEASURED_NAME.search(name.replace(scan.person, "")))


def infer_intensity_type(
    summaries: Mapping[Scan, IntensitySummary], median_dice: float
) -> IntensityType:
    """Return "scanner", "measured" or "sparse", from the scans' intensities and file names.

    Args:
        median_dice: The median Dice coefficient of a scan's foreground with the majority mask.
    """
    nonblank = [summary for summary in summaries.values() if summary.foreground_fraction]
    if not nonblank or any(scan.header.frames > 1 for scan in summaries):
        return "scanner"
    if all(summary.is_binary for summary in nonblank):
        return "sparse"
    has_measure_names = all(map(is_named_as_measure, summaries))
    if not has_measure_names and all(
        _ANATOMICAL_NAME.search(get_stem(scan.path)) for scan in summaries
    ):
        return "scanner"
    if (
        np.median([summary.foreground_fraction for summary in nonblank]) < _MAX_SPARSE_FRACTION
        and median_dice < _MAX_SPARSE_DICE
    ):
        return "sparse"
    is_signed = 2 * sum(summary.is_signed for summary in nonblank) >= len(nonblank)
    is_small = all(summary.robust_max < _MAX_MEASURED_VALUE for summary in nonblank)
    return "measured" if has_measure_names or is_signed or is_small else "scanner"


def are_binary(summaries: Mapping[Scan, IntensitySummary]) -> bool:
    """Return whether all scans are 3D masks, each blank or with one foreground value."""
    return all(
        scan.header.frames == 1 and (summary.is_binary or not summary.foreground_fraction)
        for scan, summary in summaries.items()
    )


def find_scale_outliers(
    summaries: Mapping[Scan, IntensitySummary], is_binarized: bool
) -> dict[Scan, FileProblem]:
    """Return a problem for each map whose scale differs twentyfold from the median.

    If `is_binarized`, masks are stored as 0 and 1, so their labels do not count as a scale.
    """
    maxima = {
        scan: 1.0 if is_binarized and summary.is_binary else summary.robust_max
        for scan, summary in summaries.items()
        if summary.robust_max
    }
    median = float(np.median(list(maxima.values()) or [1]))
    return {
        scan: FileProblem(
            scan.path,
            f"its values reach {maximum:.3g} where the others' reach {median:.3g}, "
            "so it seems to be in other units. Rescale it, or if these are arbitrary scanner "
            "units, set prepare.values=scanner.",
        )
        for scan, maximum in maxima.items()
        if not 1 / _MAX_SCALE_RATIO < maximum / median < _MAX_SCALE_RATIO
    }


def is_flat(mean: np.ndarray, deviation: np.ndarray) -> bool:
    """Return whether a series' mean image (n_voxels,) has no contrast, as after demeaning.

    Its spatial standard deviation is compared with the mean temporal one, `deviation`.
    """
    is_varying = deviation > 0
    return bool(is_varying.any() and mean[is_varying].std() < deviation[is_varying].mean() / 2)
