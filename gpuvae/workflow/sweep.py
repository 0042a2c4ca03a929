"""Run the pipeline for each latent size and prior, sharing one store."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.config.components import has_temporal_view
from gpuvae.config.recipe import Recipe, RecipeLike, Settings, load_recipe
from gpuvae.config.resolution import resolve_views
from gpuvae.io.manifest import LockedDirectory
from gpuvae.io.output_record import STORE_FILES, match_files
from gpuvae.reporting import charts, html
from gpuvae.results import RunManifest
from gpuvae.runtime import distributed
from gpuvae.store.plan import StorePlan, compute_inputs_fingerprint
from gpuvae.store.store import Store
from gpuvae.workflow.check import check
from gpuvae.workflow.overwrite import OutputRequest, begin_output, publish_output
from gpuvae.workflow.run import run

log = logging.getLogger(__name__)

LATENT_DIMS = (64, 128, 256, 512)


class SweepManifest(io.OutputManifest):
    """The manifest of a sweep. `stores` has the files of each store that its runs use."""

    artifact_type = "sweep"

    stores: dict[str, list[str]]


def _compute_store_name(cohort: Cohort, plan: StorePlan, recipe: Recipe) -> str:
    """Return a name that changes with the store's contents, so earlier runs keep their store."""
    paths = [scan.path for scan in plan.scans]
    modality_states = [
        io.get_file_state(scan.path) for other in cohort.extra_modalities for scan in other.scans
    ]
    inputs = (
        compute_inputs_fingerprint(plan, recipe),
        paths,
        modality_states,
        recipe.prepare.other_values,
    )
    return f"store-{io.compute_fingerprint(*inputs)[:8]}"


def _publish_sweep(
    locked_directory: LockedDirectory,
    request: OutputRequest,
    directory: Path,
    store: Store,
    table: pd.DataFrame,
) -> None:
    """Write the table and charts in `directory`, and delete the stores that no run uses."""
    io.write_table(directory / "sweep.tsv", table)
    for target in table["target"].unique():
        stem = directory / f"{io.make_safe_filename(target)}_sweep"
        html.render_figure(partial(charts.sweep, table, target), stem)
    run_directories = [
        path for path in locked_directory.path.iterdir() if io.read_artifact_type(path) == "run"
    ]
    manifests = filter(
        None, (io.read_manifest_if_finished(path, RunManifest) for path in run_directories)
    )
    used_names = {Path(manifest.store).name for manifest in manifests}
    store_files = match_files(store.path, STORE_FILES)
    previous = locked_directory.read_manifest(SweepManifest)
    stores = (previous.stores if previous else {}) | {store.path.name: store_files}
    outdated = [f"{name}/{file}" for name in stores.keys() - used_names for file in stores[name]]
    manifest = SweepManifest(stores={name: stores[name] for name in stores.keys() & used_names})
    publish_output(locked_directory, request, store.scans, manifest, outdated)


def sweep(
    cohort: Cohort,
    out: io.PathLike,
    targets: str | Sequence[str] = (),
    recipe: RecipeLike = "default",
    settings: Settings = (),
    *,
    latent_dims: Sequence[int] = (),
    priors: Sequence[str] = (),
    device: str = "auto",
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run each latent size with each prior, write sweep.tsv and bar charts, and return the table.

    `latent_dims` defaults to 64, 128, 256 and 512. `priors` defaults to `standard`, plus `time` if
    a view is temporal. The other arguments are those of `run`.
    """
    check_result = check(cohort, targets, recipe, settings)
    check_result.insist()
    is_series = check_result.plan.is_series
    has_time = has_temporal_view(resolve_views(check_result.recipe, is_series), is_series)
    priors = list(dict.fromkeys(priors or (["standard", "time"] if has_time else ["standard"])))
    recipes = {}
    for latent_dim, prior in itertools.product(latent_dims or LATENT_DIMS, priors):
        changes: dict[str, object] = {"model.latent_dim": latent_dim, "model.prior": prior}
        if prior != priors[0]:  # the baselines do not depend on the prior
            changes |= {"baselines.models": (), "baselines.atlas": ""}
        recipes[latent_dim, prior] = load_recipe(check_result.recipe, changes)
        check(cohort, (), recipes[latent_dim, prior]).insist()
    with distributed.SharedLockedDirectory(out, "sweep") as locked_directory:
        request = OutputRequest(check_result.plan.scans, overwrite=overwrite)
        staging_directory = locked_directory.call_on_rank_zero(
            lambda locked: begin_output(locked, request)
        )
        store = locked_directory.path / distributed.run_on_rank_zero(
            lambda: _compute_store_name(cohort, check_result.plan, check_result.recipe)
        )
        score_tables = []
        for (latent_dim, prior), run_recipe in recipes.items():
            log.info("Latent size %d, %s prior.", latent_dim, prior)
            finished_run = run(
                cohort,
                locked_directory.path / f"{prior}-{latent_dim}",
                (),
                run_recipe,
                device=device,
                store=store,
                overwrite=overwrite,
            )
            score_tables.append(
                finished_run.table("scores").assign(latent_dim=latent_dim, prior=prior)
            )
        table = pd.concat(score_tables, ignore_index=True)
        locked_directory.call_on_rank_zero(
            lambda locked: _publish_sweep(
                locked, request, staging_directory, finished_run.store, table
            )
        )
    return table
