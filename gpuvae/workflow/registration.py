"""Register a cohort's T1 scans to template space, and write them as a BIDS derivative."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch

from gpuvae import io
from gpuvae.cohort.cohort import Cohort, Scan, log_skipped_scans
from gpuvae.cohort.image_header import read_header
from gpuvae.cohort.roles import is_session_header
from gpuvae.config.recipe import RecipeLike, Settings, load_recipe
from gpuvae.config.validation import require_same_cohort_settings
from gpuvae.errors import FileProblem, RecipeError
from gpuvae.io import staging
from gpuvae.io.manifest import LockedDirectory
from gpuvae.registration.icbm152 import build_template_mask
from gpuvae.reporting.qc import ThumbnailRenderer, write_qc
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import select_backend
from gpuvae.store.grid import Grid
from gpuvae.store.nifti_reader import FIRST_FRAME_DIGEST_LENGTH, read_volume
from gpuvae.store.plan import make_plan
from gpuvae.store.registered_scans import (
    IMAGE_SUFFIX,
    TEMPLATE_SPACE,
    RegisteredScan,
    RegistrationManifest,
    find_problem,
    has_simulated_scans,
    list_result_files,
    register_files,
)
from gpuvae.store.smoothness import find_voxel_triples, measure_sharpness
from gpuvae.store.space import VolumeSpace
from gpuvae.store.store import write_exclusions
from gpuvae.workflow.bids.output import format_dataset_description
from gpuvae.workflow.overwrite import OutputRequest, begin_output, publish_output

_TRANSFORM_SUFFIX = f"_from-T1w_to-{TEMPLATE_SPACE}_mode-image_xfm.txt"
_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
_QC_DEFINITIONS = {
    "alignment": "The correlation of fine detail with the template's, inside the brain.",
    "smoothness": "Slope over curvature. Blur raises it, and noise lowers it.",
    "coverage": "The proportion of the template's brain that is in the field of view.",
    "error": "The root mean square difference from the mean of the scans, over its median.",
    "head_size": "The template's brain volume in ml, scaled by the affine transform.",
}
_MAX_MEAN_SCANS = 50

type _Results = dict[Scan, RegisteredScan | FileProblem]


@dataclass(frozen=True)
class _SourceScan:
    """What the overwrite rule records of a source scan."""

    person: str
    first_frame_digest: str


def _assign_labels(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Return a distinct BIDS label for each name. Valid labels are kept."""
    labels: dict[str, str] = {}
    used = set()
    stems = {name: name.removeprefix(prefix) for name in sorted(set(names))}
    for name in sorted(stems, key=lambda name: not stems[name].isalnum()):
        label = re.sub(r"[^A-Za-z0-9]", "", stems[name])
        if not label or label.lower() in used:  # some file systems ignore case
            label += f"x{io.compute_fingerprint(name)[:6]}"
        used.add(label.lower())
        labels[name] = prefix + label
    return labels


class _Layout:
    """The BIDS names of a cohort's participants, sessions and scans."""

    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort
        self.subjects = _assign_labels(cohort.table["participant_id"], "sub-")
        self._has_sessions = any(scan.session or scan.visit for scan in cohort.scans)
        names = {(scan.person, scan.visit): scan.session for scan in cohort.scans}
        counts = Counter((person, name) for (person, _), name in names.items())
        for (person, visit), name in names.items():
            if not name or counts[person, name] > 1:
                names[person, visit] = f"{name}{visit + 1}"
        labels = _assign_labels(names.values(), "ses-")
        self._sessions = {visit: labels[name] for visit, name in names.items()}

    def build_image_paths(self, directory: Path) -> dict[Scan, Path]:
        """Return the path of each scan's registered image. A visit's scans are numbered runs."""
        totals = Counter((scan.person, scan.visit) for scan in self._cohort.scans)
        run_numbers: Counter[tuple[str, int]] = Counter()
        paths = {}
        for scan in self._cohort.scans:
            visit = scan.person, scan.visit
            run_numbers[visit] += 1
            parts = [self.subjects[scan.person], *[self._sessions[visit]] * self._has_sessions]
            stem = "_".join([*parts, *[f"run-{run_numbers[visit]}"] * (totals[visit] > 1)])
            paths[scan] = directory.joinpath(*parts, "anat", stem + IMAGE_SUFFIX)
        return paths

    def write_tables(self, directory: Path, scans: Iterable[Scan]) -> None:
        """Write participants.tsv, and a sessions file for each participant if there are visits."""
        table = self._cohort.table
        ids = table["participant_id"]
        visits = list(zip(ids, ids.groupby(ids).cumcount(), strict=True))
        written = {(scan.person, scan.visit) for scan in scans}
        table = table.assign(participant_id=ids.map(self.subjects))
        if (table["participant_id"] != ids).any() and "source_id" not in table:
            table.insert(1, "source_id", ids)
        table = table[[visit in written for visit in visits]]
        if self._has_sessions:
            table = table.drop(columns=[name for name in table if is_session_header(str(name))])
            value_counts = table.groupby("participant_id").nunique(dropna=False).max()
            varying = list(value_counts.index[value_counts > 1])
            sessions = table[varying]
            sessions.insert(0, "session_id", [self._sessions[v] for v in visits if v in written])
            for subject, rows in sessions.groupby(table["participant_id"]):
                io.write_table(directory / f"{subject}/{subject}_sessions.tsv", rows)
            table = table.drop(columns=varying).drop_duplicates("participant_id")
        io.write_table(directory / "participants.tsv", table)


def _format_itk_transform(transform: list[list[float]]) -> str:
    """Return the (4, 4) RAS `transform` as an ITK text file, which ANTs and SimpleITK read."""
    matrix, translation = nib.affines.to_matvec(_RAS_TO_LPS @ np.array(transform) @ _RAS_TO_LPS)
    parameters = " ".join(f"{value:.9g}" for value in (*matrix.ravel(), *translation))
    return (
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {parameters}\nFixedParameters: 0 0 0\n"
    )


def _write_registration_qc(directory: Path, results: _Results, voxel_mm: float) -> None:
    """Write qc.tsv and qc.html, which include the scans that failed."""
    template_mask = build_template_mask(voxel_mm, torch.device("cpu"))
    mask, affine = template_mask.values.numpy() > 0.5, template_mask.affine
    x, y, z = mask.shape
    renderer = ThumbnailRenderer(VolumeSpace(Grid((x, y, z), affine), mask))
    triples = find_voxel_triples(mask)
    registered = {scan: r for scan, r in results.items() if isinstance(r, RegisteredScan)}

    def read_image(scan: Scan) -> np.ndarray:
        return read_volume(read_header(registered[scan].path))[0].T

    valid = [scan for scan, result in registered.items() if not find_problem(scan, result)]
    sampled = valid[:: -(-len(valid) // _MAX_MEAN_SCANS)]
    mean = sum(read_image(scan)[mask] for scan in sampled) / len(sampled)
    rows, thumbnails = [], []
    for scan, result in results.items():
        row: dict[str, object] = {"participant_id": scan.person, "scan": str(scan.path)}
        if isinstance(result, FileProblem):
            rows.append(row | {"note": result.cause})
            thumbnails.append("")
            continue
        image, quality, problem = (
            read_image(scan),
            result.record.quality,
            find_problem(scan, result),
        )
        values = image[mask]
        sharpness = measure_sharpness(values, triples)
        row |= {
            "alignment": quality.alignment,
            "smoothness": round(1 / sharpness, 4) if sharpness else np.nan,
            "coverage": quality.coverage,
            "error": float(np.sqrt(np.square(values - mean).mean())),
            "head_size": np.nan if problem else quality.head_size_ml,
            "note": problem.cause if problem else "",
        }
        rows.append(row)
        thumbnails.append(renderer.render(image))
    table = pd.DataFrame(rows).reindex(columns=["participant_id", "scan", *_QC_DEFINITIONS, "note"])
    table["error"] = (table["error"] / (table["error"].median() or np.nan)).round(3)
    write_qc(directory, table, thumbnails.__getitem__, _QC_DEFINITIONS)


def _write_derivative(
    directory: Path, layout: _Layout, results: _Results, scans: list[Scan]
) -> None:
    """Complete the staged images in `directory` with the transforms and tables of `scans`."""
    used = {
        path.relative_to(directory).as_posix() for path in list_result_files([*results.values()])
    }
    io.remove_files(directory, set(staging.list_files(directory)) - used)
    for result in (results[scan] for scan in scans):
        assert isinstance(result, RegisteredScan)
        name = result.path.name.removesuffix(IMAGE_SUFFIX) + _TRANSFORM_SUFFIX
        io.write_text(result.path.with_name(name), _format_itk_transform(result.record.transform))
    layout.write_tables(directory, scans)
    description = format_dataset_description("T1 scans registered by gpuvae")
    io.write_text(directory / "dataset_description.json", description)


def register(
    cohort: Cohort,
    out: io.PathLike,
    recipe: RecipeLike = "default",
    settings: Settings = (),
    *,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Correct the bias of T1 heads or brains, align them to ICBM152 and extract their brains.

    Repeating a call resumes it, and registers only the scans that are new or have changed.

    Args:
        cohort: From `read_cohort`. The scans may have any orientation and voxel size.
        out: A new or empty directory, or this function's earlier output.
        recipe: `default`, a TOML file or a `Recipe`.
        settings: Changes to the recipe, such as `{"prepare.register_mm": 1}`.
        device: `auto`, `cpu` or `cuda`.
        overwrite: Replace results of other data, or tables that were edited.

    Returns:
        The directory of a BIDS derivative, which `read_cohort` reads.

    Raises:
        ScanError: If a scan is unreadable or its registration fails, unless the cohort was read
            with `skip_bad`.
        OutputError: If `out` is in use or may not be replaced.
    """
    select_backend(device)
    recipe = load_recipe(recipe, settings)
    require_same_cohort_settings(recipe, cohort.settings)
    if recipe.prepare.registration == "none":
        raise RecipeError("prepare.register=none leaves nothing to register. Omit it.")
    recipe = load_recipe(recipe, {"prepare.register": "affine"})
    plan = make_plan(cohort, recipe)
    plan.raise_problems()
    layout = _Layout(cohort)
    request = OutputRequest(plan.scans, overwrite=overwrite)
    voxel_mm = recipe.prepare.registration_voxel_mm
    with distributed.SharedLockedDirectory(out, io.REGISTRATION_ARTIFACT_TYPE) as output:
        directory = output.call_on_rank_zero(
            lambda locked: begin_output(locked, request, layout.subjects.values())
        )
        paths = layout.build_image_paths(directory)
        results = register_files({scan: paths[scan] for scan in plan.scans}, voxel_mm, device)
        sources = []
        for scan, result in results.items():
            if problem := find_problem(scan, result):
                plan.reject_scan(scan, problem)
            if isinstance(result, RegisteredScan):
                digest = result.record.source_digest[:FIRST_FRAME_DIGEST_LENGTH]
                sources.append(_SourceScan(scan.person, digest))
        log_skipped_scans(plan.skipped)
        plan.raise_problems()

        def publish(locked: LockedDirectory) -> None:
            _write_derivative(directory, layout, results, plan.scans)
            write_exclusions(directory, [*cohort.exclusions, *plan.exclusions])
            _write_registration_qc(directory, results, voxel_mm)
            manifest = RegistrationManifest(simulated=has_simulated_scans(cohort.root))
            publish_output(locked, request, sources, manifest)

        output.call_on_rank_zero(publish)
        return output.path
