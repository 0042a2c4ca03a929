"""Align new T1 scans to the mean image of training scans that were registered elsewhere.

Resampling changes a result, so a scan that is aligned is left as it is, and one that is off by
whole voxels or by its header alone keeps its voxels.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy.ndimage import laplace
from scipy.optimize import brentq

from gpuvae.cohort.cohort import Scan
from gpuvae.errors import format_truncated_list
from gpuvae.registration.realignment import LocatedScan, ScanLocator
from gpuvae.registration.volumes import Volume, resample_volume
from gpuvae.runtime.backend import select_backend
from gpuvae.store.contract.contract import InputContract
from gpuvae.store.contract.pose import PoseModel, build_correction
from gpuvae.store.grid import Grid
from gpuvae.store.nifti_reader import read_masked_frames
from gpuvae.store.parallel import map_scans
from gpuvae.store.plan import ScanOrigin
from gpuvae.store.plan_registration import Copies, get_copy_path
from gpuvae.store.registered_scans import load_volume, write_image
from gpuvae.store.resampling import Resampler, ResamplerCache
from gpuvae.store.smoothness import find_voxel_triples, measure_sharpness
from gpuvae.store.space import VolumeSpace
from gpuvae.store.space_detection import may_be_t1

log = logging.getLogger(__name__)

_MAX_DISTANCE = 5.5  # Mahalanobis, in 12 dimensions
_MAX_SIZE_SCORE = 2.8
_MAX_COHORT_SIZE_SCORE = 2.0  # of the median
_BLURRED_FACTOR = 1.7
_MIN_COHORT_SCANS = 5
_MAX_SNAP_MM = 3.0  # root mean square: how far registration tools disagree
_POLISH_STEP_COUNT = 3
_MIN_FINE_STEP = 4 / 3  # source voxels in one of the store's
_MAX_SHARPENING = 0.4  # times the Laplacian: enough to undo a half-voxel linear interpolation
_LATTICE_TOLERANCE = 0.01  # voxels
_BYTES_PER_SCAN = 2**28

type _Image = tuple[np.ndarray, np.ndarray]  # values (x, y, z), and their affine


class _Misalignment(NamedTuple):
    distance: float = np.inf  # Mahalanobis, from the training scans' poses
    size_score: float = 0


def _would_be_blurred(scan: Scan, grid: Grid) -> bool:
    """Return whether `scan` has about the voxel size of `grid`, but lies between its voxels."""
    to_scan = np.linalg.inv(scan.volume_header.affine) @ grid.affine
    is_similar = np.allclose(np.linalg.norm(to_scan[:3, :3], axis=0), 1, atol=0.25)
    positions = to_scan[:3, :3] @ np.c_[np.diag(grid.shape), np.zeros(3)] + to_scan[:3, 3:]
    return is_similar and not np.allclose(positions, positions.round(), atol=_LATTICE_TOLERANCE)


class _Realigner:
    """Finds and corrects the misalignment of scans against one contract."""

    def __init__(self, contract: InputContract, space: VolumeSpace) -> None:
        self.space = space
        self._smooth_mm = contract.recipe.prepare.smooth_mm
        self._reference = contract.images[0]
        self.template = self._reference.template
        self._pose = self._reference.pose or PoseModel.fit(self.template, self.space.mask, [])
        self._triples = find_voxel_triples(self.space.mask)
        self._max_size_score = _MAX_SIZE_SCORE

    def _estimate_pose(self, row: np.ndarray) -> np.ndarray | None:
        """Return the parameters of `row` (n_voxels,), or None if it is too far off for them."""
        row = np.nan_to_num(row.astype(np.float32), posinf=0, neginf=0)
        minimum = self._reference.limits.min_correlation
        if not np.ptp(row) or np.corrcoef(row, self.template)[0, 1] < minimum:
            return None
        return self._pose.estimate_parameters(row, self.template)

    def _measure_row(self, row: np.ndarray) -> _Misalignment:
        """Return how far `row` (n_voxels,) lies from the training scans."""
        if (pose := self._estimate_pose(row)) is None:
            return _Misalignment()
        # Interpolation blurs, so a smooth scan needs less evidence of having been moved.
        min_sharpness = (self._reference.limits.sharpness_range or (0, 0))[0]
        is_blurred = measure_sharpness(row.astype(np.float32), self._triples) < 0.95 * min_sharpness
        factor = _BLURRED_FACTOR if is_blurred else 1
        size_score = self._pose.compute_size_score(pose)
        return _Misalignment(factor * self._pose.compute_distance(pose), factor * size_score)

    def _is_aligned(self, misalignment: _Misalignment) -> bool:
        distance, size_score = misalignment
        return distance <= _MAX_DISTANCE and abs(size_score) <= self._max_size_score

    def find_suspects(self, scans: list[Scan]) -> list[Scan]:
        """Return the scans that may be misaligned, by a test that takes milliseconds."""
        resamplers = ResamplerCache(self.space, self._smooth_mm)

        def measure_scan(scan: Scan) -> _Misalignment:
            if _would_be_blurred(scan, self.space.grid):
                return _Misalignment()
            rows, _ = read_masked_frames(scan.volume_header, resamplers(scan.volume_header), 1)
            return self._measure_row(rows[0])

        results = map_scans(scans, measure_scan, "alignment", lambda _: 1, 4 * self.space.n_voxels)
        measured = {scan: r for scan, r in results.items() if isinstance(r, _Misalignment)}
        scores = [result.size_score for result in measured.values()]
        if len(scores) >= _MIN_COHORT_SCANS and abs(np.median(scores)) > _MAX_COHORT_SIZE_SCORE:
            self._max_size_score = _MAX_COHORT_SIZE_SCORE / 2  # the whole cohort is rescaled
        return [scan for scan, result in measured.items() if not self._is_aligned(result)]

    def _read_row(self, image: _Image) -> np.ndarray:
        """Return (n_voxels,): `image` as the store would hold it."""
        values, affine = image
        x, y, z = values.shape
        return Resampler(Grid((x, y, z), affine), self.space, self._smooth_mm)(values.T[None])[0]

    def _relabel(self, volume: Volume, to_voxels: np.ndarray) -> _Image:
        """Return the voxels of `volume`, with the affine that aligns them."""
        return volume.values.cpu().numpy(), self.space.grid.affine @ np.linalg.inv(to_voxels)

    def _snap_to_voxels(self, located: LocatedScan) -> _Image | None:
        """Return the scan moved by whole voxels, if that aligns it."""
        voxels = np.argwhere(self.space.mask)[::11]
        matrix = located.to_voxels[:3, :3].round()
        offsets = nib.affines.apply_affine(located.to_voxels, voxels) - voxels @ matrix.T
        shift = offsets.mean(axis=0).round()
        error = np.sqrt(np.square(offsets - shift).sum(axis=1).mean())
        if error * located.volume.voxel_mm.mean() > _MAX_SNAP_MM or not np.linalg.det(matrix):
            return None
        image = self._relabel(located.volume, nib.affines.from_matvec(matrix, shift))
        # A large lesion misleads the pose model, and not the locator.
        is_aligned = located.has_large_lesion or self._is_aligned(
            self._measure_row(self._read_row(image))
        )
        return image if is_aligned else None

    def _restore_sharpness(self, image: _Image) -> _Image:
        """Undo the blur of the interpolation that displaced a scan, if it left it too smooth."""
        values, affine = image
        limits = self._reference.limits
        curvature = laplace(values)
        row, curvature_row = (self._read_row((array, affine)) for array in (values, curvature))

        def measure_excess(amount: float) -> float:
            sharpness = measure_sharpness(row - np.float32(amount) * curvature_row, self._triples)
            return sharpness - (limits.median_sharpness or 0)

        if not measure_excess(0) < 0 < measure_excess(_MAX_SHARPENING):
            return image
        amount = brentq(measure_excess, 0, _MAX_SHARPENING, xtol=1e-3)
        return (values - np.float32(amount) * curvature).clip(values.min()), affine

    def align_scan(self, located: LocatedScan) -> _Image:
        """Return the scan in the contract's space."""
        if image := self._snap_to_voxels(located):
            return image
        volume = Volume(located.volume.values.nan_to_num(0, 0, 0), located.volume.affine)
        to_voxels = located.to_voxels
        is_fine = np.linalg.norm(to_voxels[:3, :3], axis=0).min() > _MIN_FINE_STEP

        def move_scan() -> _Image:
            if is_fine:  # the store's downsampling then filters it as it did the training scans
                return self._relabel(volume, to_voxels)
            values = resample_volume(volume, volume.affine @ to_voxels, self.space.grid.shape)
            return values.clamp(min=volume.values.min()).cpu().numpy(), self.space.grid.affine

        for _ in range(0 if located.has_large_lesion else _POLISH_STEP_COUNT):
            if (pose := self._estimate_pose(self._read_row(move_scan()))) is not None:
                to_voxels = to_voxels @ build_correction(pose, self.space.mask)
        return move_scan() if is_fine else self._restore_sharpness(move_scan())


def realign_scans(
    contract: InputContract, device: str, scans: list[Scan], store_directory: Path
) -> Copies:
    """Write an aligned copy of each misaligned T1 scan in `store_directory`, and return those.

    A scan that cannot be aligned gets no copy, so that the contract's checks reject it as it is.
    Every rank must call this.
    """
    has_mean_image = len(contract.images) == 1 and (
        len(contract.images[0].template) == contract.space.n_voxels
    )
    if not has_mean_image or contract.recipe.prepare.values != "scanner":
        return {}
    space = contract.space
    assert isinstance(space, VolumeSpace)  # surfaces never need registration
    realigner = _Realigner(contract, space)
    if not (suspects := realigner.find_suspects(list(filter(may_be_t1, scans)))):
        return {}
    torch_device = select_backend(device).device
    mean_image = space.to_image(realigner.template)
    locator = ScanLocator(np.asarray(mean_image.dataobj), mean_image.affine, torch_device)

    def realign_scan(scan: Scan) -> tuple[Path, ScanOrigin] | None:
        volume, digest = load_volume(scan, torch_device)
        if (located := locator.locate_scan(volume)) is None:
            return None
        path = get_copy_path(store_directory, scan)
        checksum = write_image(path, *realigner.align_scan(located), "aligned")
        return path, ScanOrigin(digest, checksum, {})

    results = map_scans(suspects, realign_scan, "align", lambda _: 1, _BYTES_PER_SCAN)
    copies = {scan: result for scan, result in results.items() if isinstance(result, tuple)}
    if copies:
        names = format_truncated_list((scan.path.name for scan in copies), 3)
        log.info("Aligned %d scans to the training scans: %s.", len(copies), names)
    return copies
