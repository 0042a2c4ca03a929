"""Write a run's self-contained report.html, and its figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from gpuvae import io
from gpuvae.cohort.table_reader import find_column
from gpuvae.config.components import CONFOUNDS
from gpuvae.config.recipe import DEFAULTS, Recipe, flatten_settings, load_recipe
from gpuvae.errors import OutputError
from gpuvae.evaluation import demographics
from gpuvae.metrics import METRICS
from gpuvae.reporting import charts, embedding, html, methods_text, summaries
from gpuvae.reporting.demographics_table import format_demographics
from gpuvae.reporting.map_section import build_map_section
from gpuvae.reporting.network_section import build_network_section
from gpuvae.results import Run
from gpuvae.views import VIEWS

_OUTLIER_RATIO = 2  # times the median error
# Settings that may hold a path or an id.
_PRIVATE_KEYS = (
    "cohort.pattern",
    "cohort.where",
    "cohort.exclude",
    "train.start_from",
    "baselines.atlas",
    "prepare.mesh",
)


def _count_outlier_scans(run: Run) -> pd.DataFrame:
    """Count each view's scans whose reconstruction error is far above their fold's median."""
    errors = run.table("scan_errors")
    if errors.empty:
        return errors
    errors = errors[errors["model"] == errors["model"].iloc[0]]
    error_ratios = errors["error"] / errors.groupby(["view", "fold"])["error"].transform("median")
    by_view = error_ratios.groupby(errors["view"], sort=False)
    columns = {
        f"scans with over {_OUTLIER_RATIO} times the median error": by_view.agg(
            lambda ratios: (ratios > _OUTLIER_RATIO).sum()
        ).astype(int),
        "maximum error / median error": by_view.max(),
    }
    return pd.DataFrame(columns).reset_index()


def _iterate_notices(run: Run) -> Iterator[str]:
    """Yield the report's warnings: simulated data, training warnings and duplicate scans."""
    if run.manifest.simulated:
        yield html.SIMULATION_NOTICE
    for fold in run.folds:
        yield from (
            f"Fold {fold.index}: {text}" for text in run.read_model_manifest(fold.index).warnings
        )
    if duplicates := run.scan_metadata.find_exact_duplicates():
        yield f"{len(duplicates)} scans are each copied under several ids. Those ids share a fold."


def _count_invalid_voxels(run: Run) -> pd.DataFrame:
    """Count the scans with non-finite or constant voxels, and the maximum per scan."""
    counts = pd.DataFrame(map(vars, run.scan_metadata.scans))[
        ["non_finite_voxels", "constant_voxels"]
    ]
    table = pd.DataFrame({"scans": counts.gt(0).sum(), "maximum per scan": counts.max()})
    table.insert(0, run.store.space.element_names[1], ["non-finite", "constant"])
    return table[table["scans"] > 0]


def _read_demographics(run: Run) -> pd.DataFrame:
    """Read demographics.tsv, or build it for a run from before that table existed."""
    path = run.path / "demographics.tsv"
    if path.exists():
        return io.read_tsv(path, demographics.TEXT_COLUMNS)
    return demographics.build_demographics(run.study)


def _format_redacted_recipe(recipe: Recipe) -> str:
    """Return `recipe` as TOML, hiding the settings that may hold a path or an id."""
    settings = dict(flatten_settings(recipe.model_dump()))
    private_keys = [key for key in _PRIVATE_KEYS if settings[key] != DEFAULTS[key]]
    private_keys += [] if recipe.prepare.mask in ("auto", "none") else ["prepare.mask"]
    text = load_recipe(recipe, dict.fromkeys(private_keys, "/hidden")).to_toml()
    return text.replace('"/hidden"', '"(see recipe.toml)"')


@dataclass(frozen=True)
class _FigureRenderer:
    """Saves a run's figures in its `figures` directory, and returns them as base64 PNGs."""

    run: Run

    def render(
        self, name: str, draw: Callable[..., Figure], *arguments: Any, **options: Any
    ) -> str:
        """Save `draw(run, ...)` as `figures/name`, and return it for embedding."""
        stem = self.run.path / "figures" / name
        return html.render_figure(partial(draw, self.run, *arguments, **options), stem)

    def render_target(self, target: str) -> dict[str, str]:
        """Render a target's charts, keyed by the plot function's name, as their files are."""
        plotters = [charts.scores, charts.predictions]
        sites = self.run.study.sites
        is_site = sites and sites.name == find_column(self.run.study.table, target)
        if sites and len(sites.classes) > 1 and not is_site:
            plotters.append(charts.sites)
        stem = io.make_safe_filename(target)
        return {
            plot.__name__: self.render(f"{stem}_{plot.__name__}", plot, target) for plot in plotters
        }

    def render_latent_map(self, view: str) -> str:
        return self.render(f"latent_map_{view}", embedding.latent_map, view, findings_only=True)


def _format_site_table(sites: pd.DataFrame, scores: pd.DataFrame) -> dict[str, object]:
    """Format the primary and confounds-only models' `sites` rows, given one target's `scores`."""
    if sites.empty or sites["site"].nunique() < 2:
        return html.format_table(pd.DataFrame())
    is_shown = scores["primary"] | (scores["model"] == CONFOUNDS)
    rows = sites.merge(scores.loc[is_shown, ["target", "model", "probe", "metric"]])
    rows = rows.assign(
        column=[
            f"{summaries.label_model(model)}: {METRICS[metric].label}"
            + " (95% CI)" * ("ci_low" in rows)
            for model, metric in zip(rows["model"], rows["metric"], strict=True)
        ],
        text=html.format_intervals(rows),
    )
    table = rows.pivot_table("text", ["site", "n"], "column", "first", sort=False).reset_index()
    table = table.sort_values("n", ascending=False, kind="stable")
    return html.format_table(
        table.rename(columns={"site": "Site", "n": "Participants"}), html.MAX_SITES
    )


def _build_target_sections(run: Run, renderer: _FigureRenderer) -> list[dict[str, Any]]:
    """Return each target's summary, score table and charts. Significant ones are charted first."""
    target_summaries = summaries.summarize_targets(run)
    charted = sorted(target_summaries, key=lambda summary: not summary["is_significant"])[
        : html.MAX_CHARTED_TARGETS
    ]
    scores, added_value, sites = map(run.table, ("scores", "added_value", "sites"))
    element_name = run.store.space.element_names[1]

    def build_section(summary: dict[str, Any]) -> dict[str, Any]:
        name = summary["target"]
        rows = scores[scores["target"] == name]
        return summary | {
            "table": html.format_scores_table(rows, element_name),
            "added_value_table": html.format_added_value_table(added_value, name),
            "sites": _format_site_table(sites, rows),
            "figures": renderer.render_target(name) if summary in charted else {},
        }

    return list(map(build_section, target_summaries))


def write_report(run: Run) -> Path:
    """Write the figures and report.html of `run`, whose lock the caller holds. Return its path."""
    renderer = _FigureRenderer(run)
    views = [view for view in run.recipe.model.views if not VIEWS[view].build_custom_vae]
    seconds = [(stage, f"{duration:.1f}") for stage, duration in run.manifest.seconds.items()]
    tables = {
        "reconstruction": run.table("reconstruction"),
        "identification": run.table("identification"),
        "outlier_scans": _count_outlier_scans(run),
        "invalid_voxels": _count_invalid_voxels(run),
        "seconds": pd.DataFrame(seconds, columns=["stage", "seconds"]),
    }
    html.write_page(
        run.report,
        "report.html.jinja",
        run=run,
        has_site_intervals="ci_low" in run.table("sites"),
        element_names=run.store.space.element_names,
        name=io.get_published_path(run.path).name,
        notices=list(_iterate_notices(run)),
        exclusions=run.manifest.exclusions,
        methods=methods_text.describe_methods(run),
        targets=_build_target_sections(run, renderer),
        demographic_sections=format_demographics(_read_demographics(run)),
        latent_maps={view: renderer.render_latent_map(view) for view in views},
        map_section=build_map_section(run, renderer.render),
        network_section=build_network_section(run, renderer.render),
        tables={name: html.format_table(rows) for name, rows in tables.items()},
        figures={"training": renderer.render("training", charts.training)},
        recipe=_format_redacted_recipe(run.recipe),
    )
    return run.report


def report(run: Run | io.PathLike, *, device: str = "auto") -> Path:
    """Regenerate the figures and report.html of a finished run, and return the report's path.

    Args:
        run: A finished run, or its directory.
        device: `auto`, `cpu` or `cuda`.
    """
    run = Run(run.path if isinstance(run, Run) else run, device)
    if run.manifest.scores_only:
        raise OutputError(f"{run.path} has only scores. Repeat its command without --scores-only.")
    with io.lock_directory(run.path, "run"):
        return write_report(run)
