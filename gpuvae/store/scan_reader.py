"""Read the frames of a volume or surface scan as rows of a space."""

import numpy as np

from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.surface_header import ScanHeader, SurfaceHeader
from gpuvae.config.recipe import Recipe
from gpuvae.store import nifti_reader
from gpuvae.store.cleaning import find_blank_frames
from gpuvae.store.frame_selection import FrameSelection, select_frames
from gpuvae.store.resampling import ResamplerCache, binarize
from gpuvae.store.space import Space, VolumeSpace
from gpuvae.store.surface_reader import read_surface_frames


class ScanReader:
    """Reads scans into `space`. Volumes are resampled to it, and smoothed by `smooth_mm`."""

    def __init__(self, space: Space, smooth_mm: float = 0) -> None:
        self._space = space
        self._resamplers = (
            ResamplerCache(space, smooth_mm) if isinstance(space, VolumeSpace) else None
        )

    def read_frames(self, header: ScanHeader, frame_count: int) -> tuple[np.ndarray, str]:
        """Return rows (frame_count, n_voxels) in the file's units, and the frames' digest."""
        if isinstance(header, SurfaceHeader):
            rows, digest = read_surface_frames(header, frame_count, self._space.mask)
            return binarize(rows) if self._space.is_binary else rows, digest
        assert self._resamplers
        return nifti_reader.read_masked_frames(header, self._resamplers(header), frame_count)

    def read_selected_frames(
        self, scan: Scan, selection: FrameSelection, recipe: Recipe
    ) -> tuple[np.ndarray, str, FrameSelection]:
        """Return `read_frames` of `selection`, and the selection with blank frames censored."""
        rows, digest = self.read_frames(scan.header, selection.read_frame_count)
        if scan.header.frames > 1 and len(find_blank_frames(rows)):
            if selection.read_frame_count < scan.header.frames:  # later frames replace blank ones
                del rows
                rows = self.read_frames(scan.header, scan.header.frames)[0]
            selection = select_frames(scan, recipe.prepare, recipe.clean, find_blank_frames(rows))
        return rows, digest, selection


def hash_first_frame(header: ScanHeader) -> str:
    """Return the first frame's digest, which is the prefix of `ScanReader.read_frames`' digest."""
    if isinstance(header, SurfaceHeader):
        return nifti_reader.hash_frame(read_surface_frames(header, 1)[0][0])
    return nifti_reader.hash_first_frame(header)
