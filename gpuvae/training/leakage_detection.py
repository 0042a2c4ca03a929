"""Recognise a model's training participants in another store, without saving their table rows."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import nibabel as nib
import numpy as np
from pydantic import Field

from gpuvae import io
from gpuvae.cohort.id_matching import match_ids
from gpuvae.errors import format_truncated_list
from gpuvae.store.space import Space, SurfaceSpace, VolumeSpace
from gpuvae.store.store import Store

log = logging.getLogger(__name__)

SKETCHES_FILE = "sketches.safetensors"
_SKETCH_VOXELS = 512
# Thresholds on the Jaccard overlap of two sketches. Unrelated scans score about 1/3.
_SAME_SCAN_OVERLAP = 0.85
_SAME_BRAIN_OVERLAP = 0.7
_MIN_SET_BITS = 24  # a sketch with fewer is uninformative
_CHUNK_SIZE = 1024


def _sample_voxels(
    store: Store, scan_indices: np.ndarray, columns: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the scans' values (n_scans, n_points) at the voxels `columns`, by image type.

    `mean` is the mean image divided by its global scale. `frame` is a 4D scan's first frame.
    """
    scans = [store.scans[index] for index in scan_indices]
    means = np.array([store.means[scan.row][columns] for scan in scans])
    values = {"mean": means / np.maximum(np.abs(means).mean(axis=1, keepdims=True), 1e-30)}
    if store.is_series:
        values["frame"] = np.array(
            [store.frames[scan.start][columns] for scan in scans], np.float32
        )
    return values


def _compute_max_overlaps(bits: np.ndarray, training_bits: np.ndarray) -> np.ndarray:
    """Return, for each row of `bits`, its maximum Jaccard overlap with a `training_bits` row."""
    training_bits = training_bits.astype(np.float32)
    maxima = []
    for rows in np.split(bits.astype(np.float32), range(_CHUNK_SIZE, len(bits), _CHUNK_SIZE)):
        intersection = rows @ training_bits.T
        union = rows.sum(axis=1)[:, None] + training_bits.sum(axis=1) - intersection
        maxima.append((intersection / np.maximum(union, 1)).max(axis=1))
    return np.concatenate(maxima)


def _get_surface_key(space: SurfaceSpace) -> np.ndarray:
    """Return the digest of the grid of `space` as a byte array."""
    return np.frombuffer(space.grid.key[0].encode(), np.uint8)


def _describe_points(space: Space, columns: np.ndarray) -> dict[str, np.ndarray]:
    """Return arrays that identify `columns` under any mask. Their names are saved keys.

    Voxels have `places` in mm. A surface may have no mesh, so it has `elements`, the indices into
    its grid, and `surface`, the digest of that grid.
    """
    if isinstance(space, SurfaceSpace):
        return {"elements": np.flatnonzero(space.mask)[columns], "surface": _get_surface_key(space)}
    return {"places": space.coordinates_mm[columns]}


def _find_point_columns(space: Space, points: dict[str, np.ndarray]) -> np.ndarray:
    """Invert `_describe_points`. Points outside the mask get -1, and another surface has none."""
    if isinstance(space, VolumeSpace) and "places" in points:
        voxels = nib.affines.apply_affine(np.linalg.inv(space.grid.affine), points["places"])
        voxels = voxels.round().astype(int).clip(0, np.array(space.grid.shape) - 1)
        return np.asarray(space.column_indices[tuple(voxels.T)])
    if isinstance(space, SurfaceSpace) and np.array_equal(
        points.get("surface", ()), _get_surface_key(space)
    ):
        return np.asarray(space.column_indices[points["elements"]])
    return np.empty(0, int)


@dataclass(frozen=True, eq=False)
class ScanSketches:
    """Anonymous binary signatures of scans: whether sampled voxels exceed the scans' median."""

    arrays: dict[str, np.ndarray]  # of `_describe_points`; per image type, `median` and `bits`

    @classmethod
    def from_store(cls, store: Store, participant_ids: Iterable[str]) -> "ScanSketches":
        """Compute the sketches of the given participants' scans."""
        space = store.space
        columns = np.sort(np.random.default_rng(0).permutation(space.n_voxels)[:_SKETCH_VOXELS])
        arrays = _describe_points(space, columns)
        for image_type, values in _sample_voxels(
            store, store.roster.get_scan_indices(participant_ids), columns
        ).items():
            median = np.median(values, axis=0)
            # Sorting removes the link between a row and its participant.
            bits = np.unique(np.packbits(values > median, axis=1), axis=0)
            arrays |= io.flatten_groups({image_type: {"median": median, "bits": bits}})
        return cls(arrays)

    @property
    def same_scan_overlap(self) -> float:
        """The overlap that identifies a scan. With few parcels, a lower one occurs by chance."""
        point_count = len(self.arrays.get("elements", range(_SKETCH_VOXELS)))
        return 1 - (1 - _SAME_SCAN_OVERLAP) * point_count / _SKETCH_VOXELS

    def compute_overlaps(self, store: Store) -> dict[str, np.ndarray]:
        """Return each scan's maximum Jaccard overlap with a sketch (n_scans,), by image type.

        The overlap is NaN for a scan with too few set bits to compare.
        """
        columns = _find_point_columns(store.space, self.arrays)
        inside = columns >= 0
        overlaps = {}
        scan_indices = np.arange(len(store.scans))
        for image_type, values in (
            _sample_voxels(store, scan_indices, columns[inside]).items() if inside.any() else ()
        ):
            if saved := io.extract_group(image_type, self.arrays):
                median = saved["median"][inside]
                if image_type == "mean" and median.any():
                    # The saved scans were divided by their mean over all points, and these by
                    # their mean over the points inside this mask.
                    median = median * (np.abs(saved["median"]).mean() / np.abs(median).mean())
                bits = values > median
                training_bits = np.unpackbits(saved["bits"], axis=1, count=len(inside))[:, inside]
                is_informative = (bits.sum(axis=1) >= _MIN_SET_BITS) & training_bits.any()
                overlaps[image_type] = np.where(
                    is_informative, _compute_max_overlaps(bits, training_bits), np.nan
                )
        return overlaps


class ParticipantsManifest(io.Manifest):
    """The entries of a manifest that restore `TrainingParticipants`, with `SKETCHES_FILE`."""

    ids: list[str]
    identity_hashes: Annotated[list[str], Field(alias="marks")]
    sketch_count: Annotated[int, Field(alias="sketches")]
    row_hashes: Annotated[list[str], Field(alias="row_marks", exclude=True)] = Field(default=[])


@dataclass(frozen=True, eq=False)
class TrainingParticipants:
    """The participants used to train a model, or any model that it was fine-tuned from."""

    ids: frozenset[str] = frozenset()
    identity_hashes: frozenset[str] = frozenset()
    sketches: tuple[ScanSketches, ...] = ()
    row_hashes: frozenset[str] = frozenset()  # of participants table rows; matched but never saved

    def add_participants(self, store: Store, participant_ids: list[str]) -> "TrainingParticipants":
        """Return a copy that also includes the given participants of `store`."""
        hashes = store.roster.compute_identity_hashes()
        return TrainingParticipants(
            ids=self.ids.union(participant_ids),
            identity_hashes=self.identity_hashes.union(
                *(
                    hashes[participant_id]
                    for participant_id in participant_ids + self.find_training_participants(store)
                )
            ),
            sketches=(*self.sketches, ScanSketches.from_store(store, participant_ids)),
        )

    def find_training_participants(self, store: Store) -> list[str]:
        """Return the sorted ids of the participants in `store` who were used in training.

        A participant matches by identity hash, by an identical scan, or by an equal id unless the
        scans show a different brain.
        """
        metadata = store.roster
        training_hashes = self.identity_hashes | self.row_hashes
        matched_ids = {
            participant_id
            for participant_id, hashes in metadata.compute_identity_hashes().items()
            if hashes & training_hashes
        }
        if self.row_hashes and metadata.table.shape[1] > 2:
            rows = metadata.table.itertuples(index=False)
            matched_ids |= {
                row[0] for row in rows if io.compute_fingerprint(*row) in self.row_hashes
            }
        ids_by_scan = np.array([scan.person for scan in metadata.scans])
        has_matching_id = np.isin(ids_by_scan, list(match_ids(metadata.people, self.ids)))
        for sketches in self.sketches:
            overlaps = sketches.compute_overlaps(store)
            mean_overlap = overlaps.get("mean", np.full(len(ids_by_scan), np.nan))
            is_same_scan = (
                np.minimum(overlaps.get("frame", mean_overlap), mean_overlap)
                >= sketches.same_scan_overlap
            )
            # A matching id with an uninformative scan (NaN) counts as the same participant.
            matched_ids.update(
                ids_by_scan[
                    is_same_scan | (has_matching_id & ~(mean_overlap < _SAME_BRAIN_OVERLAP))
                ].tolist()
            )
        if colliding_ids := sorted(set(ids_by_scan[has_matching_id].tolist()) - matched_ids):
            log.warning(
                "The model was trained on participants with the ids %s. Here their directory and "
                "scans differ, so they count as different participants.",
                format_truncated_list(colliding_ids, 3),
            )
        return sorted(matched_ids)

    def save(self, directory: Path) -> None:
        """Write the sketches to `directory`. `to_manifest_fields` returns the other fields."""
        parts = {str(index): sketches.arrays for index, sketches in enumerate(self.sketches)}
        io.save_arrays(directory / SKETCHES_FILE, io.flatten_groups(parts))

    def to_manifest_fields(self) -> dict[str, Any]:
        """Return the keyword arguments for the fields of `ParticipantsManifest`."""
        return {
            "ids": sorted(self.ids),
            "identity_hashes": sorted(self.identity_hashes),
            "sketch_count": len(self.sketches),
        }

    @classmethod
    def load(cls, directory: Path, manifest: ParticipantsManifest) -> "TrainingParticipants":
        """Load the participants that are saved in `directory` and its `manifest`."""
        count = manifest.sketch_count
        arrays = io.load_arrays(directory / SKETCHES_FILE)[0] if count else {}
        return cls(
            ids=frozenset(manifest.ids),
            identity_hashes=frozenset(manifest.identity_hashes),
            sketches=tuple(
                ScanSketches(io.extract_group(str(index), arrays)) for index in range(count)
            ),
            row_hashes=frozenset(manifest.row_hashes),
        )
