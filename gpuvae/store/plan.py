"""Plan a store's grid, scans and size from headers and tables, without reading voxels."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gpuvae.cohort.cohort import Cohort, Scan, add_skip_bad_hint
from gpuvae.cohort.design import build_scan_table
from gpuvae.cohort.exclusions import REASON_LABELS, Exclusion, ExclusionReason
from gpuvae.cohort.hemispheres import find_pair
from gpuvae.cohort.image_header import is_gzip, verify_gzip_integrity
from gpuvae.cohort.roles import Role, find_role_column
from gpuvae.cohort.samples import build_sample_ids, build_visit_sample_table
from gpuvae.cohort.sidecars import find_brain_mask
from gpuvae.cohort.surface_grid import SurfaceGrid
from gpuvae.cohort.variables import read_column
from gpuvae.config.recipe import CleanSettings, PrepareSettings, Recipe
from gpuvae.config.validation import check_ineffective_settings
from gpuvae.errors import (
    CohortError,
    FileProblem,
    RecipeError,
    ScanError,
    ScanFileError,
    format_truncated_list,
    raise_if_problems,
)
from gpuvae.io import (
    compute_array_checksum,
    compute_code_version,
    compute_fingerprint,
    get_file_state,
)
from gpuvae.registration.template_grid import build_template_grid
from gpuvae.store import grid as grids
from gpuvae.store.fmriprep_confounds import find_valid_confounds_file, resolve_confound_strategy
from gpuvae.store.frame_selection import compute_frame_capacity
from gpuvae.store.space.meshes import Mesh, read_meshes
from gpuvae.store.space_detection import RegistrationNeed, assess_registration_need
from gpuvae.store.surface_plan import (
    choose_surface_grid,
    describe_grid_mismatch,
    require_compatible_scan,
    require_surface_settings,
)

if TYPE_CHECKING:  # it imports scipy, which `check` does not need
    from gpuvae.store.scan_cache import ScanCache

MAX_STORED_VALUES = 2**32  # of one scan, which is cleaned in memory
_INTEGRITY_CHECK_TIMEOUT_SECONDS = 3
_DEFAULT_VOXEL_MM = 3.0
_MIN_VOXELS_ACROSS = 40  # for voxel_mm=auto, so that a small brain keeps its detail
_MIN_VOXEL_COUNT = 64
REGISTRATION_HINT = (
    "Voxelwise models need scans in one space: register it (prepare.register=affine does so for "
    "T1 scans), or if it is registered, set prepare.check_space=false."
)


@dataclass(frozen=True)
class ScanOrigin:
    """Describes a planned scan whose voxels were registered."""

    digest: str  # of the source file's voxels, or "" if the source is the registered file
    checksum: int  # of the registered file
    measurements: dict[str, float]


@dataclass
class StorePlan:
    """The grid and scans of a store to be written, and the errors and exclusions so far."""

    grid: grids.Grid | SurfaceGrid
    frame_capacities: dict[Scan, int]  # each scan's maximum stored frame count
    skip_bad: bool
    problems: list[FileProblem | str] = field(default_factory=list)
    exclusions: list[Exclusion] = field(default_factory=list)
    skipped: list[FileProblem] = field(default_factory=list)  # of the exclusions by `skip_bad`
    registration_need: RegistrationNeed = RegistrationNeed.NONE
    registered_voxel_mm: float | None = None  # set once the scans are in template space
    origins: dict[Scan, ScanOrigin] = field(default_factory=dict)
    meshes: dict[str, Mesh] = field(default_factory=dict)  # from `prepare.mesh`
    scan_cache: "ScanCache | None" = None  # scans that other jobs have registered or cleaned

    @property
    def scans(self) -> list[Scan]:
        return list(self.frame_capacities)

    @property
    def is_series(self) -> bool:
        return all(capacity > 1 for capacity in self.frame_capacities.values())

    @property
    def volume_grid(self) -> grids.Grid:
        """The grid, for code that only volumes reach."""
        assert isinstance(self.grid, grids.Grid)
        return self.grid

    def get_scan_grids(self) -> Sequence[grids.Grid | SurfaceGrid]:
        """Return the grid of each scan's file, in RAS orientation. Equal ones are one object."""
        if isinstance(self.grid, SurfaceGrid):  # scans on any other are rejected
            return [self.grid] * len(self.frame_capacities)
        return grids.get_canonical_grids(self.scans)

    def reject_scan(self, scan: Scan, problem: FileProblem) -> None:
        """Remove `scan`, and record `problem` in `problems`, or with `skip_bad` as an exclusion."""
        self.frame_capacities.pop(scan, None)
        if self.skip_bad:
            self.exclusions.append(Exclusion.from_problem(scan.path, problem))
            self.skipped.append(problem)
        else:
            self.problems.append(problem)

    def exclude_for_motion(self, scan: Scan, mean_fd: float) -> None:
        """Remove `scan`, and record its mean framewise displacement `mean_fd` as the reason."""
        del self.frame_capacities[scan]
        message = f"mean displacement {mean_fd:.2f} mm"
        self.exclusions.append(Exclusion(str(scan.path), message, ExclusionReason.MOTION))

    def check_for_corrupt_scans(self) -> list[FileProblem]:
        """Return the problems of the corrupt gzip files that are found before a short timeout.

        Files are checked only if the plan already has problems, so that one error lists both.
        """
        problems = []
        deadline = time.monotonic() + _INTEGRITY_CHECK_TIMEOUT_SECONDS * bool(self.problems)
        for path in (path for scan in self.scans for path in scan.header.files):
            if is_gzip(path) and time.monotonic() < deadline:
                try:
                    verify_gzip_integrity(path)
                except ScanFileError as error:
                    problems.append(error.problem)
        return problems

    def raise_problems(self) -> None:
        """Raise `ScanError` for any recorded problems, or `CohortError` if no scan remains."""
        raise_if_problems(add_skip_bad_hint(self.problems), ScanError)
        if not self.frame_capacities:
            reasons = format_truncated_list((exclusion.message for exclusion in self.exclusions), 3)
            raise CohortError(f"No scan is left: {reasons}")

    def build_scan_records(self) -> list[dict[str, object]]:
        """Return each scan's id, visit, session and grid digest, keyed as `StoredScan` fields."""
        scan_grids = self.get_scan_grids()
        digests = {grid: compute_fingerprint(grid.key) for grid in set(scan_grids)}
        return [
            {"person": s.person, "visit": s.visit, "session": s.session, "grid": digests[grid]}
            for s, grid in zip(self.scans, scan_grids, strict=True)
        ]

    def compute_store_bytes(self, n_voxels: int) -> int:
        """Return the size of the store's matrices for a mask of `n_voxels`."""
        frame_count = sum(self.frame_capacities.values())
        return n_voxels * (2 * frame_count + 8 * len(self.frame_capacities))


def count_exclusion_reasons(exclusions: Iterable[Exclusion]) -> Counter[str]:
    """Count `exclusions` by the label of their reason, which identifies no scan or participant."""
    return Counter(REASON_LABELS[reason] for _, _, reason in exclusions)


def _exclude_by_table_motion(plan: StorePlan, cohort: Cohort, clean: CleanSettings) -> None:
    """Exclude scans whose visit's motion in the table exceeds `clean.max_mean_fd`.

    Scans with a confounds file are tested later, when that file is read.
    """
    mean_fd_by_scan = {}
    if name := find_role_column(cohort.table, Role.MOTION):
        scans = build_scan_table(map(vars, cohort.scans))
        column = read_column(build_visit_sample_table(cohort.table, scans), name, as_measure=True)
        mean_fds = dict(zip(column.sample_ids, column.values, strict=True))
        pairs = zip(cohort.scans, build_sample_ids(scans, by_visit=True), strict=True)
        mean_fd_by_scan = {scan: mean_fds[visit] for scan, visit in pairs if visit in mean_fds}
    unmeasured = [
        s for s in plan.scans if s.header.frames == 1 or not find_valid_confounds_file(s, clean)
    ]
    if not mean_fd_by_scan and len(unmeasured) == len(plan.scans):
        raise RecipeError(
            "clean.max_mean_fd needs head motion: fMRIPrep's confounds files, or a mean_fd column."
        )
    for scan in unmeasured:
        if scan not in mean_fd_by_scan:
            plan.reject_scan(
                scan,
                FileProblem(scan.path, "clean.max_mean_fd needs its head motion, and it has none."),
            )
        elif mean_fd_by_scan[scan] > clean.max_mean_fd:
            plan.exclude_for_motion(scan, mean_fd_by_scan[scan])


def _downsample_grid(most_common_grid: grids.Grid, settings: PrepareSettings) -> grids.Grid:
    """Return the scans' `most_common_grid`, downsampled to `settings.voxel_mm`."""
    voxel_mm = settings.voxel_mm
    if voxel_mm == "auto":
        voxel_mm = min(_DEFAULT_VOXEL_MM, most_common_grid.extent_mm / _MIN_VOXELS_ACROSS)
    grid = most_common_grid.downsample_to(voxel_mm)
    if math.prod(grid.shape) < min(_MIN_VOXEL_COUNT, math.prod(most_common_grid.shape)):
        raise RecipeError(
            f"prepare.voxel_mm={voxel_mm:g} leaves only {grid.describe()} of the scans' "
            f"{most_common_grid.describe()}. Lower it."
        )
    return grid


def build_registered_grid(settings: PrepareSettings) -> grids.Grid:
    """Return the grid of a store of registered scans."""
    template_grid = grids.Grid(*build_template_grid(settings.registration_voxel_mm))
    return _downsample_grid(template_grid, settings)


def _choose_grid(
    cohort: Cohort, settings: PrepareSettings, need: RegistrationNeed
) -> grids.Grid | SurfaceGrid:
    if need is RegistrationNeed.REQUIRED:
        return build_registered_grid(settings)
    volume_scans = [scan for scan in cohort.scans if not scan.is_surface]
    if 2 * len(volume_scans) < len(cohort.scans):
        return choose_surface_grid([scan for scan in cohort.scans if scan.is_surface])
    scan_grids = grids.get_canonical_grids(volume_scans)
    return _downsample_grid(grids.find_most_common_grid(scan_grids), settings)


def reject_off_grid_scans(plan: StorePlan) -> None:
    """Record the problems of scans whose headers show that they are not in one space."""
    native_space_problems = grids.check_for_native_space(plan.scans)
    plan.problems += native_space_problems
    if native_space_problems:
        return
    for scan in grids.find_off_grid_scans(plan.scans, plan.volume_grid):
        cause = f"lies outside the other scans' grid. {REGISTRATION_HINT}"
        plan.reject_scan(scan, FileProblem(scan.path, cause))


def _list_mask_files(settings: PrepareSettings) -> list[Path]:
    """Return the existing files of `settings.mask`, which may be one for each hemisphere."""
    path = Path(settings.mask)
    return list(filter(Path.is_file, find_pair(path) or [path]))


def make_plan(
    cohort: Cohort, recipe: Recipe, grid: grids.Grid | SurfaceGrid | None = None
) -> StorePlan:
    """Validate the scans' headers against `recipe`, and return the plan of their store.

    Errors in single scans are recorded in the plan: call its `raise_problems`.

    Args:
        grid: The target grid. By default, the most common grid, downsampled.

    Raises:
        RecipeError: If a setting does not apply to these scans.
    """
    settings = recipe.prepare
    need = assess_registration_need(cohort, settings)
    if grid:
        require_compatible_scan(cohort.scans, grid)
    grid_owner = "the model's" if grid else "the other scans'"
    grid = grid or _choose_grid(cohort, settings, need)
    skip_bad = cohort.settings.skip_bad or recipe.cohort.skip_bad
    plan = StorePlan(grid, {}, skip_bad, list(cohort.problems), registration_need=need)
    if isinstance(grid, SurfaceGrid):
        require_surface_settings(settings)
        plan.meshes = read_meshes(Path(settings.mesh).expanduser(), grid) if settings.mesh else {}
    elif settings.mesh and not any(m.scans[0].is_surface for m in cohort.extra_modalities):
        raise RecipeError(
            "The setting prepare.mesh would have no effect, as it needs surface scans. Omit it."
        )
    is_series = 2 * sum(scan.header.frames > 1 for scan in cohort.scans) >= len(cohort.scans)
    raise_if_problems(check_ineffective_settings(recipe, is_series), RecipeError)
    if settings.values == "demeaned" and not is_series:
        raise RecipeError("prepare.values=demeaned is for 4D scans, and these are 3D.")
    for scan in cohort.scans:
        try:
            if mismatch := describe_grid_mismatch(scan, grid, grid_owner):
                raise ScanFileError(scan.path, mismatch)
            if (scan.header.frames > 1) != is_series:
                dimensions = ("3D", "4D") if is_series else ("4D", "3D")
                raise ScanFileError(
                    scan.path, f"a {dimensions[0]} scan among {dimensions[1]} ones. Move it."
                )
            plan.frame_capacities[scan] = compute_frame_capacity(scan, settings, recipe.clean)
            frame_count = min(scan.header.frames, settings.max_frames or scan.header.frames)
            if frame_count * math.prod(grid.shape) > MAX_STORED_VALUES:
                raise ScanFileError(
                    scan.path,
                    f"{frame_count:,} frames of {grid.describe()} are past the limit "
                    f"of {MAX_STORED_VALUES:,} values. Set prepare.max_frames or prepare.voxel_mm.",
                )
        except ScanFileError as error:
            plan.reject_scan(scan, error.problem)
    if recipe.clean.confounds == "auto" and any(scan.confounds.paths for scan in plan.scans):
        regressed = [
            scan for scan in plan.scans if resolve_confound_strategy(scan, recipe.clean) != "none"
        ]
        for scan in [scan for scan in regressed if not scan.confounds.paths]:
            plan.reject_scan(
                scan,
                FileProblem(
                    scan.path,
                    "has no confounds file, so it could not be cleaned as the others "
                    "are. Add it, or set clean.confounds=none.",
                ),
            )
    # Scans that need registration are tested after it.
    if settings.check_space and need is RegistrationNeed.NONE and isinstance(grid, grids.Grid):
        reject_off_grid_scans(plan)
    if recipe.clean.max_mean_fd:
        _exclude_by_table_motion(plan, cohort, recipe.clean)
    if settings.mask not in ("auto", "none") and not _list_mask_files(settings):
        raise RecipeError(f"prepare.mask: expected auto, none or a file, found '{settings.mask}'.")
    return plan


def compute_inputs_fingerprint(plan: StorePlan, recipe: Recipe) -> str:
    """Return a digest of the files, settings and code that the store's voxels depend on."""

    def get_file_states(*paths: Path | None) -> list[object]:
        return [(path.name, get_file_state(path)) for path in paths if path and path.is_file()]

    def describe_files(scan: Scan) -> object:
        if scan in plan.origins:  # staging links a registered copy, which changes its file state
            return plan.origins[scan]
        sidecars = (find_brain_mask(scan.path), *scan.confounds.paths)
        map_index = scan.surface_header.map_index if scan.is_surface else 0
        return get_file_states(scan.path, *scan.header.files, *sidecars), map_index

    scans = [(scan.person, scan.tr, describe_files(scan)) for scan in plan.scans]
    settings = (
        recipe.prepare.model_dump(exclude={"other_values"}),
        recipe.clean.model_dump(),
        plan.skip_bad,
    )
    meshes = [compute_array_checksum(vars(mesh)) for mesh in plan.meshes.values()]
    return compute_fingerprint(
        scans,
        settings,
        get_file_states(*_list_mask_files(recipe.prepare)),
        meshes,
        compute_code_version("store"),
    )
