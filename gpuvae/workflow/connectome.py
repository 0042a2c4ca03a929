"""Write the spatial networks of a fluctuation model, and the tests of their connections."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.connections import compare_connections, compute_connectivity
from gpuvae.evaluation.permutation_tests import get_permutation_count
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.voxelwise import Contrast
from gpuvae.latents.latents import Latents
from gpuvae.latents.network_names import build_network_table
from gpuvae.latents.spatial_networks import FLUCTUATION, find_spatial_networks
from gpuvae.results import MapRecord, Run, average_by_sample
from gpuvae.training.model import Model
from gpuvae.workflow.maps import describe_contrasts

_CONNECTION_COLUMNS = (
    *("target", "meaning", "network_a", "network_b", "name_a", "name_b"),
    *("mean_correlation", "value", "statistic", "p_corrected", "significant"),
)


def write_connectome(
    study: Study,
    model: Model,
    latents: Latents,
    targets: Sequence[Variable],
    tested_names: Collection[str],
    directory: Path,
    *,
    subdirectory: str = "",
) -> list[Path]:
    """Write the network maps, networks.tsv and connections.tsv, and return their paths.

    A model without the fluctuation view has no networks, and nothing is written.

    Args:
        study: Provides the recipe, the confounds and the groups.
        model, latents: Those of the first fold.
        targets: All the variables that the p-values are corrected for.
        tested_names: The names of those whose connections are tested.
        directory: Receives the tables.
        subdirectory: Of `directory`, for the maps.
    """
    if FLUCTUATION not in model.networks:
        return []
    recipe, backend = study.recipe, latents.backend
    networks = find_spatial_networks(model, backend, recipe.maps.networks)
    network_table = build_network_table(networks.maps, model.space, recipe.baselines.atlas)
    view_latents = latents.get_view_latents(FLUCTUATION)
    by_scan = backend.to_tensor(
        compute_connectivity(networks.compute_time_series(view_latents.rows), view_latents.spans)
    )
    permutation_count = get_permutation_count(recipe.maps.permutations, len(targets))
    tables = []
    for target in targets:
        if target.name in tested_names and len(networks.maps) > 1:
            contrasts = Contrast.build_all(study.get_permutation_scheme(target), permutation_count)
            connectivity = average_by_sample(study, target, by_scan, backend)
            results = compare_connections(connectivity, len(networks.maps), contrasts, len(targets))
            for (_, meaning), table in zip(describe_contrasts(target), results, strict=True):
                tables.append(table.assign(target=target.name, meaning=meaning))
    connections = pd.concat(tables or [pd.DataFrame(columns=list(_CONNECTION_COLUMNS))])
    names = network_table.set_index("network")["name"]
    for end in "ab":
        connections[f"name_{end}"] = connections[f"network_{end}"].map(names)
    table_paths = [directory / "networks.tsv", directory / "connections.tsv"]
    io.write_table(table_paths[0], network_table)
    io.write_table(table_paths[1], connections[list(_CONNECTION_COLUMNS)])
    return table_paths + model.space.save_image(
        networks.maps, directory / subdirectory / "networks"
    )


def write_contrast_connectome(
    run: Run,
    study: Study,
    model: Model,
    latents: Latents,
    variable: Variable,
    records: Sequence[MapRecord],
    directory: Path,
) -> list[str]:
    """Call `write_connectome` for one `variable`, plot its findings, and return the files' names.

    Connections are tested only if `run` predicts the variable, or one of its maps' `records` is
    significant. A second independent test would double the rate of false findings.
    """
    from gpuvae.reporting import connectome, html  # slow to import
    from gpuvae.reporting.brain_renderer import BrainRenderer

    tested_names = [*run.predicted_targets, *(r.target for r in records if r.significant_voxels)]
    paths = write_connectome(study, model, latents, [variable], tested_names, directory)
    saved = connectome.SavedConnectome.read(directory) if paths else None
    plotters = {}
    if saved and (findings := saved.list_findings()):
        for number, rows in enumerate(findings, start=1):
            plotters[f"connectome_{number}"] = partial(
                connectome.plot_connections, saved.networks, rows
            )
        if BrainRenderer.from_store(run.store).can_draw:
            plotters["networks"] = partial(
                connectome.plot_network_maps, run, saved, saved.select_involved_networks()
            )
    for stem, draw in plotters.items():
        html.render_figure(draw, directory / stem)
    figure_names = [stem + suffix for stem in plotters for suffix in (".png", ".pdf")]
    return [path.name for path in paths] + figure_names
