"""Prepare a store from a recipe, or with the preprocessing of a model's training scans."""

from dataclasses import replace

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.cohort.exclusions import Exclusion
from gpuvae.config.recipe import RecipeLike, Settings
from gpuvae.config.resolution import get_requested_store_settings
from gpuvae.errors import FileProblem
from gpuvae.predictor.predictor import Predictor
from gpuvae.runtime import distributed
from gpuvae.store.contract import report_rejections, validate_inputs
from gpuvae.store.prepare import prepare as prepare_store
from gpuvae.store.space import Space
from gpuvae.store.store import Store, StoreManifest
from gpuvae.training.model import Model


def _drop_rejected_scans(store: Store, rejection_reasons: list[str]) -> None:
    """Move the rejected scans from the manifest's list of scans to its exclusions."""
    pairs = list(zip(store.scans, rejection_reasons, strict=True))
    accepted = tuple(scan for scan, reason in pairs if not reason)
    table = store.roster.table
    table = table[table["participant_id"].isin({scan.person for scan in accepted})]
    exclusions = [
        Exclusion.from_problem(scan.path, FileProblem(scan.path, reason))
        for scan, reason in pairs
        if reason
    ]
    with io.lock_directory(store.path, "store") as locked_directory:
        scan_metadata = replace(store.roster, scans=accepted, table=table)
        changes = {
            "scan_metadata": scan_metadata.to_saved(),
            "exclusions": store.exclusions + exclusions,
        }
        manifest = io.read_manifest(store.path, StoreManifest)
        locked_directory.mark_finished(manifest.model_copy(update=changes))


def prepare(
    cohort: Cohort,
    out: io.PathLike,
    recipe: RecipeLike = "default",
    settings: Settings = (),
    *,
    like: Model | Predictor | Space | None = None,
    device: str = "auto",
) -> Store:
    """Write the cohort's scans to a store, or finish or reuse the one that is in `out`.

    Args:
        cohort: From `read_cohort`.
        out: A new or empty directory, or an earlier store.
        recipe: `default`, `thesis`, a TOML file or a `Recipe`.
        settings: Changes to the recipe, such as `{"prepare.voxel_mm": 4}`.
        like: A model or predictor, to reuse its preprocessing and exclude the scans that fail its
            input contract. Or a `.space`, to use only that grid and mask.
        device: Where T1 scans are registered: `auto`, `cpu` or `cuda`.

    Raises:
        RecipeError: If a setting conflicts with how the scans of `like` were prepared.
        CohortError: If no scan is usable.
    """
    if like is None or isinstance(like, Space):
        return prepare_store(cohort, out, recipe, settings, like=like, device=device)
    changes = get_requested_store_settings(recipe, settings, cohort.settings)
    inputs = validate_inputs(like.contract.drop_columns(), cohort, out, changes, device=device)
    report_rejections(inputs.store, inputs.rejection_reasons, "stored scan")
    if not any(inputs.rejection_reasons):
        return inputs.store
    distributed.run_on_rank_zero(
        lambda: _drop_rejected_scans(inputs.store, inputs.rejection_reasons)
    )
    return Store(out)
