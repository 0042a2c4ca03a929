"""The output of `features`: a TSV file, any networks, and a JSON sidecar that is their manifest."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpuvae
from gpuvae import io
from gpuvae.errors import OutputError
from gpuvae.io.output_record import OutputRecord
from gpuvae.latents.export import ColumnDescriptions
from gpuvae.latents.latents import Latents
from gpuvae.store.space import Space
from gpuvae.workflow.overwrite import OutputRequest, require_replaceable

_GENERATOR = "gpuvae features"
_NETWORKS_SUFFIX = "_networks"
_TIME_SERIES_SUFFIX = "_timeseries.tsv"
_ID_DESCRIPTIONS = {"participant_id": "The scans of one row are averaged.", "session": "The visit."}


@dataclass(frozen=True, eq=False)
class NetworkOutputs:
    """A model's spatial networks, and their time series in each scan."""

    space: Space
    maps: np.ndarray  # (n_networks, n_voxels)
    table: pd.DataFrame  # as networks.tsv
    scan_ids: pd.DataFrame  # a row of text columns for each scan
    series: list[np.ndarray]  # each scan's (n_frames, n_networks)

    @staticmethod
    def list_suffixes(space: Space) -> list[str]:
        """Return what follows the feature table's stem in the name of each file."""
        map_suffixes = (_NETWORKS_SUFFIX + suffix for suffix in space.file_suffixes)
        return [_TIME_SERIES_SUFFIX, f"{_NETWORKS_SUFFIX}.tsv", *map_suffixes]


def _append_to_stem(path: Path, suffix: str) -> Path:
    return path.with_name(path.stem + suffix)


def _write_blocks(
    path: Path, ids: pd.DataFrame, columns: Iterable[str], blocks: Iterable[np.ndarray]
) -> None:
    """Write a TSV file of `blocks` (n_rows, n_columns), each beside its row of the text `ids`."""
    # pandas is slow on so many values, so it formats only the ids.
    header = io.format_tsv(ids.head(0))
    with path.open("w", -1, "utf-8", newline="") as file:
        file.write("\t".join([header.removesuffix("\n"), *columns]) + "\n")
        for index, block in enumerate(blocks):
            cells = io.format_tsv(ids.iloc[[index]]).removeprefix(header).removesuffix("\n")
            row_format = "\t%.6g" * block.shape[1] + "\n"
            file.writelines(cells + row_format % tuple(row) for row in block.tolist())


@dataclass(frozen=True)
class FeatureTable:
    """A table of features whose lock is held."""

    path: Path
    request: OutputRequest
    paths: list[Path]  # the table, then the network files beside it
    previous_paths: list[Path]  # the same, of the table that this one replaces

    def _write_networks(self, networks: NetworkOutputs) -> None:
        """Write the time series, the table and the maps of `networks` beside the features."""
        columns = ["frame", *(f"network_{number}" for number in networks.table["network"])]
        blocks = (np.c_[np.arange(len(series)), series] for series in networks.series)
        with io.write_atomically(_append_to_stem(self.path, _TIME_SERIES_SUFFIX)) as temporary_path:
            _write_blocks(temporary_path, networks.scan_ids, columns, blocks)
        io.write_table(_append_to_stem(self.path, f"{_NETWORKS_SUFFIX}.tsv"), networks.table)
        networks.space.save_image(networks.maps, _append_to_stem(self.path, _NETWORKS_SUFFIX))

    def write(
        self,
        ids: pd.DataFrame,
        values: np.ndarray,
        columns: ColumnDescriptions,
        model_fingerprint: str,
        latents: Latents,
        networks: NetworkOutputs | None,
    ) -> None:
        """Write the text columns `ids` beside `values` (n_rows, n_columns), then other files."""
        with io.write_atomically(self.path) as temporary_path:
            _write_blocks(temporary_path, ids, columns, values[:, None])
            if networks:
                self._write_networks(networks)
        for path in set(self.previous_paths).difference(self.paths):
            path.unlink(missing_ok=True)
        record = self.request.build_record(latents.roster.scans, self.paths)
        generator = {"Name": _GENERATOR, "Version": gpuvae.__version__, "Model": model_fingerprint}
        sidecar: dict[str, Any] = {"GeneratedBy": generator | {"Record": record.model_dump()}}
        sidecar |= {name: {"Description": _ID_DESCRIPTIONS[name]} for name in ids.columns}
        training_ids = sorted(set(latents.seen).intersection(ids["participant_id"]))
        sidecar["participant_id"]["SeenInTraining"] = training_ids
        entries = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (sidecar | columns).items())
        io.write_text(self.path.with_suffix(".json"), "{\n" + ",\n".join(entries) + "\n}\n")


def _read_generator(sidecar: Path) -> dict[str, Any]:
    """Return the sidecar's `GeneratedBy` entry, or nothing if `features` did not write it."""
    try:
        generator = json.loads(sidecar.read_bytes())["GeneratedBy"]
        return dict(generator) if generator["Name"] == _GENERATOR else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _read_record(generator: dict[str, Any], path: Path) -> OutputRecord | None:
    """Return the record in `generator`, with its files named after the table's current `path`."""
    if not generator.get("Record"):
        return None
    record = OutputRecord.model_validate(generator["Record"])
    # The files may have been renamed. The table has the shortest name.
    saved_name = min(record.table_checksums, key=len)
    checksums = {path.name: record.table_checksums.pop(saved_name)}
    for name, checksum in record.table_checksums.items():
        checksums[path.stem + Path(name).name.removeprefix(Path(saved_name).stem)] = checksum
    return record.model_copy(update={"table_checksums": checksums})


@contextmanager
def open_feature_table(
    out: io.PathLike, request: OutputRequest, suffixes: Sequence[str] = ()
) -> Iterator[FeatureTable]:
    """Lock the table `out`, and apply the overwrite rule to it and to its stem plus `suffixes`.

    Raises:
        OutputError: If `out` is not a .tsv file, is in use, or may not be replaced. A file that
            `features` did not write is never replaced.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() != ".tsv":
        raise OutputError(f"{path}: expected the name of a .tsv file, such as features.tsv.")
    sidecar = path.with_suffix(".json")
    with io.lock_output(path, path.with_name(f".gpuvae.{path.stem}.lock")):
        generator = _read_generator(sidecar)
        record = _read_record(generator, path)
        names = record.table_checksums if record else [path.name] if generator else []
        previous_paths = [path.with_name(name) for name in names]
        paths = [path, *(_append_to_stem(path, suffix) for suffix in suffixes)]
        for candidate in paths if generator else [*paths, sidecar]:
            if candidate.exists() and candidate not in previous_paths:
                raise OutputError(
                    f"{candidate} is not an earlier table of features, or listed in the sidecar "
                    "of one. Move it, or choose another --out."
                )
        if any(map(Path.exists, previous_paths)):
            require_replaceable(path, record, request, path.parent)
        yield FeatureTable(path, request, paths, previous_paths)
