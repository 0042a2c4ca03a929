"""Choose the grid of a store of surface scans, and find the scans that are not on it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.cohort.surface_names import RESAMPLING_HINT
from gpuvae.config.recipe import DEFAULTS, PrepareSettings
from gpuvae.errors import CohortError, RecipeError, format_truncated_list
from gpuvae.store.grid import Grid

_MIN_NATIVE_SPACE_PARTICIPANTS = 3


def require_surface_settings(settings: PrepareSettings) -> None:
    """Raise RecipeError if `settings` asks for a step that only volumes have."""
    if settings.smooth_mm:
        raise RecipeError(
            "prepare.smooth_mm smooths volumes only, and these scans are on a surface. Smooth "
            "them first, with `mri_surf2surf --fwhm` or `wb_command -cifti-smoothing`."
        )
    if settings.registration == "affine":
        raise RecipeError("prepare.register=affine takes T1 volumes, and these are surface scans.")
    if settings.voxel_mm not in (0, DEFAULTS["prepare.voxel_mm"]):
        raise RecipeError(
            "The setting prepare.voxel_mm would have no effect, as it needs volumes. Omit it."
        )


def choose_surface_grid(scans: Sequence[Scan]) -> SurfaceGrid:
    """Return the most common grid of the surface `scans`, in the format of its first scan.

    Raises:
        CohortError: Most participants have a mesh of their own.
    """
    headers = [scan.surface_header for scan in scans]
    sizes = {
        scan.person: frozenset(scan.surface_header.grid.axis.nvertices.values()) for scan in scans
    }
    if len(set(sizes.values())) >= max(_MIN_NATIVE_SPACE_PARTICIPANTS, len(sizes) // 2 + 1):
        names = format_truncated_list((scan.path.name for scan in scans), 3)
        raise CohortError(
            f"The scans are not on one mesh: {len(sizes)} participants have "
            f"{len(set(sizes.values()))} different numbers of vertices, as native-space surfaces "
            f"do ({names}). {RESAMPLING_HINT}"
        )
    key = Counter(header.grid.key for header in headers).most_common(1)[0][0]
    headers = [header for header in headers if header.grid.key == key]
    templates = Counter(header.grid.template for header in headers if header.grid.template)
    template = templates.most_common(1)[0][0] if templates else ""
    first = next(header for header in headers if header.grid.template == template)
    return replace(first.grid, mgh_header=first.mgh_header) if first.mgh_header else first.grid


def describe_grid_mismatch(scan: Scan, grid: Grid | SurfaceGrid, owner: str) -> str:
    """Return why `scan` cannot be stored on `grid`, or "" if it can. Volumes are resampled.

    Args:
        owner: Whose grid it is, such as "the other scans'".
    """
    if not scan.is_surface:
        is_volume = isinstance(grid, Grid)
        return "" if is_volume else f"a volume, but {owner} space is a surface: {grid.describe()}."
    actual = scan.surface_header.grid
    if isinstance(grid, Grid):
        return f"a surface scan, but {owner} space is a volume: {grid.describe()}."
    if actual.matches(grid):
        return ""
    if actual.describe() == grid.describe():
        return (
            f"has {actual.describe()}, which are not the same ones as {owner}. Write all scans "
            "with the same medial wall, subcortical grid and parcellation."
        )
    return (
        f"has {actual.describe()}, but {owner} space has {grid.describe()}. Meshes are never "
        "mixed: select one with --pattern or --space, or resample this scan."
    )


def require_compatible_scan(scans: Sequence[Scan], model_grid: Grid | SurfaceGrid) -> None:
    """Raise CohortError if none of `scans` can be stored on `model_grid`."""
    mismatches = (describe_grid_mismatch(scan, model_grid, "the model's") for scan in scans)
    if all(mismatches):
        cause = describe_grid_mismatch(scans[0], model_grid, "the model's")
        raise CohortError(f"No scan is in the model's space. {scans[0].path}: {cause}")
