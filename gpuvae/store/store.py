"""Open and read a store: the prepared cohort, as memory-mapped rows of masked voxels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from isal import isal_zlib
from pydantic import Field

from gpuvae import io
from gpuvae.cohort.exclusions import Exclusion
from gpuvae.cohort.modalities import pair_scans
from gpuvae.cohort.variables import build_participant_table
from gpuvae.config.recipe import Recipe
from gpuvae.display import SummaryMixin
from gpuvae.errors import CohortError, OutputError
from gpuvae.store.intensity_types import INTENSITY_TYPE_DESCRIPTIONS, UNNORMALIZED_INTENSITY_TYPES
from gpuvae.store.measurements import measure_scans
from gpuvae.store.metadata import SavedScanMetadata, ScanMetadata
from gpuvae.store.registered_scans import has_simulated_scans
from gpuvae.store.space import Image, VolumeSpace, restore_space

SPACE_FILE = "space.safetensors"
MATRIX_DTYPES = {"means": np.float32, "deviations": np.float32, "frames": np.float16}
MARGINS = "margins"  # a fourth matrix, which only 3D scans in scanner units have
DEFORMATION_DIRECTORY = "deformation"


class StoreManifest(io.Manifest):
    """The metadata in a store's manifest."""

    artifact_type = "store"

    scan_metadata: Annotated[SavedScanMetadata, Field(alias="roster")]
    exclusions: Annotated[list[Exclusion], Field(alias="left_out")]
    recipe: Recipe
    # A `ScanOutcome` for each planned scan. Only the code that wrote them reads them again.
    outcomes: list[object]


def compute_crc32(*arrays: np.ndarray) -> int:
    """Return the CRC-32 of the concatenated bytes of `arrays`, whose rows must be contiguous."""
    checksum = 0
    for array in arrays:
        for rows in [array] if array.flags.c_contiguous else array:
            checksum = isal_zlib.crc32(rows.data, checksum)
    return int(checksum)


def compute_stored_checksum(
    matrices: Iterable[np.ndarray], row: int, start: int, frame_count: int
) -> int:
    """Return the CRC-32 of a scan's mean, deviation and any margin at `row`, and its frames."""
    means, deviations, frames, *margins = matrices
    scan_frames = frames[start : start + frame_count]
    return compute_crc32(means[row], deviations[row], scan_frames, *(m[row] for m in margins))


def open_matrix(directory: Path, name: str) -> np.memmap[Any, Any]:
    """Memory-map the store's matrix `name` read-only, or raise `OutputError` if it is damaged."""
    path = directory / f"{name}.npy"
    try:
        matrix: np.memmap[Any, Any] = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise io.build_corruption_error(path, error) from error
    return matrix


def get_modality_directory(store_directory: Path, modality_index: int) -> Path:
    """Return the subdirectory of the extra modality at `modality_index`, which starts at 1."""
    return store_directory / f"image-{modality_index + 1}"


def write_exclusions(directory: Path, exclusions: Sequence[Exclusion]) -> None:
    """Write `exclusions`, if there are any, to `left_out.tsv` in `directory`."""
    if exclusions:
        rows = [(exclusion.name, exclusion.message) for exclusion in exclusions]
        table = pd.DataFrame(rows, columns=["scan_or_person", "why"])
        io.write_table(directory / "left_out.tsv", table)


def add_scan_measurements(
    directory: Path, metadata: ScanMetadata, recipe: Recipe, modality_stores: Sequence["Store"]
) -> ScanMetadata:
    """Return `metadata` with the measurements of the voxels that are stored in `directory`.

    Args:
        recipe: With `prepare.values` resolved.
        modality_stores: The stores of the extra modalities, whose measurements are included.
    """
    space = restore_space(io.load_arrays(directory / SPACE_FILE)[0])
    matrices = {name: open_matrix(directory, name) for name in MATRIX_DTYPES}
    scans = measure_scans(metadata.scans, space, recipe.prepare.values, **matrices)
    for number, store in enumerate(modality_stores, start=2):
        for position, index in enumerate(pair_scans(scans, store.scans)):
            measured = {} if index is None else store.scans[index].measurements or {}
            renamed = {f"{name} of image {number}": value for name, value in measured.items()}
            scan = scans[position]
            scans[position] = replace(scan, measurements=(scan.measurements or {}) | renamed)
    return replace(metadata, scans=tuple(scans))


class Store(SummaryMixin):
    """A prepared cohort on disk. Open one with `Store(folder)`, or make one with `prepare`.

    Attributes:
        scans: A sequence; each has `.path`, `.person` (the participant id) and `.frames`.
        space: The grid and the mask.
        others: A store for each extra modality, with its scans in the same order.
        means, deviations: (n_scans, n_voxels) float32. A scan's row is its `.row`.
        frames: (n_frames, n_voxels) float16, z-scored in each scan, from its `.start` on.
        margins: (n_scans, n_margin_voxels) float32, or None: the values at `space.margin`, which
            hold the rest of a large brain's outline for the deformation view.
        log_jacobians: (n_scans, n_voxels) float32 in the order of `scans`, or None before
            `attach_deformations`.
    """

    log_jacobians: np.ndarray | None = None

    def __init__(self, folder: io.PathLike) -> None:
        self.path = Path(folder).expanduser()
        manifest = io.read_manifest(self.path, StoreManifest)
        self.roster = ScanMetadata.from_saved(manifest.scan_metadata)  # the scan metadata
        self.scans = self.roster.scans
        self.exclusions = manifest.exclusions
        self.recipe = manifest.recipe
        self.space = restore_space(io.load_arrays(self.path / SPACE_FILE)[0])
        self.means, self.deviations, self.frames = (
            open_matrix(self.path, name) for name in MATRIX_DTYPES
        )
        has_margins = (self.path / f"{MARGINS}.npy").exists()
        self.margins = open_matrix(self.path, MARGINS) if has_margins else None
        extra_modality_count = len(self.recipe.prepare.other_values)
        self.others = tuple(
            self._open_modality(index) for index in range(1, 1 + extra_modality_count)
        )
        self.space = replace(
            self.space, extra_modalities=tuple(store.space for store in self.others)
        )
        if not self.roster.is_measured:
            self.roster = add_scan_measurements(self.path, self.roster, self.recipe, self.others)
            self.scans = self.roster.scans

    def _open_modality(self, modality_index: int) -> "Store":
        """Open an extra modality's store, with its scans reordered to pair with this store's."""
        store = Store(get_modality_directory(self.path, modality_index))
        indices = pair_scans(self.scans, store.scans)
        store.scans = tuple(store.scans[index] for index in indices if index is not None)
        if len(store.scans) != len(self.scans):
            raise io.build_corruption_error(store.path, "it lacks some participants' images")
        store.roster = replace(store.roster, scans=store.scans)
        return store

    def get_modality(self, modality_index: int) -> "Store":
        """Return the store of the modality at `modality_index`, where 0 is this store."""
        if modality_index > len(self.others):
            raise CohortError(
                f"{self.path} has {1 + len(self.others)} modalities, and the model takes more. "
                "Prepare it with --pattern once for each modality, in the model's order."
            )
        return (self, *self.others)[modality_index]

    @property
    def _matrices(self) -> list[np.ndarray]:
        matrices = (self.means, self.deviations, self.frames, self.margins)
        return [matrix for matrix in matrices if matrix is not None]

    @cached_property
    def has_valid_checksums(self) -> bool:
        """Whether every scan matches its checksum. The first access reads the whole store."""
        is_valid = all(
            compute_stored_checksum(self._matrices, scan.row, scan.start, scan.frames)
            == scan.checksum
            for scan in self.scans
        )
        return is_valid and all(store.has_valid_checksums for store in self.others)

    def require_valid_checksums(self) -> None:
        """Raise `OutputError` if any stored scan fails its checksum."""
        if not self.has_valid_checksums:
            raise OutputError(
                f"{self.path} is damaged: some scans' checksums differ. Repeat the command that "
                "made it, which writes those scans again."
            )

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the stored values, so that re-preparing the same scans retrains nothing."""
        scans = [(scan.person, scan.checksum, scan.content) for scan in self.scans]
        return io.compute_fingerprint(
            scans,
            self.space.grid.key,
            np.flatnonzero(self.space.mask).tolist(),
            *(other.fingerprint for other in self.others),
        )

    @property
    def participants(self) -> pd.DataFrame:
        """The participants table, with typed columns."""
        return build_participant_table(self.roster.table)

    @property
    def is_series(self) -> bool:
        return self.roster.is_series

    @property
    def margin_mask(self) -> np.ndarray:
        """The voxels that `margins` holds, for a store that has them."""
        assert isinstance(self.space, VolumeSpace)
        return self.space.margin

    @property
    def is_simulated(self) -> bool:
        return has_simulated_scans(Path(self.roster.root))

    def rows(self, index: int) -> np.ndarray:
        """Return the scan at `index` as float32 (n_frames, n_voxels), in its file's units."""
        scan = self.scans[index]
        frames = self.frames[scan.start : scan.start + scan.frames].astype(np.float32)
        return np.asarray(self.means[scan.row] + self.deviations[scan.row] * frames)

    def compute_global_scales(self, scan_indices: Iterable[int]) -> np.ndarray:
        """Return each scan's divisor for global normalisation: its mean absolute intensity.

        It is 1 for measured and sparse maps, which are not normalised.
        """
        if self.recipe.prepare.values in UNNORMALIZED_INTENSITY_TYPES:
            return np.ones(len(list(scan_indices)), np.float32)
        scales = [np.abs(self.means[self.scans[index].row]).mean() for index in scan_indices]
        return np.maximum(np.array(scales, np.float32), 1e-30)

    def read_mean_images(self, scan_indices: np.ndarray) -> np.ndarray:
        """Return the mean images (n_scans, n_voxels), divided by `compute_global_scales`."""
        rows = np.asarray(self.means[[self.scans[index].row for index in scan_indices]])
        return rows / self.compute_global_scales(scan_indices)[:, None]

    def image(self, index: int) -> Image:
        """Return scan `index` as a nibabel image in its file's units, zero outside the mask."""
        rows = self.rows(index)
        if len(rows) == 1:
            return self.space.to_image(rows[0])
        return self.space.to_image(rows, self.scans[index].tr or 0)

    def write_exclusions(self, directory: Path) -> None:
        """Write the excluded scans and their reasons, if any, to `left_out.tsv` in `directory`."""
        write_exclusions(directory, self.exclusions)

    def build_summary(self) -> dict[str, object]:
        byte_count = sum(matrix.nbytes for matrix in self._matrices)
        return {
            "directory": self.path,
            "participants": len(self.roster.people),
            "scans": len(self.scans),
            "frames": sum(scan.frames for scan in self.scans),
            "grid": self.space.grid.describe(),
            "values": INTENSITY_TYPE_DESCRIPTIONS[self.recipe.prepare.values],
            "mask": f"{self.space.n_voxels:,} {self.space.element_names[1]}",
            "size": f"{byte_count / 1e9:.2f} GB",
        }
