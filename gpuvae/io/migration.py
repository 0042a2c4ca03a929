"""Upgrade the metadata and arrays of formats 1 and 2 to the current format."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gpuvae.io.arrays import load_arrays
from gpuvae.io.hashing import make_safe_filename
from gpuvae.io.output_record import FITTED_NORM, FULL_RESULTS, STORE_FILES, match_files

_CONTENT_DIGEST_LENGTH = 24  # a model's other hashes were of ids, directories and table rows
_STAGE_FILES = ("gpuvae.json", ".gpuvae.lock", "*.safetensors", "history.tsv", "recipe.toml")
_RUN_FILES = (
    *("store/gpuvae.json", "store/space.safetensors", "store/journal-*.jsonl"),
    *(f"store/{name}.npy" for name in ("means", "deviations", "frames")),
    *(
        f"{subdirectory}/{name}"
        for subdirectory in (
            "models/fold-*",
            "latents/fold-*",
            "baselines/fold-*/*",
            "outcomes/fold-*",
        )
        for name in _STAGE_FILES
    ),
    *(f"{name}.tsv" for name in ("comparisons", "permutations", "sites", "age_gap")),
    *("identification.tsv", "scores.tsv", "predictions.tsv", "recipe.toml", "report.html"),
    *("reconstruction.tsv", "scan_errors.tsv"),
)
# Format 2 did not list what these commands wrote.
_UNLISTED_FILES = {
    "prediction": (
        *(f"{name}.tsv" for name in ("predictions", "scores", "age_gap", "gap_comparison")),
        *("left_out.tsv", "report.html"),
        *(f"store/{pattern}" for pattern in STORE_FILES),
    ),
    "sweep": ("sweep.tsv", "*_sweep.png", "*_sweep.pdf"),
}
# For each artifact type, the nested manifest that lists its scans.
_SCAN_MANIFESTS = {
    "run": "latents/fold-0/gpuvae.json",
    "sweep": "*/latents/fold-0/gpuvae.json",
    "prediction": "store/gpuvae.json",
    "deviations": "store/gpuvae.json",
}
_FIRST_FRAME_DIGEST_LENGTH = 16
_SITE_COLUMNS = ("site", "site_id", "site_name", "centre", "center", "scanner")


def _list_map_files(records: list[dict[str, Any]], prefix: str) -> list[str]:
    suffixes = ("", "_unthresholded", "_significant")
    return [f"{prefix}{record['stem']}{suffix}.nii.gz" for record in records for suffix in suffixes]


def _list_figure_files(stems: list[str], prefix: str) -> list[str]:
    return [f"{prefix}{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf")]


def _list_run_files(directory: Path, metadata: dict[str, Any]) -> list[str]:
    """Return the relative paths of a format 1 run's files, which its manifest did not list."""
    recipe = metadata["recipe"]
    charts = ("scores", "predictions", "sites")
    stems = [
        f"{make_safe_filename(name)}_{chart}"
        for name in recipe["probe"]["targets"]
        for chart in charts
    ]
    stems += [f"{record['stem']}_map" for record in metadata["maps"]]
    stems += [f"latent_map_{view}" for view in recipe["model"]["views"]]
    names = match_files(directory, _RUN_FILES)
    return (
        names + _list_map_files(metadata["maps"], "maps/") + _list_figure_files(stems, "figures/")
    )


def upgrade_format_1(
    directory: Path, artifact_type: str, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Upgrade a format 1 manifest's `metadata` to format 2 in place, and return it."""
    if "recipe" in metadata:
        metadata["recipe"]["prepare"]["values"] = "scanner"  # format 1 normalised every scan
    if artifact_type == "model":
        metadata.setdefault("ids", metadata["people"])
        identity_hashes = metadata["marks"]
        metadata["marks"] = [
            digest for digest in identity_hashes if len(digest) == _CONTENT_DIGEST_LENGTH
        ]
        metadata["row_marks"] = [
            digest for digest in identity_hashes if len(digest) != _CONTENT_DIGEST_LENGTH
        ]
    if artifact_type == "run":
        probe = metadata["recipe"]["probe"]
        # The settings that reproduce format 1's scores.
        probe["verbatim"] = probe["targets"] + probe["confounds"]
        probe["positive"] = ["last"]
        probe["segment_frames"] = 0
        metadata["files"] = _list_run_files(directory, metadata)
    if artifact_type == "contrast":
        stems = [record["stem"] for record in metadata["maps"]]
        metadata["files"] = _list_map_files(metadata["maps"], "") + _list_figure_files(stems, "")
    return metadata


def _convert_image_limits(limits: dict[str, float]) -> dict[str, Any]:
    sharpness = limits.get("least sharpness"), limits.get("most sharpness")
    return {
        "peak": limits["peak"],
        "min_correlation": 0.6 * limits["correlation"] if limits["correlation"] > 0.3 else -1,
        "median_distance": limits["distance"],
        "level_range": (limits["least size"], limits["most size"]),
        "sharpness_range": None if None in sharpness else sharpness,
    }


def _convert_covariate(covariate: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": covariate["name"],
        "classes": covariate["classes"],
        "value_range": covariate["reach"] or None,
        "is_open": covariate["name"].lower().replace(" ", "_") in _SITE_COLUMNS,
    }


def _build_single_site(directory: Path) -> dict[str, Any]:
    """Return the manifest entries that make a format 2 norm's intercept its only site."""
    reference_count = len(load_arrays(directory / "space.safetensors")[0]["scores"])
    sites = {
        "columns": [],
        "levels": [[]],
        "counts": [reference_count],
        "frame_ranges": [[0, math.inf]],
    }
    return {"sites": sites, "has_site_models": False}


def _read_run_scans(directory: Path) -> dict[str, Any]:
    """Return a run's scan metadata and store fingerprint, which only its latents recorded."""
    try:
        latents = json.loads((directory / _SCAN_MANIFESTS["run"]).read_bytes())["facts"]
        return {key: latents[key] for key in ("roster", "store_fingerprint")}
    except (OSError, ValueError, KeyError, TypeError):  # its tables still open
        return {"roster": None, "store_fingerprint": ""}


def upgrade_format_2(
    directory: Path, artifact_type: str, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Return a format 2 manifest's `metadata`, which it modifies, in the current format."""
    if artifact_type == "run":
        metadata |= _read_run_scans(directory)
    if metadata.get("roster"):
        _upgrade_scan_metadata(metadata["roster"])
    if artifact_type == "model":
        metadata = {"sketches": 0, "store_fingerprint": "", "levels": (), **metadata}
        metadata["contract"] = {}
    if artifact_type == "latents":
        metadata["model_fingerprint"] = ""
    if artifact_type in ("run", "contrast"):
        metadata.setdefault("results", None)
    if artifact_type == "sweep":
        metadata["stores"] = {}
    if artifact_type == "norm":
        metadata |= _build_single_site(directory)
    if artifact_type in _SCAN_MANIFESTS:
        metadata["record"] = _read_output_record(directory, artifact_type)
    if artifact_type in ("predictor", "norm"):
        limits = (value for key, value in metadata.items() if key.startswith("limits"))
        targets = metadata.get("targets", ())
        metadata["contract"] = {
            "is_series": metadata["is_series"],
            "images": list(map(_convert_image_limits, limits)),
            "columns": [{"name": name, "classes": classes} for name, classes, *_ in targets]
            + list(map(_convert_covariate, metadata.get("covariates", ()))),
        }
    if artifact_type in _UNLISTED_FILES:
        metadata["files"] = match_files(directory, _UNLISTED_FILES[artifact_type])
    return metadata


def _read_output_record(directory: Path, artifact_type: str) -> dict[str, Any] | None:
    """Return a format 2 output's scan digests and products for the overwrite check.

    Returns None if they cannot be read.
    """
    digests: dict[str, list[str]] = {}
    try:
        manifest = json.loads(min(directory.glob(_SCAN_MANIFESTS[artifact_type])).read_bytes())
        for scan in manifest["facts"]["roster"]["scans"]:
            digests.setdefault(scan["person"], []).append(
                scan["content"][:_FIRST_FRAME_DIGEST_LENGTH]
            )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    has_norm = (directory / "norm/gpuvae.json").exists()
    products = [FITTED_NORM] * has_norm + [FULL_RESULTS] * (artifact_type == "run")
    return {"scan_digests": digests, "products": products}


def upgrade_metadata(
    directory: Path, artifact_type: str, version: int, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Upgrade the manifest `metadata` of `directory` from format `version`, modifying it."""
    if version == 1 and metadata:
        metadata = upgrade_format_1(directory, artifact_type, metadata)
    if version <= 2:
        metadata = upgrade_format_2(directory, artifact_type, metadata)
    upgrade_exclusions(metadata.get("left_out", ()))
    return metadata


def upgrade_vae_weights(arrays: dict[str, Any], expected_keys: Iterable[str]) -> dict[str, Any]:
    """Add a blending weight of 0 to a format 2 mixture VAE, which did not blend its regions."""
    key = "vae.neighbour"
    return {key: np.zeros((), np.float32), **arrays} if key in expected_keys else arrays


def upgrade_regression_keys(tensors: dict[str, Any]) -> dict[str, Any]:
    """Give a format 2 norm's voxelwise regression its intercept as its `mean` image."""
    return {"mean": tensors["slopes"][0], **tensors}


def upgrade_latent_keys(arrays: dict[str, Any]) -> dict[str, Any]:
    """Rename format 1's key `mirrored` to `mirrored/mean`, the only view that it could mirror."""
    return {
        "mirrored/mean" if name == "mirrored" else name: array for name, array in arrays.items()
    }


# Formats 1 and 2 packed a participant's visits into one row of the table.
_VISIT_SEPARATOR = " \u2192 "
_CONFLICT_SEPARATOR = " \u2260 "
_CONFLICT_CELL = "\0conflicting rows"  # as format 3 saves `cohort.samples.CONFLICT`


def _get_visit_cell(parts: list[str], visit: int) -> str | None:
    """Return the value at `visit` of a packed cell's `parts`: text, None or the conflict marker."""
    cell = parts[0] if len(parts) == 1 else parts[visit] if visit < len(parts) else "n/a"
    return None if cell == "n/a" else _CONFLICT_CELL if _CONFLICT_SEPARATOR in cell else cell


def _upgrade_scan_metadata(saved: dict[str, Any]) -> None:
    """Upgrade the scans under `roster` in place, and expand its table to a row for each visit."""
    visit_counts: dict[str, int] = defaultdict(lambda: 1)
    for scan in saved["scans"]:
        visit_count = (scan.get("visit") or 0) + 1
        visit_counts[scan["person"]] = max(visit_counts[scan["person"]], visit_count)
        if scan.get("was_regressed") is None:  # format 1 shows it only by the measured motion
            scan["was_regressed"] = scan["mean_fd"] is not None
    origin = saved.setdefault("origin", None)
    table = saved.pop("table")
    rows = []
    for participant_id, *cells in table["data"]:
        parts = [("n/a" if cell is None else cell).split(_VISIT_SEPARATOR) for cell in cells]
        part_count = max(map(len, parts), default=1)
        if origin and part_count > visit_counts[participant_id]:
            # A label may contain the separator. This makes `probe` read the source table again.
            origin["digest"] = ""
        rows += [
            [participant_id, *(_get_visit_cell(cell_parts, visit) for cell_parts in parts)]
            for visit in range(max(part_count, visit_counts[participant_id]))
        ]
    saved["visits"] = {"columns": table["columns"], "data": rows}


# The values of `ExclusionReason`, by the start of the message that was saved without one.
_EXCLUSION_REASONS = {
    "no row in the participants table": "no_table_row",
    "no row for this session": "no_session_row",
    "no scan": "no_scan",
    "excluded by id": "excluded_id",
    "outside the selection": "not_selected",
    "a concatenation of runs": "concatenation",
    "a copy of another": "copy",
    "lacks one of the kinds": "missing_modality",
    "missing modality": "missing_modality",
    "mean displacement": "motion",
}


def upgrade_exclusions(exclusions: Iterable[list[str]]) -> None:
    """Append its reason to each of `exclusions` that was saved as only a name and a message."""
    for row in (row for row in exclusions if len(row) == 2):
        reasons = (r for start, r in _EXCLUSION_REASONS.items() if row[1].startswith(start))
        row.append(next(reasons, "unusable"))
