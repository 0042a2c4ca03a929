"""Voxel grids, and checks that a cohort's scans share a grid."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel as nib
import numpy as np
from nibabel import orientations

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.image_header import Header
from gpuvae.errors import format_truncated_list

AFFINE_TOLERANCE_MM = 0.01
_DOWNSAMPLING_THRESHOLD = 0.95  # resampling 2.9 mm voxels to 3 mm would only blur them
_MIN_OVERLAP_FRACTION = 0.5
_MIN_NATIVE_SPACE_PARTICIPANTS = 5


@dataclass(frozen=True, eq=False)
class Grid:
    """The shape and affine of a 3D image."""

    shape: tuple[int, int, int]
    affine: np.ndarray  # (4, 4), voxel indices to millimetres

    @classmethod
    def from_header(cls, header: Header) -> "Grid":
        return cls(header.shape, header.affine)

    @cached_property
    def voxel_mm(self) -> np.ndarray:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def extent_mm(self) -> float:
        """The longest side of the field of view."""
        return float((self.voxel_mm * self.shape).max())

    @property
    def key(self) -> tuple[float, ...]:
        """A hashable summary of the shape and the affine, rounded to 0.01 mm."""
        return (*self.shape, *(self.affine[:3].round(2).ravel() + 0.0).tolist())

    def matches(self, other: object) -> bool:
        """Return whether the shapes are equal and the affines within `AFFINE_TOLERANCE_MM`."""
        if not isinstance(other, Grid):
            return False
        is_close = np.allclose(self.affine, other.affine, atol=AFFINE_TOLERANCE_MM, rtol=0)
        return self.shape == other.shape and is_close

    def to_canonical(self) -> "Grid":
        """Return this grid with its axes permuted and flipped to the closest RAS orientation."""
        orientation = orientations.io_orientation(self.affine)
        x, y, z = (self.shape[axis] for axis in orientation[:, 0].argsort())
        return Grid((x, y, z), self.affine @ orientations.inv_ornt_aff(orientation, self.shape))

    def downsample_to(self, voxel_mm: float) -> "Grid":
        """Return a grid of the same field of view, with finer axes downsampled to `voxel_mm`."""
        step = np.where(
            self.voxel_mm < _DOWNSAMPLING_THRESHOLD * voxel_mm, voxel_mm / self.voxel_mm, 1.0
        )
        last_index = np.array(self.shape) - 1
        new_last_index = np.floor(last_index / step + 1e-3)
        to_source = nib.affines.from_matvec(np.diag(step), (last_index - new_last_index * step) / 2)
        x, y, z = (int(size) + 1 for size in new_last_index)
        return Grid((x, y, z), self.affine @ to_source)

    def compute_overlap_fraction(self, other: "Grid") -> float:
        """Return the approximate fraction of this field of view that `other` covers."""
        points = np.stack(np.meshgrid(*(np.linspace(0, n - 1, 8) for n in self.shape)), axis=-1)
        coordinates = nib.affines.apply_affine(np.linalg.inv(other.affine) @ self.affine, points)
        return float(((coordinates > -1) & (coordinates < other.shape)).all(axis=-1).mean())

    def compute_coverage_mask(self, other: "Grid") -> np.ndarray:
        """Return a flat boolean mask of the voxels of `other` that lie in this field of view."""
        to_self = np.linalg.inv(self.affine) @ other.affine
        coordinates = nib.affines.apply_affine(to_self, np.indices(other.shape).reshape(3, -1).T)
        return np.asarray(
            ((coordinates >= -0.5) & (coordinates <= np.array(self.shape) - 0.5)).all(axis=1)
        )

    def describe(self) -> str:
        """Return the shape and voxel size as text for messages."""
        sizes = " x ".join(f"{size:.3g}" for size in self.voxel_mm)
        return f"{' x '.join(map(str, self.shape))} voxels of {sizes} mm"


def get_canonical_grids(scans: Sequence[Scan]) -> list[Grid]:
    """Return each scan's grid in RAS orientation. Equal grids are the same object."""
    scan_grids = [Grid.from_header(scan.volume_header) for scan in scans]
    keys = [grid.key for grid in scan_grids]
    canonical = {
        key: grid.to_canonical() for key, grid in dict(zip(keys, scan_grids, strict=True)).items()
    }
    return [canonical[key] for key in keys]


def find_most_common_grid(grids: Sequence[Grid]) -> Grid:
    key = Counter(grid.key for grid in grids).most_common(1)[0][0]
    return next(grid for grid in grids if grid.key == key)


def find_off_grid_scans(scans: Sequence[Scan], grid: Grid) -> list[Scan]:
    """Return the scans whose field of view overlaps `grid` by less than half, both ways."""
    scan_grids = get_canonical_grids(scans)
    overlap = {
        scan_grid: max(
            scan_grid.compute_overlap_fraction(grid), grid.compute_overlap_fraction(scan_grid)
        )
        for scan_grid in set(scan_grids)
    }
    return [
        scan
        for scan, scan_grid in zip(scans, scan_grids, strict=True)
        if overlap[scan_grid] < _MIN_OVERLAP_FRACTION
    ]


def check_for_native_space(scans: Sequence[Scan]) -> list[str]:
    """Return a list with one error message if the scans appear unregistered, else an empty list.

    A scanner rotates the grid to each head, whereas registered scans share one rotation.
    """
    scan_by_participant = {scan.person: scan for scan in scans}
    grids = get_canonical_grids(list(scan_by_participant.values()))
    rotations = {tuple((grid.affine[:3, :3] / grid.voxel_mm).round(3).ravel()) for grid in grids}
    if len(grids) < _MIN_NATIVE_SPACE_PARTICIPANTS or 2 * len(rotations) <= len(grids):
        return []
    names = format_truncated_list((scan.path.name for scan in scans), 3)
    return [
        f"The scans are not in one space: {len(grids)} participants have {len(rotations)} "
        f"differently rotated grids, as native-space scans do ({names}). Register them to a "
        "template first. If they are registered, set prepare.check_space=false."
    ]
