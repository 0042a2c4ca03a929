"""Charts of a run's scores and training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix, roc_curve

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.evaluation.added_value import COMBINED_SUFFIX
from gpuvae.evaluation.p_values import describe_p_value
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.metrics import METRICS, PRIMARY_METRIC_NAMES
from gpuvae.reporting.style import (
    COLOURS,
    GREYS,
    LINE_STYLES,
    create_panels,
    truncate_label,
    use_report_style,
)
from gpuvae.reporting.summaries import label_model, label_models
from gpuvae.results import Run

_NOTE_STYLE: dict[str, Any] = {"color": GREYS[1], "va": "center", "fontsize": 8}
_MAX_SITES = 40
_MAX_LABELLED_CLASSES = 8
_SWEEP_METRICS = ("auc", "mae", "r2", "r")
_KEY_COLUMNS = ["model", "features", "probe"]


def format_metric_label(metric: str, target: str) -> str:
    """Return the axis label of `metric`, with the target's units if it is an error."""
    units = f" (units of {truncate_label(target)})" if METRICS[metric].scale == "error" else ""
    return METRICS[metric].label + units


def _get_target_colour(run: Run, target: str) -> str:
    """Return blue if `target` was predicted significantly, and otherwise grey."""
    return COLOURS[0] if target in run.predicted_targets else GREYS[0]


def _read_primary_metric_rows(run: Run, table: str, target: str) -> pd.DataFrame:
    """Return the rows of the run's `table` for `target` and its primary metric."""
    rows = run.table(table)
    return rows[(rows["target"] == target) & rows["metric"].isin(PRIMARY_METRIC_NAMES)]


@use_report_style()
def scores(run: Run, target: str) -> Figure:
    """Plot a target's AUC or MAE for every model and probe, with 95% CIs."""
    rows = _read_primary_metric_rows(run, "scores", run.get_target(target).name)
    figure, (axes,) = create_panels(1, 0.9 + 0.27 * len(rows), max_columns=1)
    for position, row in enumerate(rows.to_dict("records")):
        colour = _get_target_colour(run, target) if row["primary"] else GREYS[1]
        axes.plot([row["ci_low"], row["ci_high"]], [position] * 2, color=colour)
        axes.plot(row["value"], position, "D" if row["primary"] else "o", color=colour)
        if row["model"] == "chance":
            axes.axvline(row["value"], color="#999999", linestyle=":")
    axes.set_yticks(range(len(rows)), label_models(rows, run.store.space.element_names[1]))
    axes.set(
        xlabel=format_metric_label(rows["metric"].iloc[0], target),
        title=truncate_label(target),
        ylim=(len(rows) - 0.5, -0.5),
    )
    return figure


def _draw_roc_curve(
    axes: Axes, rows: pd.DataFrame, positive: str, label: str, **options: Any
) -> None:
    """Draw the ROC curve of the class `positive`, averaged over folds as the AUC is."""
    rates = np.linspace(0, 1, 101)
    curves = []
    for _, fold in rows.groupby("fold"):
        if (is_positive := fold["observed"] == positive).nunique() == 2:
            false_rates, true_rates, _ = roc_curve(is_positive, fold["predicted"].astype(float))
            curves.append(np.interp(rates, false_rates, true_rates))
    if curves:
        axes.plot([0, *rates], [0, *np.mean(curves, axis=0)], label=label, **options)


def _draw_confusion_matrix(axes: Axes, rows: pd.DataFrame, classes: tuple[str, ...]) -> None:
    counts = confusion_matrix(rows["observed"], rows["predicted"], labels=classes)
    axes.figure.colorbar(axes.imshow(counts, cmap="gray_r", vmin=0), label="participants")
    for (row, column), count in np.ndenumerate(
        counts if len(classes) <= _MAX_LABELLED_CLASSES else []
    ):
        colour = "white" if count > counts.max() / 2 else "black"
        axes.text(column, row, f"{count:,}", color=colour, ha="center", va="center")
    axes.set_xticks(
        range(len(classes)), [truncate_label(name, 14) for name in classes], rotation=90
    )
    axes.set_yticks(range(len(classes)), [truncate_label(name, 14) for name in classes])
    axes.set(xlabel="predicted", ylabel="observed")


@use_report_style()
def predictions(run: Run, target: str) -> Figure:
    """Plot predicted against observed values, or ROC curves (2 classes), or a confusion matrix."""
    variable = run.get_target(target)
    table = io.read_tsv(
        run.path / "predictions.tsv", [*_KEY_COLUMNS, "target", "observed", "predicted"]
    )
    score_rows = _read_primary_metric_rows(run, "scores", target)
    shown = score_rows[score_rows["primary"] | (score_rows["model"] != score_rows["model"].iloc[0])]
    by_key = table[table["target"] == target].groupby(_KEY_COLUMNS)
    element_name = run.store.space.element_names[1]
    rows = {
        label_model(key[0], element_name): by_key.get_group(key)
        for key in shown[_KEY_COLUMNS].itertuples(index=False, name=None)
    }
    figure: Figure = plot_predicted_vs_observed(rows, variable, _get_target_colour(run, target))
    return figure


@use_report_style()
def plot_predicted_vs_observed(
    rows: Mapping[Any, pd.DataFrame], target: Variable, colour: str = GREYS[0]
) -> Figure:
    """Plot a scatter, ROC curves or a confusion matrix, according to the type of `target`.

    `rows` maps each model's name to its rows of predictions.tsv, with the primary model first.
    """
    figure, (axes,) = create_panels(1, 4)
    classes = target.classes
    name = truncate_label(target.name)
    primary = next(iter(rows.values()))
    if len(classes) == 2:
        for index, (model, model_rows) in enumerate(rows.items()):
            line_colour = GREYS[1 + index // len(LINE_STYLES) % 2] if index else colour
            width = 1 if index else 2
            line_style = LINE_STYLES[index % len(LINE_STYLES)]
            _draw_roc_curve(
                axes,
                model_rows,
                classes[1],
                model,
                color=line_colour,
                linewidth=width,
                linestyle=line_style,
            )
        axes.set(
            xlabel="false positive rate",
            ylabel=f"true positive rate ({truncate_label(classes[1])})",
            aspect=1,
        )
        axes.legend(loc="lower right")
    elif classes:
        _draw_confusion_matrix(axes, primary, classes)
    else:
        observed = primary["observed"].astype(float)
        predicted = primary["predicted"].astype(float)
        axes.scatter(
            observed,
            predicted,
            s=10,
            color=colour,
            alpha=min(0.7, 20 / len(observed) ** 0.5),
            linewidths=0,
            rasterized=True,
        )
        axes.axline((observed.mean(),) * 2, slope=1, color="#999999", linestyle=":")
        axes.set(xlabel=f"observed {name}", ylabel=f"predicted {name}")
    axes.set_title(name)
    return figure


@use_report_style()
def sites(run: Run, target: str) -> Figure:
    """Plot a target's primary score within each of the largest sites."""
    score_rows = _read_primary_metric_rows(run, "scores", run.get_target(target).name)
    rows = _read_primary_metric_rows(run, "sites", target).merge(
        score_rows.loc[score_rows["primary"], _KEY_COLUMNS]
    )
    figure: Figure = plot_site_scores(rows, score_rows[score_rows["primary"]].iloc[0])
    return figure


@use_report_style()
def plot_site_scores(rows: pd.DataFrame, overall: pd.Series) -> Figure:
    """Plot one model's `rows` of sites.tsv with their 95% CIs, and its `overall` row of scores.tsv.

    Runs from before the sites had intervals show only the values.
    """
    rows = rows.nlargest(_MAX_SITES, "n")
    metric, target = overall["metric"], overall["target"]
    values, lows, highs = rows.reindex(columns=["value", "ci_low", "ci_high"]).to_numpy(float).T
    figure, (axes,) = create_panels(1, 1.3 + 0.2 * len(rows), max_columns=1)
    axes.axvspan(overall["ci_low"], overall["ci_high"], color="#e8e8e8", linewidth=0)
    axes.axvline(overall["value"], color=GREYS[1], linewidth=1, label="all sites, with 95% CI")
    axes.hlines(range(len(rows)), lows, highs, color=GREYS[0], linewidth=1)
    axes.plot(
        values,
        range(len(rows)),
        "o",
        markersize=5,
        label="site" + ", with 95% CI" * ("ci_low" in rows),
    )
    labels = [
        f"{truncate_label(site, 14)} (n = {n:,})"
        for site, n in zip(rows["site"], rows["n"], strict=True)
    ]
    axes.set_yticks(range(len(rows)), labels)
    # An axis that zoomed in would make chance differences between sites look large.
    if METRICS[metric].scale == "rate":
        limit = 1.02
        axes.axvline(0.5, color="#999999", linestyle=":", label="chance")
    else:  # a small site's interval can be far longer than the others
        largest = np.nanmax([*values, overall["value"]])
        limit = float(np.clip(np.nanmax([*highs, 0]), 1.3 * largest, 2 * largest)) or 1
    for position in np.flatnonzero(np.isnan(lows) & ~np.isnan(values)) if "ci_low" in rows else ():
        axes.text(0.01 * limit, int(position), "too few for a CI", **_NOTE_STYLE)
    clipped = np.flatnonzero(highs > limit)
    axes.plot([limit] * len(clipped), clipped, ">", color=GREYS[0], markersize=4, clip_on=False)
    for position in np.flatnonzero(np.isnan(values)):
        axes.text(0.01 * limit, int(position), "not estimable", **_NOTE_STYLE)
    axes.set(
        xlabel=format_metric_label(metric, target),
        xlim=(0, limit),
        ylim=(max(len(rows), 1) - 0.5, -0.5),
        title=f"{truncate_label(target)}, within each site",
    )
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@use_report_style()
def plot_gap_comparison(gaps: pd.DataFrame, groups: Variable, comparisons: pd.DataFrame) -> Figure:
    """Plot each group's corrected age gaps, and its adjusted difference from the first group.

    Args:
        gaps: One target's rows of age_gap.tsv. A participant's rows are averaged.
        groups: The participants' groups, with the reference first.
        comparisons: That target's rows of gap_comparison.tsv.
    """
    values = gaps.groupby("participant_id")["corrected_gap"].mean().reindex(groups.sample_ids)
    by_group = [values[groups.values == code].dropna() for code in range(len(groups.classes))]
    figure, (gap_axes, difference_axes) = create_panels(
        2, 1.3 + 0.55 * len(by_group), max_columns=2
    )
    rng = np.random.default_rng(0)
    for position, group_values in enumerate(by_group):
        jitter = rng.uniform(-0.2, 0.2, len(group_values))
        gap_axes.scatter(
            group_values, position + jitter, 8, GREYS[3], linewidths=0, rasterized=True
        )
    gap_axes.boxplot(
        by_group,
        positions=range(len(by_group)),
        orientation="horizontal",
        widths=0.55,
        showfliers=False,
        medianprops={"color": GREYS[0]},
    )
    labels = [
        f"{truncate_label(n, 18)} ({len(v)})" for n, v in zip(groups.classes, by_group, strict=True)
    ]
    gap_axes.set_yticks(range(len(labels)), labels)
    for row in comparisons.to_dict("records"):
        position = groups.classes.index(row["group"])
        colour = COLOURS[0] if row["p_corrected"] <= ALPHA else GREYS[0]
        difference_axes.plot([row["ci_low"], row["ci_high"]], [position] * 2, color=colour)
        difference_axes.plot(row["difference"], position, "D", color=colour)
        difference_axes.annotate(
            describe_p_value(row["p_corrected"]),
            (row["difference"], position),
            (0, 8),
            textcoords="offset points",
            ha="center",
        )
    difference_axes.annotate("reference", (0, 0), (4, 0), textcoords="offset points", va="center")
    limit = 1.15 * float(comparisons[["ci_low", "ci_high"]].abs().to_numpy().max()) or 1
    units = f"(units of {truncate_label(gaps['target'].iloc[0], 16)})"
    gap_axes.set(xlabel=f"corrected gap {units}", ylabel=truncate_label(groups.name, 18))
    difference_axes.set(
        xlabel=f"adjusted difference, with 95% CI {units}", xlim=(-limit, limit), yticks=[]
    )
    for axes in (gap_axes, difference_axes):
        axes.axvline(0, color="#999999", linestyle=":")
        axes.set_ylim(len(by_group) - 0.5, -0.5)
    return figure


@use_report_style()
def training(run: Run) -> Figure:
    """Plot each fold's training and validation loss against the optimiser step, for each view."""
    figure, all_axes = create_panels(len(run.recipe.model.views), 2.8, max_columns=2)
    for axes, view in zip(all_axes, run.recipe.model.views, strict=True):
        for fold in run.folds:
            history = run.read_history(fold.index).query("view == @view")
            for column, line_style, colour in zip(
                ("loss", "held_back_loss"), LINE_STYLES, GREYS, strict=False
            ):
                if history[column].isna().all():
                    continue
                label = "" if fold.index else {"loss": "training"}.get(column, "validation")
                axes.plot(
                    history["step"],
                    history[column],
                    line_style,
                    color=colour,
                    linewidth=1,
                    label=label,
                    marker="." * (len(history) < 3),
                )
        axes.set(xlabel="optimiser step", ylabel="loss (nats per frame)", title=f"{view} view")
    all_axes[0].legend()
    return figure


@use_report_style()
def sweep(table: pd.DataFrame, target: str) -> Figure:
    """Plot bars of each model and probe by latent size, from the table that `gv.sweep` returns."""
    rows = table[(table["target"] == target) & table["metric"].isin(_SWEEP_METRICS)]
    rows = rows[~rows["probe"].str.endswith(COMBINED_SUFFIX)]  # the sweep is of the latents alone
    latent_dims = sorted(rows["latent_dim"].unique())
    metrics = rows["metric"].unique()
    figure, all_axes = create_panels(len(metrics), 2.6 + 0.8 * (len(metrics) == 1), max_columns=1)
    models = list(rows["model"].unique())
    probes = list(rows["probe"].unique())
    for axes, metric in zip(all_axes, metrics, strict=True):
        series = rows[rows["metric"] == metric].groupby(["model", "probe"], sort=False)
        for index, ((model, probe), series_rows) in enumerate(series):
            positions = series_rows["latent_dim"].map(latent_dims.index) + 0.8 * (
                (index + 0.5) / len(series) - 0.5
            )
            axes.bar(
                positions,
                series_rows["value"],
                0.8 / len(series),
                label=f"{model}, {probe}",
                edgecolor="white",
                color=COLOURS[models.index(model) % len(COLOURS)],
                hatch=("", "//", "..", "xx", "\\\\", "--", "oo")[probes.index(probe) % 7],
            )
            axes.vlines(
                positions,
                series_rows["ci_low"],
                series_rows["ci_high"],
                color="black",
                linewidth=0.6,
            )
        axes.set_xticks(range(len(latent_dims)), latent_dims)
        axes.set(
            xlabel="latent size", ylabel=format_metric_label(metric, target).replace(" (", "\n(")
        )
    figure.suptitle(truncate_label(target))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure
