"""Build the brain maps section of a run's report, for the template `maps.html.jinja`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from gpuvae import io
from gpuvae.evaluation.clusters import MIN_PEAK_DISTANCE_MM
from gpuvae.evaluation.p_values import format_p_value
from gpuvae.evaluation.permutation_tests import get_permutation_count
from gpuvae.reporting import brain_plots, html
from gpuvae.reporting.brain_renderer import BrainRenderer, MapPanel
from gpuvae.reporting.map_viewer import build_viewer, compute_script_hash
from gpuvae.results import MapRecord, PatternRecord, Run
from gpuvae.store.space import SurfaceSpace

_MAX_MAPS = 10
_MAX_EXPLORATORY_MAPS = 3
_MAX_DECODED_TARGETS = 3
_CLUSTERS_PER_MAP = 3
_PEAKS_PER_CLUSTER = 4
_PARCELS_PER_MAP = 10


def _format_peak_table(run: Run, peaks: pd.DataFrame) -> dict[str, Any]:
    """Format the strongest peaks of one map's largest clusters, from its rows of peaks.tsv.

    Runs of earlier releases have one peak for each cluster, and no p-values.
    """
    if "peak" not in peaks:
        peaks = peaks.assign(peak=1)
    main_peaks = peaks[peaks["peak"] == 1]
    size_column = "cluster_size" if "cluster_size" in peaks else "size_mm3"
    largest = main_peaks.nlargest(_CLUSTERS_PER_MAP, size_column)["cluster"]
    if "parcel" in peaks:  # each parcel is a cluster of size 1
        largest = main_peaks["cluster"].head(_PARCELS_PER_MAP)
        peaks = peaks.drop(columns="cluster_size")
    # The strongest cluster is shown even if it is small.
    is_shown = peaks["cluster"].isin([1, *largest]) & (peaks["peak"] <= _PEAKS_PER_CLUSTER)
    target_count = len(run.study.targets)
    permutation_count = get_permutation_count(run.recipe.maps.permutations, target_count)
    format_count, format_coordinate = "{:,.0f}".format, lambda mm: f"{mm + 0.0:g}"
    formats: dict[str, tuple[str, Callable[[Any], str]]] = {
        "cluster": ("cluster", str),
        "cluster_size": (run.store.space.element_names[1], format_count),
        "size_mm3": ("mm³", format_count),
        "size_mm2": ("mm²", format_count),
        "parcel": ("parcel", str),
        "structure": ("structure", lambda name: name.replace("_", " ")),
        "vertex": ("vertex", "{:.0f}".format),
        **{axis: (axis, format_coordinate) for axis in "xyz"},
        "statistic": ("statistic", "{:.2f}".format),
        "p_corrected": ("p (FWE)", lambda p: format_p_value(p, permutation_count, target_count)),
        "value": ("effect", "{:.3g}".format),
        "region": ("region", str),
    }
    shown = peaks[is_shown].dropna(axis=1, how="all")
    table = pd.DataFrame(
        {
            header: shown[name].map(format_cell, na_action="ignore").fillna("")
            for name, (header, format_cell) in formats.items()
            if name in shown
        }
    )
    table.loc[shown["peak"] > 1, "cluster"] = ""
    return html.format_table(table) | {"cluster_count": len(main_peaks), "peak_count": len(peaks)}


def _format_map_caption(record: MapRecord, element_names: tuple[str, str]) -> str:
    map_type = "Pattern" if isinstance(record, PatternRecord) else "Difference"
    count = record.significant_voxels
    caption = f"{map_type}: {count:,} significant {element_names[count != 1]}."
    if isinstance(record, PatternRecord) and record.fold_correlation is not None:
        caption += f" Mean between-fold spatial correlation: {record.fold_correlation:.2f}."
    return caption


def _build_viewers(run: Run, records: Sequence[MapRecord]) -> list[dict[str, Any]]:
    """Return a viewer of the significant maps of each modality that is a volume."""
    panels_by_renderer: dict[BrainRenderer, list[MapPanel]] = {}
    for record in records:
        panel = brain_plots.load_map_panel(run, record, run.path / "maps")
        panels = panels_by_renderer.setdefault(brain_plots.get_map_renderer(run, record), [])
        panels.append(replace(panel, title=f"{record.stem}: {record.meaning}"))
    viewers = (build_viewer(*item, "not significant") for item in panels_by_renderer.items())
    return [viewer for viewer in viewers if viewer]


def build_map_section(run: Run, render: Callable[..., str]) -> dict[str, Any]:
    """Return the content of `maps.html.jinja`, which reads it as `map_section`.

    `render(name, draw, *arguments)` saves `draw(run, *arguments)` as `figures/name`, and returns it
    as a base64 PNG. Without a mesh, a surface run has tables but no figures.
    """
    renderer = BrainRenderer.from_store(run.store)
    space = run.store.space
    peaks = run.table("peaks")

    def render_if_drawable(name: str, *arguments: Any) -> str:
        return render(name, *arguments) if renderer.can_draw else ""

    def describe_map(record: MapRecord) -> dict[str, Any]:
        map_peaks = peaks if peaks.empty else peaks[peaks["map"] == record.stem]
        return {
            "stem": record.stem,
            "meaning": record.meaning,
            "figure": render_if_drawable(
                f"{record.stem}_map", brain_plots.plot_brain_map, record, run.path / "maps"
            ),
            "caption": _format_map_caption(record, space.element_names),
            "peaks": None if map_peaks.empty else _format_peak_table(run, map_peaks),
        }

    target_names = [target.name for target in run.study.targets]
    records = [*run.manifest.patterns, *run.manifest.maps]
    significant = [record for record in records if record.significant_voxels]
    shown = sorted(significant[:_MAX_MAPS], key=lambda record: target_names.index(record.target))
    exploratory = [record for record in run.manifest.maps if not record.significant_voxels]
    mean_map_targets = (record.target for record in significant if record.measure == "mean")
    decoded = list(dict.fromkeys(mean_map_targets)) if "mean" in run.recipe.model.views else []
    if not renderer.can_draw:
        exploratory, decoded = [], []
    lacks_mesh = isinstance(space, SurfaceSpace) and not space.meshes
    viewers = _build_viewers(run, shown)
    return {
        "maps": list(map(describe_map, shown)),
        "omitted_map_count": len(significant) - len(shown),
        "viewers": viewers,
        "script_hash": compute_script_hash() if viewers else "",
        "can_draw": renderer.can_draw,
        "background": renderer.description,
        "element_names": space.element_names,
        "file_suffixes": space.file_suffixes,
        "percentile": run.recipe.maps.percentile,
        "has_patterns": bool(run.manifest.patterns),
        "has_p_values": "p_corrected" in peaks,
        "has_sub_peaks": "peak" in peaks and peaks["peak"].gt(1).any(),
        "has_hemisphere_clusters": "vertex" in peaks and lacks_mesh,
        "min_peak_distance_mm": MIN_PEAK_DISTANCE_MM,
        "decoded_figures": {
            target: render(f"{io.make_safe_filename(target)}_along", brain_plots.along, target)
            for target in decoded[:_MAX_DECODED_TARGETS]
        },
        "exploratory": list(map(describe_map, exploratory[:_MAX_EXPLORATORY_MAPS])),
        "reconstructions": render_if_drawable("reconstructions", brain_plots.reconstructions),
        "mask": render_if_drawable("mask", brain_plots.mask),
        "is_adjusted": not run.table("verdicts").empty,
    }
