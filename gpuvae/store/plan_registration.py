"""Replace the scans of a store's plan by registered copies, where they need registration."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpuvae import io
from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.image_header import read_header
from gpuvae.cohort.roles import Role
from gpuvae.config.recipe import PrepareSettings
from gpuvae.errors import FileProblem
from gpuvae.store.plan import ScanOrigin, StorePlan, build_registered_grid, reject_off_grid_scans
from gpuvae.store.registered_scans import (
    RegisteredScan,
    find_problem,
    list_result_files,
    read_registered_scan,
    register_files,
)
from gpuvae.store.space_detection import RegistrationNeed, are_unaligned, sample_scans

log = logging.getLogger(__name__)

REGISTERED_DIRECTORY = "registered"
_TRIAL_SCAN_COUNT = 3

type Copies = dict[Scan, tuple[Path, ScanOrigin]]
# Maps scans and their store's directory to aligned copies of those that need one.
type ScanAligner = Callable[[list[Scan], Path], Copies]


def get_copy_path(store_directory: Path, scan: Scan) -> Path:
    """Return the path of the registered copy of `scan` in a store."""
    return store_directory / REGISTERED_DIRECTORY / f"{io.compute_fingerprint(scan.path)}.nii.gz"


def _remove_unused_copies(store_directory: Path, used_paths: list[Path]) -> None:
    """Delete the store's registered copies and records other than `used_paths`."""
    from gpuvae.runtime import distributed  # it imports torch

    def remove_files() -> None:
        unused = set(store_directory.glob(f"{REGISTERED_DIRECTORY}/*")).difference(used_paths)
        io.remove_files(store_directory, [f"{REGISTERED_DIRECTORY}/{path.name}" for path in unused])

    distributed.run_on_rank_zero(remove_files)


def _substitute_scans(plan: StorePlan, copies: Copies) -> StorePlan:
    """Return `plan` with the voxels of some scans read from `copies`. They keep their own paths."""
    scans = {scan: replace(scan, header=read_header(path)) for scan, (path, _) in copies.items()}
    return replace(
        plan,
        frame_capacities={scans.get(s, s): count for s, count in plan.frame_capacities.items()},
        origins={scans[scan]: origin for scan, (_, origin) in copies.items()},
        problems=list(plan.problems),
        exclusions=list(plan.exclusions),
        skipped=list(plan.skipped),
    )


def _register_to_template(
    plan: StorePlan, settings: PrepareSettings, store_directory: Path, device: str
) -> StorePlan | None:
    """Return `plan` with its scans in template space, or None if they are best left in place."""
    from gpuvae.runtime import distributed  # it imports torch

    def get_output_paths(scans: list[Scan]) -> dict[Scan, Path]:
        return {scan: get_copy_path(store_directory, scan) for scan in scans}

    def register(scans: list[Scan]) -> dict[Scan, RegisteredScan | FileProblem]:
        return register_files(get_output_paths(scans), settings.registration_voxel_mm, device)

    derivatives = {scan: r for scan in plan.scans if (r := read_registered_scan(scan.path))}
    if derivatives and settings.register_mm == "auto":  # new scans must be resampled as they were
        voxel_mm = round(float(next(iter(derivatives)).volume_header.affine[0, 0]), 4)
        settings = settings.model_copy(update={"register_mm": voxel_mm})
    is_undecided = plan.registration_need is RegistrationNeed.UNDECIDED and not derivatives
    if is_undecided and not distributed.run_on_rank_zero(
        lambda: are_unaligned(plan.scans, plan.volume_grid)
    ):
        return None
    raw_scans = [scan for scan in plan.scans if scan not in derivatives]
    if cache := plan.scan_cache:
        paths = get_output_paths(raw_scans)
        distributed.run_on_rank_zero(
            lambda: cache.copy_registrations(paths, settings.registration_voxel_mm)
        )
    if is_undecided:
        trials = register(sample_scans(plan.scans, _TRIAL_SCAN_COUNT)).items()
        if all(find_problem(scan, result) for scan, result in trials):  # they are not T1 scans
            return None
    if raw_scans and not cache:  # the cache has logged which scans are left
        log.info("Registering %d T1 scans to the ICBM152 template.", len(raw_scans))
    results = register(raw_scans)
    _remove_unused_copies(store_directory, list_result_files(list(results.values())))
    copies, problems = {}, {}
    for scan, result in (results | derivatives).items():
        if problem := find_problem(scan, result):
            problems[scan] = problem
        elif isinstance(result, RegisteredScan):
            record = result.record
            digest = "" if scan in derivatives else record.source_digest
            measurements = {Role.HEAD_SIZE.value: record.quality.head_size_ml}
            copies[scan] = result.path, ScanOrigin(digest, record.checksum, measurements)
    plan = _substitute_scans(plan, copies)
    for scan, problem in problems.items():
        plan.reject_scan(scan, problem)
    return replace(
        plan,
        grid=build_registered_grid(settings),
        registered_voxel_mm=settings.registration_voxel_mm,
    )


def register_planned_scans(
    plan: StorePlan,
    settings: PrepareSettings,
    store_directory: Path,
    device: str,
    align_scans: ScanAligner | None = None,
) -> StorePlan:
    """Return `plan` with registered copies of the scans that need registration.

    Scans that `gpuvae register` wrote are used as they are. Every rank must call this, under the
    store's lock.

    Args:
        device: `auto`, `cpu` or `cuda`.
        align_scans: Replaces the registration to the template.

    Raises:
        ScanError: If a registration fails or scans remain off the grid, without `skip_bad`.
    """
    if plan.registration_need is RegistrationNeed.NONE:
        _remove_unused_copies(store_directory, [])
        return plan
    if not align_scans and (
        result := _register_to_template(plan, settings, store_directory, device)
    ):
        plan = result
    else:
        copies = align_scans(plan.scans, store_directory) if align_scans else {}
        _remove_unused_copies(store_directory, [path for path, _ in copies.values()])
        plan = _substitute_scans(plan, copies)
        reject_off_grid_scans(plan)
    plan.raise_problems()
    return plan
