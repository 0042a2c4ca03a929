"""The participant level: register T1 scans or clean series, into the group level's cache.

The grid and the need for registration are properties of the cohort. So each job plans from every
participant's headers, as the group level will, and processes only its own participants' voxels.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import StrEnum
from functools import partial
from pathlib import Path

from gpuvae.cohort.cohort import Scan, add_skip_bad_hint, build_cohort, log_skipped_scans
from gpuvae.config.recipe import Recipe
from gpuvae.errors import FileProblem, ScanError, raise_if_problems
from gpuvae.runtime import distributed
from gpuvae.runtime.backend import select_backend
from gpuvae.store import registered_scans
from gpuvae.store.cleaned_series import SeriesCleaner
from gpuvae.store.masking import build_unmasked_space
from gpuvae.store.parallel import map_scans
from gpuvae.store.plan import StorePlan, make_plan
from gpuvae.store.scan_cache import ScanCache, select_usable_frames
from gpuvae.store.space_detection import RegistrationNeed, are_unaligned
from gpuvae.workflow.bids import output
from gpuvae.workflow.bids.labels import select_participants

log = logging.getLogger(__name__)

_MAX_LOCKED_PARTICIPANTS = 128  # each lock is an open file


class ScanStatus(StrEnum):
    """What the participant level did with a scan. The values are printed."""

    REGISTERED = "registered"
    CLEANED = "cleaned"
    UP_TO_DATE = "up to date"
    NO_WORK = "left to the group level"
    EXCLUDED = "excluded"


type _Outcomes = dict[Scan, ScanStatus | FileProblem]


def _leave_scans(scans: list[Scan]) -> _Outcomes:
    return dict.fromkeys(scans, ScanStatus.NO_WORK)


def _register_scans(
    cache: ScanCache, recipe: Recipe, device: str, is_required: bool, scans: list[Scan]
) -> _Outcomes:
    """Register the `scans` without a valid entry.

    Args:
        is_required: If False, the scans may not be T1 scans. Then the group level decides whether
            a failed registration is an error.
    """
    voxel_mm = recipe.prepare.registration_voxel_mm
    paths = {
        scan: cache.get_registered_path(scan)
        for scan in scans
        if not registered_scans.read_registered_scan(scan.path)  # the output of `register`
    }

    def remove_outdated_entry(scan: Scan) -> bool:
        is_outdated = not registered_scans.find_saved_registration(scan, paths[scan], voxel_mm)
        if is_outdated:  # a failed registration has another name, and would not replace it
            registered_scans.remove_registration(paths[scan])
        return is_outdated

    are_outdated = distributed.run_on_rank_zero(lambda: list(map(remove_outdated_entry, paths)))
    is_pending = dict(zip(paths, are_outdated, strict=True))
    outcomes = _leave_scans(scans)
    for scan, result in registered_scans.register_files(paths, voxel_mm, device).items():
        if not (problem := registered_scans.find_problem(scan, result)):
            outcomes[scan] = ScanStatus.REGISTERED if is_pending[scan] else ScanStatus.UP_TO_DATE
        elif is_required or isinstance(result, FileProblem):
            outcomes[scan] = problem
        else:
            log.warning("%s", problem)
    return outcomes


def _clean_scans(cache: ScanCache, plan: StorePlan, recipe: Recipe, scans: list[Scan]) -> _Outcomes:
    """Clean the series of `scans` without a valid entry, on the grid of `plan`."""
    space = build_unmasked_space(plan.grid)
    cleaner = SeriesCleaner(space, recipe)

    def clean_scan(scan: Scan) -> ScanStatus:
        path = cache.get_series_path(scan)
        if cleaner.has_valid_entry(scan, path):
            return ScanStatus.UP_TO_DATE
        if not (selection := select_usable_frames(scan, recipe)):
            return ScanStatus.EXCLUDED
        cleaner.write_entry(scan, selection, path)
        return ScanStatus.CLEANED

    row_bytes = 4 * space.n_voxels
    max_frames = recipe.prepare.max_frames
    return map_scans(scans, clean_scan, "clean", lambda s: s.header.frames, row_bytes, max_frames)


def _choose_processor(
    cache: ScanCache, plan: StorePlan, recipe: Recipe, device: str
) -> Callable[[list[Scan]], _Outcomes] | None:
    """Return the function that processes scans of `plan`, or None if they need no such work."""
    if plan.is_series:
        return partial(_clean_scans, cache, plan, recipe)
    is_required = plan.registration_need is RegistrationNeed.REQUIRED
    is_undecided = plan.registration_need is RegistrationNeed.UNDECIDED
    if is_required or (is_undecided and are_unaligned(plan.scans, plan.volume_grid)):
        return partial(_register_scans, cache, recipe, device, is_required)
    hint = " If they are raw T1 scans, set prepare.register=affine." if is_undecided else ""
    log.info("These scans need no registration or cleaning, so the group level reads them.%s", hint)
    return None


def _process_under_locks(
    cache: ScanCache, scans: list[Scan], process_scans: Callable[[list[Scan]], _Outcomes]
) -> _Outcomes:
    """Call `process_scans` on batches of `scans`, with their participants' directories locked."""
    scans_by_directory = defaultdict(list)
    for scan in scans:
        scans_by_directory[cache.get_participant_directory(scan)].append(scan)
    outcomes: _Outcomes = {}
    for directories in itertools.batched(scans_by_directory, _MAX_LOCKED_PARTICIPANTS):
        with ExitStack() as stack:
            locks = output.lock_participant_directories(directories)
            distributed.run_on_rank_zero(partial(stack.enter_context, locks))
            outcomes |= process_scans([s for key in directories for s in scans_by_directory[key]])
    return outcomes


def run_participant_level(
    bids_directory: Path,
    output_directory: Path,
    recipe: Recipe,
    labels: Sequence[str] = (),
    participants: Path | None = None,
    *,
    device: str = "auto",
) -> dict[Scan, ScanStatus]:
    """Process the scans of some participants, and return each scan's status. Resumable.

    Any number of jobs may share `output_directory`. Jobs with a participant in common take turns.

    Args:
        labels: The participants to process, or all if it is empty.
        participants: The participants table, if it is not the one in `bids_directory`.
        device: Where scans are registered: `auto`, `cpu` or `cuda`.

    Raises:
        ScanError: If a scan of these participants cannot be used, unless `cohort.skip_bad` is set.
            Their usable scans are processed first.
    """
    select_backend(device)
    output.validate_directories(bids_directory, output_directory)
    cohort = build_cohort(bids_directory, participants, recipe.cohort)
    selection = select_participants(cohort, labels)
    plan = make_plan(cohort, recipe)
    raise_if_problems([problem for problem in plan.problems if isinstance(problem, str)], ScanError)
    distributed.run_on_rank_zero(lambda: output.write_dataset_files(output_directory))
    cache = ScanCache(output_directory, cohort.root)
    scans = [scan for scan in selection.scans if scan in plan.frame_capacities]
    outcomes = _leave_scans(scans)
    if scans and (process_scans := _choose_processor(cache, plan, recipe, device)):
        outcomes = _process_under_locks(cache, scans, process_scans)
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, FileProblem)]
    if plan.skip_bad:
        log_skipped_scans([*filter(selection.includes_problem, plan.skipped), *failures])
    else:
        problems = [*filter(selection.includes_problem, plan.problems), *failures]
        raise_if_problems(add_skip_bad_hint(problems), ScanError)
    statuses = {scan: o for scan, o in outcomes.items() if isinstance(o, ScanStatus)}
    return dict.fromkeys(selection.scans, ScanStatus.EXCLUDED) | statuses
