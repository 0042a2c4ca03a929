"""Compute group difference maps for any column of a finished run."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpuvae import io
from gpuvae.cohort.variables import read_target
from gpuvae.config.recipe import Settings
from gpuvae.config.resolution import resolve_contrast_recipe
from gpuvae.evaluation.study import Study
from gpuvae.reporting import brain_plots, html
from gpuvae.reporting.brain_renderer import BrainRenderer
from gpuvae.results import CONTRASTS_DIRECTORY, ContrastManifest, Run
from gpuvae.workflow.connectome import write_contrast_connectome
from gpuvae.workflow.maps import write_maps

log = logging.getLogger(__name__)

_MAP_SUFFIXES = ("", "_unthresholded", "_significant")


def contrast(
    run: Run | io.PathLike,
    target: str,
    out: io.PathLike | None = None,
    settings: Settings = (),
    *,
    device: str = "auto",
) -> list[Path]:
    """Write and plot the decoded difference maps of a target, and return the maps' paths.

    Args:
        run: A finished run, or its directory.
        target: Any column of its participants table, categorical or continuous.
        out: A directory for the maps and figures. By default `contrasts/TARGET` in the run.
        settings: Changes to the run's recipe, such as `{"maps.percentile": 95}`.
        device: `auto`, `cpu` or `cuda`.
    """
    run = Run(run.path if isinstance(run, Run) else run, device)
    recipe = resolve_contrast_recipe(run.recipe, settings, target)
    scan_metadata = (
        run.scan_metadata
        if run.scan_metadata.is_measured
        else replace(run.scan_metadata, scans=run.store.scans)
    )
    design = scan_metadata.build_design(recipe)
    study = Study.from_design(design, (), run.folds)
    variable = read_target(design.table, target, 2, recipe.probe, design.scans)
    with io.lock_directory(
        out or run.path / CONTRASTS_DIRECTORY / io.make_safe_filename(target), "contrast"
    ) as locked_directory:
        previous = locked_directory.read_manifest(ContrastManifest)
        model, latents = run.model(), run.latents()
        records, _ = write_maps(study, run.store, model, latents, [variable], locked_directory.path)
        directory = locked_directory.path
        names = [
            path.name
            for record in records
            for suffix in _MAP_SUFFIXES
            for path in run.store.space.get_image_paths(directory / f"{record.stem}{suffix}")
        ]
        renderer = BrainRenderer.from_store(run.store)
        if not renderer.can_draw:
            log.info(renderer.description)
        for record in records if renderer.can_draw else ():
            draw = partial(brain_plots.plot_brain_map, run, record, directory)
            html.render_figure(draw, directory / record.stem)
            names += [f"{record.stem}.png", f"{record.stem}.pdf"]
        names.append("peaks.tsv")
        names += write_contrast_connectome(run, study, model, latents, variable, records, directory)
        io.remove_files(
            locked_directory.path, set(previous.files if previous else ()).difference(names)
        )
        locked_directory.mark_finished(
            ContrastManifest(
                maps=records, files=names, results_fingerprint=run.manifest.results_fingerprint
            )
        )
        return [
            path
            for record in records
            for path in run.store.space.get_image_paths(directory / record.stem)
        ]
