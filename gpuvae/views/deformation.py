"""The deformation view: the log Jacobian of a scan's non-linear registration to a template."""

import logging
from dataclasses import replace

import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter

from gpuvae.config.components import DEFORMATION, VIEW_TRAITS
from gpuvae.config.recipe import Recipe, load_recipe
from gpuvae.config.resolution import resolve_views
from gpuvae.feature_extractors.mirrored import UnclippedMirrorExtractor
from gpuvae.indexing import sample_evenly
from gpuvae.store.deformations import select_template_scans
from gpuvae.store.space import VolumeSpace
from gpuvae.store.store import Store
from gpuvae.views.base import ViewSpec
from gpuvae.views.mean import MEAN, MeanView

log = logging.getLogger(__name__)

_UNIT = "log Jacobian"
_MIN_DEFAULT_PARTICIPANTS = 20
_MAX_DEFAULT_VOXEL_MM = 4.1
_INSPECTED_SCAN_COUNT = 12
_MIN_RELATIVE_DEPTH = 0.3  # of the mask's deepest voxel; this excludes the scalp and the outline
_MIN_INSPECTED_VOXELS = 1000
_MAX_T1_SKEWNESS = -0.3  # the ventricles are a dark tail of the histogram, and in T2 a bright one
_BAND_SIGMAS_MM = (2.1, 7.5)
_MAX_AFFINE_CORRELATION = 0.75  # between participants, of band-passed images

DEFORMATION_VIEW: ViewSpec = replace(
    MEAN,
    traits=VIEW_TRAITS[DEFORMATION],
    columns=("log_jacobians",),
    # The determinant is a scalar, so a mirror image keeps its sign.
    build_view=lambda space, recipe, modality: MeanView(space, "measured"),
    feature_extractors={**MEAN.feature_extractors, "summary": UnclippedMirrorExtractor},
    measures=tuple(replace(measure, name=DEFORMATION, unit=_UNIT) for measure in MEAN.measures),
    unit=_UNIT,
    to_scan_units=lambda rows, store, scan_index: rows,
)


def measure_anatomy(store: Store) -> tuple[float, float]:
    """Measure the centre of the brain in a sample of participants.

    Returns:
        The median skewness of a scan's intensities, and the median correlation between two
        participants' band-passed images. Both are NaN if the mask is too small.
    """
    space = store.space
    assert isinstance(space, VolumeSpace)
    depth = distance_transform_edt(np.pad(space.mask, 1), space.grid.voxel_mm)[1:-1, 1:-1, 1:-1]
    is_deep = depth > _MIN_RELATIVE_DEPTH * depth.max()
    if is_deep.sum() < _MIN_INSPECTED_VOXELS:
        return np.nan, np.nan
    skewness_values = []
    details = []
    volume = np.zeros(space.mask.shape, np.float32)
    scan_indices = sample_evenly(select_template_scans(store), _INSPECTED_SCAN_COUNT)
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant image gives NaN
        for row in store.read_mean_images(scan_indices):
            volume[space.mask] = row
            values = volume[is_deep]
            skewness_values.append(np.mean(((values - values.mean()) / values.std()) ** 3))
            fine, coarse = (
                gaussian_filter(volume, s / space.grid.voxel_mm) for s in _BAND_SIGMAS_MM
            )
            details.append((fine - coarse)[is_deep])
        correlations = np.corrcoef(details)[np.triu_indices(len(details), 1)]
    return float(np.median(skewness_values)), float(np.median(correlations))


def add_default_deformation_view(recipe: Recipe, store: Store) -> Recipe:
    """Return `recipe` with the deformation view among its views, if it is a default for `store`.

    It is one wherever the texture view is, if the scans have T1-like contrast and are only affinely
    aligned. A recipe that names its views is returned unchanged.
    """
    if (
        recipe.model.views
        or not isinstance(store.space, VolumeSpace)
        or store.margins is None  # only 3D scans in scanner units have margins
        or len(store.roster.people) < _MIN_DEFAULT_PARTICIPANTS
        or store.space.grid.voxel_mm.max() > _MAX_DEFAULT_VOXEL_MM
    ):
        return recipe
    views = resolve_views(load_recipe(recipe, store.recipe.prepare.inferred_settings), False)
    if "texture" not in views.model.views:
        return recipe
    skewness, correlation = measure_anatomy(store)
    if not skewness < _MAX_T1_SKEWNESS:
        return recipe
    if not correlation < _MAX_AFFINE_CORRELATION:
        log.info(
            "The deformation view is off: these scans appear to be smoothed or normalised "
            "non-linearly (r = %.2f between participants). Name it in model.views to use it.",
            correlation,
        )
        return recipe
    return load_recipe(recipe, {"model.views": (*views.model.views, DEFORMATION)})
