"""Every sample's z maps, scores and p-value, and the files that hold them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.normative.dataset import SampleDataset
from gpuvae.normative.model import MeasureMaps
from gpuvae.normative.norm import Norm
from gpuvae.normative.overlap import OverlapResults
from gpuvae.normative.samples import Samples
from gpuvae.normative.scores import Z_THRESHOLD
from gpuvae.runtime.threads import map_in_threads
from gpuvae.store.space import Space
from gpuvae.store.store import Store


@dataclass(frozen=True, eq=False)
class Deviations:
    """The z maps, scores and p-values from one call of `deviations`.

    Attributes:
        dataset: All samples.
        samples: Those that were mapped. `maps` and `p_values` have a row for each of these.
        maps: By measure.
        rejection_reasons: For each of `dataset`, why it has no result, or "".
        is_reference: For each of `dataset`, whether the norm was fitted or adapted to it.
    """

    norm: Norm
    store: Store
    dataset: SampleDataset
    samples: Samples
    maps: dict[str, MeasureMaps]
    p_values: np.ndarray
    rejection_reasons: np.ndarray
    is_reference: np.ndarray

    @cached_property
    def mapped_indices(self) -> np.ndarray:
        """The index in `dataset` of each of `samples`."""
        return np.flatnonzero(self.rejection_reasons == "")

    def get_store(self, measure: str) -> Store:
        return self.store.get_modality(self.norm.measures[measure].modality_index)

    def get_space(self, measure: str) -> Space:
        """Return the space of `measure`, which writes maps in the format of the mapped scans."""
        return self.get_store(measure).space

    @cached_property
    def file_stems(self) -> list[str]:
        """The start of each mapped sample's file names."""
        ids = self.dataset.id_columns
        stems = ids["participant_id"].map(io.make_safe_filename)
        if "session" in ids:
            # Visits that are listed in a table may have no name, or the same one.
            order = (ids.groupby("participant_id").cumcount() + 1).astype(str)
            is_named = (ids["session"] != "") & ~ids.duplicated(keep=False)
            labels = ("ses-" + ids["session"].map(io.make_safe_filename)).where(
                is_named, "visit-" + order
            )
            stems = stems.where(~ids["participant_id"].duplicated(keep=False), stems + "_" + labels)
        return stems[self.mapped_indices].tolist()

    def _get_suffix(self, measure: str) -> str:
        """Return the file and column suffix of `measure`, which is empty for the first measure."""
        return "" if measure == next(iter(self.maps)) else f"_{measure}"

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rows of deviations.tsv."""
        scores = np.max([maps.scores for maps in self.maps.values()], axis=0)
        columns = {
            "score": scores.max(axis=1),
            "p_value": self.p_values,
            "centile": 100 * (1 - self.p_values),
            "focal_score": scores[:, 0],
            "diffuse_score": scores[:, 1] if self.norm.has_site_models else np.nan,
        }
        for name, maps in self.maps.items():
            suffix = self._get_suffix(name)
            columns[f"share_above{suffix}"] = (maps.focal_z > Z_THRESHOLD).mean(axis=1)
            columns[f"share_below{suffix}"] = (maps.focal_z < -Z_THRESHOLD).mean(axis=1)
        if len(self.maps) > 1:
            columns |= {f"score_{name}": m.scores.max(axis=1) for name, m in self.maps.items()}
        results = pd.DataFrame(columns, self.mapped_indices).astype(float).round(6)
        suffix = self.store.space.file_suffixes[0]  # the left hemisphere's, if each has a file
        results["map"] = [f"maps/{stem}_z{suffix}" for stem in self.file_stems]
        results["plain_map"] = "plain_" + results["map"]
        notes = pd.Series(self.rejection_reasons, dtype="string").replace("", None)
        table = self.dataset.id_columns.assign(reference=self.is_reference)
        return table.join(results).assign(note=notes)

    def write(self, directory: Path, overlaps: OverlapResults) -> None:
        """Write the table, each sample's maps, and the maps of `overlaps`."""
        jobs = []
        for measure, maps in self.maps.items():
            rows: dict[str, np.ndarray] = {}
            for stem, focal, plain in zip(self.file_stems, maps.focal_z, maps.plain_z, strict=True):
                name = f"{stem}{self._get_suffix(measure)}_z"
                rows |= {f"maps/{name}": focal, f"plain_maps/{name}": plain}
            for group, by_measure in overlaps.maps.items():
                stem = f"overlap/{io.make_safe_filename(group)}_{measure}"
                rows |= {f"{stem}_{name}": row for name, row in by_measure[measure].list_maps()}
            jobs += [(self.get_space(measure), row, directory / stem) for stem, row in rows.items()]
        list(map_in_threads(lambda job: job[0].save_image(*job[1:]), jobs))
        io.write_table(directory / "deviations.tsv", self.table)
