"""Plot a run's brain images and maps. Only significant elements are coloured."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.errors import CohortError, format_truncated_list
from gpuvae.evaluation.voxelwise import Contrast
from gpuvae.latents.decode import decode
from gpuvae.latents.encoder import Encoder
from gpuvae.reporting.brain_renderer import (
    BrainRenderer,
    MapPanel,
    compute_background_image,
    plot_mosaics,
)
from gpuvae.reporting.style import truncate_label
from gpuvae.results import DifferenceRecord, MapRecord, Run, average_by_sample
from gpuvae.runtime.backend import select_backend
from gpuvae.store.deformations import attach_deformations
from gpuvae.store.intensity_types import UNNORMALIZED_INTENSITY_TYPES
from gpuvae.store.space import Space
from gpuvae.views import VIEWS, build_view_dataset

_UNIT_AND_MODALITY_BY_MEASURE = {
    measure.name: (measure.unit, view.modality_index)
    for view in VIEWS.values()
    for measure in view.measures
}
_MAX_CLASSES_SHOWN = 4


def _get_intensity_unit(run: Run, modality_index: int) -> str:
    """Return the colour bar label for a modality's intensities."""
    is_unnormalized = (
        run.recipe.prepare.get_intensity_type(modality_index) in UNNORMALIZED_INTENSITY_TYPES
    )
    return "original units" if is_unnormalized else "proportion of mean intensity"


def mask(run: Run) -> Figure:
    """Plot the cohort's mean image inside the mask, for each modality."""
    rows = []
    for index, store in enumerate((run.store, *run.store.others)):
        space = store.space
        title = f"{space.n_voxels:,} {space.element_names[1]} in the mask"
        unit = _get_intensity_unit(run, index)
        panel = MapPanel(compute_background_image(store), title, unit, "grey")
        rows.append((panel, BrainRenderer.from_store(store).build_mosaic()))
    return plot_mosaics(rows)


@torch.no_grad()
def reconstructions(run: Run) -> Figure:
    """Plot a test participant's scan in each view, above the first fold's reconstruction."""
    backend = select_backend(run.device)
    model = run.model()
    participant_id = run.folds[0].test[0]
    decodable = {
        view: view_vae for view, view_vae in model.networks.items() if view_vae.vae.decoder
    }
    store = attach_deformations(run.store, decodable, backend, model.space.deformation_template)
    figure_rows = []
    for view, network in decodable.items():
        spec = VIEWS[view]
        dataset = build_view_dataset(store, view)
        encoder = Encoder.from_view_vae(network, backend, "float32")
        batch = dataset.read_volumes(dataset.get_participant_volumes([participant_id])[:1])
        rows = encoder.view([backend.to_tensor(column) for column in batch])
        pair = torch.cat(
            [encoder.view.denormalize_rows(rows), encoder.decode_images(encoder.encode(rows))]
        )
        pair = pair.cpu()
        limits = (-3, 3) if spec.is_signed else (float(pair[0].min()), float(pair[0].max()))
        unit = spec.unit or _get_intensity_unit(run, spec.modality_index)
        titles = (f"{view} view: a test participant", f"{view} view: reconstruction")
        modality = run.store.get_modality(spec.modality_index)
        # The slices of a sparse map must pass through its lesion.
        is_sparse = modality.recipe.prepare.values == "sparse"
        renderer = BrainRenderer.from_store(modality)
        if not np.array_equal(network.space.mask, modality.space.mask):
            renderer = BrainRenderer(network.space)
        mosaic = renderer.build_mosaic(pair[0].numpy() if is_sparse else None)
        figure_rows += [
            (MapPanel(row, title, unit, "grey", limits), mosaic)
            for row, title in zip(pair.numpy(), titles, strict=True)
        ]
    return plot_mosaics(figure_rows)


def get_map_renderer(run: Run, record: MapRecord) -> BrainRenderer:
    """Return the renderer of the modality that a saved map belongs to."""
    _, modality_index = _UNIT_AND_MODALITY_BY_MEASURE[record.measure]
    return BrainRenderer.from_store(run.store.get_modality(modality_index))


def _find_peak_column(space: Space, run: Run, record: MapRecord, directory: Path) -> int | None:
    """Return the column of the map's first row in peaks.tsv, or None if it has no coordinates."""
    path = (run.path if directory == run.path / "maps" else directory) / "peaks.tsv"
    if not path.exists():
        return None
    peaks = io.read_tsv(path, ["map"])
    peaks_mm = peaks.loc[peaks["map"] == record.stem, list("xyz")].to_numpy(float)
    if not len(peaks_mm) or np.isnan(peaks_mm[0]).any():
        return None
    return int(np.nanargmin(np.square(space.coordinates_mm - peaks_mm[0]).sum(axis=1)))


def load_map_panel(
    run: Run, record: MapRecord, directory: Path, top_only: bool = False
) -> MapPanel:
    """Load a saved map's significant elements, or the whole map as a grey panel if it has none.

    Args:
        run: The run that the map belongs to.
        record: The map's entry from `write_maps`.
        directory: The directory of its files.
        top_only: Load the elements above `maps.percentile`, significant or not.
    """
    unit, modality_index = _UNIT_AND_MODALITY_BY_MEASURE[record.measure]
    unit = unit or _get_intensity_unit(run, modality_index)
    space = run.store.get_modality(modality_index).space
    full_map_suffix = "_unthresholded" if isinstance(record, DifferenceRecord) else ""
    suffix = "" if top_only else "_significant" if record.significant_voxels else full_map_suffix
    values = space.load_image(directory / f"{record.stem}{suffix}")
    title = (
        f"{truncate_label(record.target)}, {record.measure}: {truncate_label(record.meaning, 70)}"
    )
    if top_only:
        return MapPanel(values, f"Exploratory, and not tested. {title}", unit)
    if record.significant_voxels:
        peak_column = _find_peak_column(space, run, record, directory)
        return MapPanel(values, title, unit, peak_column=peak_column)
    limit = float(np.abs(values).max()) or 1
    return MapPanel(values, f"Not significant. {title}", unit, "grey", (-limit, limit))


def plot_brain_map(run: Run, record: MapRecord, directory: Path, top_only: bool = False) -> Figure:
    """Plot the result of `load_map_panel`, with slices through its strongest peak."""
    panel = load_map_panel(run, record, directory, top_only)
    return get_map_renderer(run, record).plot([panel], peak_map=panel.peak_map)


def _find_map_record(records: Sequence[MapRecord], target: str, measure: str | None) -> MapRecord:
    """Return the record of a target's map, by default of its first measure.

    Raises `CohortError` if there is no such map.
    """
    records = [record for record in records if record.target == target]
    for record in records:
        if measure in (None, record.measure):
            return record
    available = (
        format_truncated_list(dict.fromkeys(record.measure for record in records))
        or "none (repeat the run to compute them)"
    )
    raise CohortError(f"There is no such map of '{target}'. This run has: {available}.")


def difference(run: Run, target: str, measure: str | None = None, *, top: bool = False) -> Figure:
    """Plot a target's difference map of `measure`: `mean`, `raw`, `variance` or `connectivity`.

    With `top`, it shows the values from `maps.percentile` up, significant or not, as in the thesis.
    """
    figure: Figure = plot_brain_map(
        run,
        _find_map_record(run.manifest.maps, run.get_target(target).name, measure),
        run.path / "maps",
        top,
    )
    return figure


def pattern(run: Run, target: str, measure: str | None = None) -> Figure:
    """Plot a target's activation pattern: each voxel's association with its predictions.

    `measure` defaults to the run's first one.
    """
    figure: Figure = plot_brain_map(
        run,
        _find_map_record(run.manifest.patterns, run.get_target(target).name, measure),
        run.path / "maps",
    )
    return figure


def _compute_trajectory_weights(run: Run, target: Variable) -> tuple[list[str], np.ndarray]:
    """Return labels for several values of `target`, and sample weights (n_values, n_samples).

    Each row of weights gives the expected image at that value, with the confounds held fixed.
    """
    contrasts = Contrast.build_all(run.study.get_permutation_scheme(target), 0)
    values = target.values
    if not target.classes:
        percentiles = np.percentile(values, [5, 50, 95])
        steps = np.outer((percentiles - values.mean()) / contrasts[0].step, contrasts[0].weights)
        names = [f"{truncate_label(target.name)} {value:.3g}" for value in percentiles]
        return names, 1 / len(values) + steps
    if len(target.classes) == 2:
        steps = np.outer(np.array([0, 1]) - values.mean(), contrasts[0].weights)
    else:
        steps = np.array(
            [(values != n).mean() * contrast.weights for n, contrast in enumerate(contrasts)]
        )
    names = [f"{truncate_label(target.name)}: {truncate_label(label)}" for label in target.classes]
    return names[:_MAX_CLASSES_SHOWN], 1 / len(values) + steps[:_MAX_CLASSES_SHOWN]


def along(run: Run, target: str) -> Figure:
    """Plot decoded images from low to high values of a target, with the confounds held fixed."""
    variable = run.get_target(target)
    model = run.model()
    if "mean" not in model.networks:
        raise CohortError(
            "plot.along requires the mean view, but this run's model.views does not include it."
        )
    latents = run.latents()
    names, weights = _compute_trajectory_weights(run, variable)
    rows = average_by_sample(
        run.study, variable, latents.backend.to_tensor(latents["mean"]), latents.backend
    )
    image = decode(model, torch.from_numpy(weights).to(rows) @ rows, "mean", device=run.device)
    decoded_rows = model.networks["mean"].space.from_image(image)
    low, high = np.percentile(decoded_rows, [0.5, 99.9])
    panels = [
        MapPanel(row, name, "original units", "grey", (low, high))
        for row, name in zip(decoded_rows, names, strict=True)
    ]
    return BrainRenderer.from_store(run.store).plot(panels, decoded_rows[-1] - decoded_rows[0])
