"""Write a row of features for each participant or visit, all from one model."""

import logging
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.cohort.cohort import Cohort
from gpuvae.cohort.samples import build_id_columns
from gpuvae.config.recipe import Recipe, Settings
from gpuvae.errors import CohortError, RecipeError
from gpuvae.latents.encode import encode_validated_store
from gpuvae.latents.export import ViewExport
from gpuvae.latents.latents import Latents
from gpuvae.latents.network_names import build_network_table
from gpuvae.latents.spatial_networks import FLUCTUATION, find_spatial_networks
from gpuvae.results import Run
from gpuvae.runtime.arrays import Table, to_host
from gpuvae.runtime.backend import select_backend
from gpuvae.store.contract import report_rejections, validate_inputs
from gpuvae.store.store import Store
from gpuvae.training.model import Model, load_model
from gpuvae.views import VIEWS
from gpuvae.workflow.feature_table import NetworkOutputs, open_feature_table
from gpuvae.workflow.overwrite import OutputRequest

log = logging.getLogger(__name__)

_SPREADSHEET_COLUMNS = 16_384


def _open_source(source: Run | Model | io.PathLike, device: str) -> tuple[Model, Run | None]:
    """Return the model of `source`, and the run if it is one. A run gives its first model."""
    if isinstance(source, Model):
        return source, None
    path = Path(source.path if isinstance(source, Run) else source).expanduser()
    if io.read_artifact_type(path) != "run":
        return load_model(path, device), None
    run = Run(path, device)
    return run.model(), run


def _encode_new_scans(
    model: Model, run: Run | None, data: Cohort | Store, settings: Settings, device: str
) -> tuple[Latents, np.ndarray]:
    """Return the latents of `data`, and whether each scan passed the input contract."""
    contract = run.predictor.contract.drop_columns() if run else model.contract
    with io.create_temporary_directory() as directory:
        inputs = validate_inputs(contract, data, directory, settings, device=device)
        latents = encode_validated_store(inputs.store, model, select_backend(device))
    # The training scans define the contract, so they need not pass it.
    training_ids = set(latents.seen if inputs.store.fingerprint == model.store_fingerprint else ())
    pairs = zip(inputs.store.scans, inputs.rejection_reasons, strict=True)
    reasons = ["" if scan.person in training_ids else reason for scan, reason in pairs]
    report_rejections(inputs.store, reasons, "features")
    return latents, np.array(reasons) == ""


def _build_network_outputs(
    model: Model, recipe: Recipe, latents: Latents, scan_indices: np.ndarray, ids: pd.DataFrame
) -> NetworkOutputs:
    """Return the networks of `model`, with the time series of the scans that `ids` identifies."""
    networks = find_spatial_networks(model, latents.backend, recipe.maps.networks)
    view_latents = latents.get_view_latents(FLUCTUATION, scan_indices)
    series = to_host(networks.compute_time_series(view_latents.rows))
    # A saved model may be used far from its atlas.
    atlas = recipe.baselines.atlas if Path(recipe.baselines.atlas).is_file() else ""
    return NetworkOutputs(
        model.space,
        networks.maps,
        build_network_table(networks.maps, model.space, atlas),
        ids.assign(scan=[latents.roster.scans[index].path.name for index in scan_indices]),
        [series[start : start + length] for start, length in view_latents.spans],
    )


def features(
    source: Run | Model | io.PathLike,
    data: Cohort | Store | None = None,
    out: io.PathLike | None = None,
    settings: Settings = (),
    *,
    components: int = 0,
    device: str = "auto",
    overwrite: bool = False,
) -> Table:
    """Return a table of `participant_id` and a column for each feature.

    It has a row for each participant, whose scans are averaged. With repeat visits, it
    has a row for each visit, and a column `session`. Scans that fail the input contract are
    excluded, with a warning.

    Args:
        source: A run, whose first fold's model is used, or a model, or the directory of either.
        data: The scans, from `read_cohort` or `prepare`. By default, the run's scans.
        out: A .tsv file. A .json file beside it describes each column. For 4D scans, the spatial
            networks go to `STEM_networks`, and their time series to `STEM_timeseries.tsv`.
        settings: Only `probe.verbatim`, `prepare.register` and the `prepare.check_` ones.
        components: The number of principal components to keep for each view. 0 keeps all features.
        device: `auto`, `cpu` or `cuda`.
        overwrite: Replace a table of other data or of another model, or one that was edited.

    Raises:
        CohortError: If no scan passes the contract, or the features need training participants
            who are neither in `source` nor in `data`.
        OutputError: If `out` is in use or may not be replaced.
    """
    backend = select_backend(device)
    if components < 0:
        raise RecipeError(f"--components must be a count >= 0; got {components}.")
    model, run = _open_source(source, device)
    if (cohort := data or (run.scan_metadata if run else None)) is None:
        raise CohortError("A model holds no scans. Specify the data: gpuvae features MODEL DATA.")
    request = OutputRequest(cohort.scans, [f"features of model {model.fingerprint}"], overwrite)
    has_networks = FLUCTUATION in model.networks
    suffixes = NetworkOutputs.list_suffixes(model.space) if has_networks else []
    with ExitStack() as stack:
        output = stack.enter_context(open_feature_table(out, request, suffixes)) if out else None
        if data is not None:
            latents, is_accepted = _encode_new_scans(model, run, data, settings, device)
        else:
            assert run is not None
            latents = run.latents()
            is_accepted = np.ones(len(latents.roster.scans), bool)
        needs_fit = components or any(VIEWS[view].has_time for view in latents)
        basis = run.latents() if run and data is not None and needs_fit else latents
        exports = [ViewExport.fit(model, basis, view, components) for view in latents]
        design = latents.roster.build_design(latents.recipe)
        scan_indices = np.flatnonzero(is_accepted)
        row_indices, sample_ids = pd.factorize(
            np.array(design.get_sample_ids(design.has_repeat_visits))[scan_indices], sort=True
        )
        parts = [export(latents, scan_indices, row_indices) for export in exports]
        values = backend.xp.concatenate(parts, axis=1)
        ids = pd.DataFrame(build_id_columns(sample_ids.tolist(), design.scans))
        columns = {
            name: entry
            for export in exports
            for name, entry in export.describe_columns(model).items()
        }
        if output:
            recipe, scan_ids = (run or model).recipe, ids.iloc[row_indices]
            networks = (
                _build_network_outputs(model, recipe, latents, scan_indices, scan_ids)
                if has_networks
                else None
            )
            output.write(ids, to_host(values), columns, model.fingerprint, latents, networks)
            if len(columns) >= _SPREADSHEET_COLUMNS:
                log.info("A spreadsheet cannot open %d columns. Try --components 50.", len(columns))
    return backend.build_table_from_matrix(
        values, list(columns), **{name: ids[name].tolist() for name in ids.columns}
    )
