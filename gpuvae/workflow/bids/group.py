"""The group level: run the study, reusing what the participant level has prepared."""

from collections.abc import Sequence
from pathlib import Path

from gpuvae.cohort.cohort import build_cohort
from gpuvae.cohort.id_matching import read_ids
from gpuvae.config.recipe import Recipe, load_recipe
from gpuvae.results import Run
from gpuvae.runtime import distributed
from gpuvae.store.scan_cache import ScanCache
from gpuvae.workflow.bids.labels import select_participants
from gpuvae.workflow.bids.output import GROUP_DIRECTORY, validate_directories, write_dataset_files
from gpuvae.workflow.run import run


def _add_excluded_ids(recipe: Recipe, participant_ids: set[str]) -> Recipe:
    """Return `recipe` with `participant_ids` added to the ids of `cohort.exclude`."""
    source = recipe.cohort.exclude
    excluded_ids = read_ids(Path(source)) if source and isinstance(source, str) else source
    return load_recipe(recipe, {"cohort.exclude": sorted({*excluded_ids, *participant_ids})})


def run_group_level(
    bids_directory: Path,
    output_directory: Path,
    recipe: Recipe,
    labels: Sequence[str] = (),
    participants: Path | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
    scores_only: bool = False,
) -> Run:
    """Write the run of `bids_directory` to the subdirectory `group` of `output_directory`.

    Scans without valid participant-level output are processed here, with a warning that says why.

    Args:
        labels: The participants to study, or all if it is empty. The others are saved as the
            recipe's `cohort.exclude`.
        participants: The participants table, if it is not the one in `bids_directory`.
        device, overwrite, scores_only: As for `run`.
    """
    validate_directories(bids_directory, output_directory)
    cohort = build_cohort(bids_directory, participants, recipe.cohort)
    if other_ids := select_participants(cohort, labels).other_ids:
        recipe = _add_excluded_ids(recipe, other_ids)
        cohort = build_cohort(bids_directory, participants, recipe.cohort)
    finished_run = run(
        cohort,
        output_directory / GROUP_DIRECTORY,
        recipe=recipe,
        device=device,
        overwrite=overwrite,
        scores_only=scores_only,
        scan_cache=ScanCache(output_directory, cohort.root),
    )
    distributed.run_on_rank_zero(lambda: write_dataset_files(output_directory))
    return finished_run
