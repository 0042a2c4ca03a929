"""The samples of a study design, and their images: one per participant, or per visit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.samples import build_id_columns, get_participant_id
from gpuvae.feature_extractors.base import average_rows_by_group
from gpuvae.store.store import Store

AMPLITUDE = "amplitude"


def list_measures(store: Store) -> dict[str, int]:
    """Return the name of each measure, with the index of its modality."""
    measures = {} if store.recipe.prepare.values == "demeaned" else {"mean": 0}
    if store.is_series:
        measures[AMPLITUDE] = 0
    return measures | {f"mean{index + 1}": index for index in range(1, 1 + len(store.others))}


def _read_amplitudes(store: Store, scans: np.ndarray) -> np.ndarray:
    """Return each voxel's temporal standard deviation, divided by its scan's global scale."""
    rows = np.asarray(store.deviations[[store.scans[index].row for index in scans]])
    is_demeaned = store.recipe.prepare.values == "demeaned"
    global_scales = rows.mean(axis=1) if is_demeaned else store.compute_global_scales(scans)
    return np.asarray(rows / np.maximum(global_scales, 1e-30)[:, None])


@dataclass(frozen=True, eq=False)
class SampleDataset:
    """The samples of `design`, with their images. Arrays and tables have one row per sample."""

    design: StudyDesign

    @cached_property
    def table(self) -> pd.DataFrame:
        """The participants table as text. Its `participant_id` column holds the sample ids."""
        return self.design.get_rows(self.design.has_repeat_visits)

    @cached_property
    def sample_indices(self) -> np.ndarray:
        """For each scan, the index of its sample."""
        return pd.factorize(np.array(self.design.get_sample_ids(self.design.has_repeat_visits)))[0]

    @cached_property
    def participant_ids(self) -> np.ndarray:
        return np.array(
            [get_participant_id(sample_id) for sample_id in self.table["participant_id"]]
        )

    @cached_property
    def group_ids(self) -> np.ndarray:
        return np.array([self.design.group_ids[name] for name in self.participant_ids])

    @cached_property
    def frame_counts(self) -> np.ndarray:
        """The total frame count of each sample. A scan that is not yet prepared counts as one."""
        return np.bincount(self.sample_indices, self.design.scans["frames"].fillna(1))

    @property
    def id_columns(self) -> pd.DataFrame:
        """`participant_id`, and `session` if any participant has several visits."""
        return pd.DataFrame(
            build_id_columns(self.table["participant_id"].tolist(), self.design.scans)
        )

    def merge_reasons(self, scan_reasons: list[str]) -> np.ndarray:
        """Return each sample's rejection reason: that of any of its scans, or ""."""
        return pd.Series(scan_reasons).groupby(self.sample_indices).max().to_numpy(object)

    def read_images(self, store: Store, measure: str) -> np.ndarray:
        """Read the `measure` images (n_samples, n_voxels), averaging each sample's scans."""
        store = store.get_modality(list_measures(store)[measure])
        scans = np.arange(len(store.scans))
        rows = (
            _read_amplitudes(store, scans)
            if measure == AMPLITUDE
            else store.read_mean_images(scans)
        )
        return np.asarray(average_rows_by_group(rows, self.sample_indices))
