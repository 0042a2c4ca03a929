"""Latents: each view's encoded volumes, on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuvae import io
from gpuvae.config.recipe import Recipe
from gpuvae.display import SummaryMixin
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.io.migration import upgrade_latent_keys
from gpuvae.loaders.dataset import get_scan_and_frame_indices, get_scan_spans
from gpuvae.runtime.arrays import Array, Table, to_host
from gpuvae.runtime.backend import Backend, select_backend
from gpuvae.store.metadata import SavedScanMetadata, ScanMetadata
from gpuvae.views import VIEWS

LATENTS_FILE = "latents.safetensors"
MIRRORED = "mirrored"


class LatentsManifest(io.Manifest):
    """The manifest of saved latents. `Latents` describes the fields."""

    artifact_type = "latents"

    roster: SavedScanMetadata
    model: str
    seen: tuple[str, ...]
    recipe: Recipe
    fingerprint: str
    model_fingerprint: str
    store_fingerprint: str
    store: str  # relative to the latents' directory


@dataclass(frozen=True, repr=False, eq=False)
class Latents(SummaryMixin):
    """The latents of every view of a store.

    `latents[view]` is a float32 array (n_volumes, latent_dim): CuPy on a GPU, otherwise NumPy. Its
    rows are ordered by scan and then by frame, and `rows(view)` identifies them.
    """

    arrays: dict[str, Array]
    mirrored: dict[str, Array]  # of the left-right mirror images, for the views that have them
    roster: ScanMetadata  # the scans and participants of the store
    model: str  # the `model` column of scores.tsv
    seen: tuple[str, ...]  # ids of the encoder's training participants
    recipe: Recipe
    backend: Backend
    store: tuple[str, str]  # its directory and fingerprint
    fingerprint: str
    # Per view: the test scans, their mean squared errors, and the variance of their volumes.
    reconstruction: Mapping[str, Any]
    model_fingerprint: str = ""  # empty if the model is unknown
    local_views: tuple[str, ...] = ()  # those whose latents each describe one patch

    def __getitem__(self, view: str) -> Array:
        return self.arrays[view]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def get_view_latents(
        self, view: str, scan_indices: np.ndarray | slice = slice(None)
    ) -> ViewLatents:
        """Return the view's latents, with the row spans of the selected scans."""
        spans = get_scan_spans(self.roster, VIEWS[view].has_time)[scan_indices]
        return ViewLatents(self[view], spans, self.mirrored.get(view))

    def get_scan_and_frame_indices(self, view: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the scan index and the frame index of each row of the view, each (n_volumes,)."""
        return get_scan_and_frame_indices(self.roster, VIEWS[view].has_time)

    def _build_id_columns(self, view: str) -> dict[str, Any]:
        scan_indices, frame_indices = self.get_scan_and_frame_indices(view)
        participant_ids = np.array([scan.person for scan in self.roster.scans], dtype=object)
        return {
            "person": participant_ids[scan_indices].tolist(),
            "scan": scan_indices.astype(int),
            "frame": frame_indices.astype(int),
        }

    def rows(self, view: str) -> Table:
        """Return a table of each row's `person` (participant id), `scan` (index) and `frame`."""
        return self.backend.build_table(self._build_id_columns(view))

    def table(self, view: str) -> Table:
        """Return `rows(view)` plus latent columns z0, z1, ...: cuDF on a GPU, else pandas."""
        names = [f"z{index}" for index in range(self[view].shape[1])]
        return self.backend.build_table_from_matrix(
            self[view], names, **self._build_id_columns(view)
        )

    def build_summary(self) -> dict[str, object]:
        shapes = {
            view: f"{len(array):,} volumes x {array.shape[1]:,} latents"
            for view, array in self.arrays.items()
        }
        participants = f"{len(self.roster.people)} ({len(self.seen)} used in training)"
        return {
            "model": self.model,
            "participants": participants,
            **shapes,
            "arrays": self.backend.array_library,
        }

    def save_arrays(self, directory: Path) -> None:
        """Write the latents and the reconstruction errors to `LATENTS_FILE` in `directory`."""
        arrays = self.arrays | io.flatten_groups({MIRRORED: self.mirrored})
        io.require_disk_space(
            directory, sum(array.nbytes for array in arrays.values()), "the latents"
        )
        on_host = {name: to_host(array) for name, array in arrays.items()}
        metadata = {
            "views": list(self.arrays),
            "reconstruction": self.reconstruction,
            "local_views": self.local_views,
        }
        io.save_arrays(directory / LATENTS_FILE, on_host, **metadata)


def load_latent_arrays(
    directory: Path, backend: Backend
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Any], list[str]]:
    """Return the latents, mirrored latents and reconstruction errors by view, and local views."""
    saved, metadata = io.load_arrays(directory / LATENTS_FILE, memory_map=True)
    arrays = {name: backend.xp.asarray(array) for name, array in upgrade_latent_keys(saved).items()}
    views = {view: arrays[view] for view in metadata["views"]}
    mirrored = io.extract_group(MIRRORED, arrays)
    return views, mirrored, metadata["reconstruction"], metadata.get("local_views", [])


def load_latents(folder: io.PathLike, device: str = "auto") -> Latents:
    """Load the latents that `encode` saved in the directory `folder` onto `device`."""
    path = Path(folder).expanduser()
    backend = select_backend(device)
    manifest = io.read_manifest(path, LatentsManifest)
    arrays, mirrored, reconstruction, local_views = load_latent_arrays(path, backend)
    store = str((path / manifest.store).resolve()), manifest.store_fingerprint
    return Latents(
        arrays,
        mirrored,
        ScanMetadata.from_saved(manifest.roster),
        manifest.model,
        manifest.seen,
        manifest.recipe,
        backend,
        store,
        manifest.fingerprint,
        reconstruction,
        manifest.model_fingerprint,
        tuple(local_views),
    )
