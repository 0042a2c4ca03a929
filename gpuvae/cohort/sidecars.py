"""Find the files that accompany a scan: its JSON sidecars, confounds and brain mask."""

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuvae.cohort.hemispheres import remove_hemisphere_label
from gpuvae.cohort.image_header import normalize_tr
from gpuvae.cohort.paths import (
    ACQUISITION_ENTITIES,
    EXTENSION,
    SPATIAL_ENTITIES,
    get_stem,
    is_gifti,
    is_mgh,
    is_same_label,
    parse_entities,
)
from gpuvae.cohort.surface_header import ScanHeader
from gpuvae.errors import ScanFileError

_CONFOUNDS = re.compile(r"[-_.]?(desc-)?confounds(_timeseries|_regressors)?\.tsv$")
_IMAGE = re.compile(r"\.(nii|hdr|mgh|mgz|gii)(\.gz|\.bz2)?$", re.IGNORECASE)
_MAX_TIMING_JITTER = 0.02  # as a fraction of the mean interval between frames


def find_brain_mask(path: Path) -> Path | None:
    """Return the BIDS brain mask beside the scan at `path`, or None if none is present.

    A mask named with all of the scan's entities is preferred. Otherwise the mask needs only those
    that identify the acquisition and the grid, so `label-GM` or `stat-alff` is disregarded.
    """
    entities = parse_entities(path)
    specific_keys = entities.keys() - {"desc", "echo", "suffix"}
    for keys in (specific_keys, ACQUISITION_ENTITIES + SPATIAL_ENTITIES) if entities else ():
        prefix = "_".join(f"{key}-{value}" for key, value in entities.items() if key in keys)
        for extension in (".nii.gz", ".nii"):
            if (mask_path := path.with_name(f"{prefix}_desc-brain_mask{extension}")).is_file():
                return mask_path
    return None


def _compute_frame_interval(onsets: Sequence[float]) -> float | None:
    """Return the interval between a sidecar's `VolumeTiming` onsets, or None if it varies."""
    intervals = np.diff(np.array(onsets, dtype=float))
    if not len(intervals) or not np.allclose(intervals, intervals.mean(), _MAX_TIMING_JITTER):
        return None
    return float(intervals.mean())


@dataclass(frozen=True)
class ConfoundsFiles:
    """The candidate confounds files of a scan, and whether the match is unambiguous."""

    paths: tuple[Path, ...] = ()
    is_unambiguous: bool = True


def _get_acquisition_key(path: Path) -> tuple[str, ...]:
    """Return the key that a scan's file name shares with that of its confounds file."""
    entities = parse_entities(path)
    if not entities:
        stem = get_stem(path.with_name(_CONFOUNDS.sub(".tsv", path.name)))
        return (remove_hemisphere_label(stem) if is_gifti(path) or is_mgh(path) else stem,)
    if "run" in entities:
        entities["run"] = entities["run"].lstrip("0")
    return tuple(entities.get(key, "") for key in ACQUISITION_ENTITIES)


def _has_consistent_entities(first: Path, second: Path, keys: Sequence[str]) -> bool:
    """Return whether the file names agree on each entity in `keys` that both contain."""
    first_entities = parse_entities(first)
    second_entities = parse_entities(second)
    return all(
        is_same_label(first_entities[key], second_entities[key])
        for key in keys
        if key in first_entities and key in second_entities
    )


class SidecarIndex:
    """Finds the sidecars and confounds files of `scans`, listing each directory only once."""

    def __init__(self, root: Path, scans: Sequence[Path]) -> None:
        # A subdirectory of a dataset still inherits from the dataset's root.
        dataset_roots = (
            parent
            for parent in (root, *root.parents)
            if (parent / "dataset_description.json").is_file()
        )
        self._dataset_root = next(dataset_roots, root)
        self._scans_by_directory = defaultdict(list)
        for path in scans:
            self._scans_by_directory[path.parent].append(path)
        self._get_names = functools.cache(self._list_directory)
        self._get_sidecars = functools.cache(self._index_sidecars)
        self._get_confounds = functools.cache(self._index_confounds)

    @staticmethod
    def _list_directory(directory: Path) -> list[str]:
        try:
            return sorted(name for name in os.listdir(directory) if not name.startswith("."))
        except OSError:  # a directory may be traversable but not readable
            return []

    def _index_sidecars(self, directory: Path) -> dict[str, list[tuple[dict[str, str], Path]]]:
        """Map `sub` labels ('' for none) to sidecars' (entities, path), most specific first."""
        by_label = defaultdict(list)
        for name in self._get_names(directory):
            if name.endswith(".json"):
                *pairs, suffix = name.removesuffix(".json").split("_")
                entities = {key: value for key, _, value in (pair.partition("-") for pair in pairs)}
                by_label[entities.get("sub", "")].append(
                    (entities | {"suffix": suffix}, directory / name)
                )
        return {label: sorted(items, key=lambda f: -len(f[0])) for label, items in by_label.items()}

    def _find_inherited_sidecars(self, path: Path) -> list[Path]:
        """Return the sidecars that apply to a scan by BIDS inheritance, nearest first."""
        entities = parse_entities(path)
        directories = [
            directory for directory in path.parents if directory.is_relative_to(self._dataset_root)
        ]
        return [
            sidecar
            for directory in (directories or [path.parent] if entities else [])
            for label in (entities.get("sub", ""), "")
            for required_entities, sidecar in self._get_sidecars(directory).get(label, [])
            if required_entities.items() <= entities.items()
        ]

    def read_tr(self, path: Path, header: ScanHeader) -> float | None:
        """Return the TR in seconds of the scan at `path`: the nearest sidecar's, else `header`'s.

        Returns None for a 3D scan, an unknown TR, or a `VolumeTiming` that is unevenly spaced.

        Raises:
            ScanError: A sidecar that applies to the scan cannot be read.
        """
        if header.frames == 1:
            return None
        # A surface file's sidecar may keep its type, as `bold.dtseries.json` does.
        stems = dict.fromkeys([get_stem(path), EXTENSION.sub("", path.name)])
        adjacent = filter(os.path.lexists, (path.with_name(f"{stem}.json") for stem in stems))
        for sidecar in [*adjacent, *self._find_inherited_sidecars(path)]:
            try:
                metadata = json.loads(sidecar.read_bytes())
                if onsets := metadata.get("VolumeTiming"):
                    return normalize_tr(_compute_frame_interval(onsets))
                if (tr := metadata.get("RepetitionTime")) is not None:
                    return normalize_tr(float(tr)) or header.tr
            except (OSError, ValueError, TypeError, AttributeError) as error:
                raise ScanFileError(
                    sidecar,
                    f"this sidecar cannot be read ({error}), so the TR is unknown. "
                    "Repair it, fetch it with `datalad get`, or delete it.",
                ) from error
        return header.tr

    def _index_confounds(
        self, directory: Path
    ) -> tuple[dict[tuple[str, ...], list[Path]], list[Path]]:
        """Return a directory's confounds files by acquisition, and those that match no image."""
        by_acquisition = defaultdict(list)
        for name in filter(_CONFOUNDS.search, self._get_names(directory)):
            by_acquisition[_get_acquisition_key(directory / name)].append(directory / name)
        images = filter(_IMAGE.search, self._get_names(directory)) if by_acquisition else ()
        image_keys = {_get_acquisition_key(directory / name) for name in images}
        unmatched = [
            path for key, paths in by_acquisition.items() if key not in image_keys for path in paths
        ]
        return by_acquisition, unmatched

    def find_confounds_files(self, path: Path) -> ConfoundsFiles:
        """Return the candidate confounds files in the directory of the scan at `path`."""
        by_acquisition, unmatched = self._get_confounds(path.parent)
        if matches := by_acquisition.get(_get_acquisition_key(path)):
            # HALFpipe writes one file for each of its settings.
            consistent = [
                file for file in matches if _has_consistent_entities(path, file, ("setting", "reg"))
            ]
            return ConfoundsFiles(tuple(consistent or matches), is_unambiguous=len(consistent) == 1)
        candidates = tuple(
            file for file in unmatched if _has_consistent_entities(path, file, ACQUISITION_ENTITIES)
        )
        is_only_pair = len(candidates) == 1 and len(self._scans_by_directory[path.parent]) == 1
        return ConfoundsFiles(candidates, is_unambiguous=is_only_pair or not candidates)
