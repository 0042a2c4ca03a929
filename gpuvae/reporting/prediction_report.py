"""Write the HTML report of `predict`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuvae.cohort.variables import Variable
from gpuvae.config.components import CHANCE, CONFOUNDS
from gpuvae.evaluation.cohort_predictions import TargetPredictions, describe_verdict
from gpuvae.evaluation.external_validation import MIN_SCORED_PARTICIPANTS, ExternalScores
from gpuvae.evaluation.p_values import format_p_value
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.metrics import METRICS
from gpuvae.predictor.predictor import Predictor
from gpuvae.reporting import charts, html, summaries
from gpuvae.reporting.demographics_table import format_demographics
from gpuvae.reporting.prediction_methods import describe_prediction_methods
from gpuvae.reporting.prose import capitalize, join_with_and
from gpuvae.store.contract import ValidatedInputs


def _list_notices(inputs: ValidatedInputs, predictions: Sequence[TargetPredictions]) -> list[str]:
    """Return the report's warnings: simulated data, training overlap and rejected scans."""
    notices = html.list_simulation_notices(inputs.store)
    is_seen = predictions[0].is_seen
    samples = "visits" if predictions[0].target.by_visit else "participants"
    if is_seen is None:
        notices.append(
            "This predictor was loaded without its run, so it cannot tell whether it was fitted on "
            "any of these participants or their relatives. If it was, the scores are inflated."
        )
    elif is_seen.any():
        notices.append(
            f"{is_seen.sum():,} of {len(is_seen):,} {samples} were used to fit this predictor, or "
            "are relatives of those who were. They are predicted only by folds that were trained "
            "on none of their family, so their scores are cross-validated, and are not an "
            "external validation."
        )
    if rejected_count := np.count_nonzero(inputs.rejection_reasons):
        notices.append(
            f"{rejected_count:,} of {len(inputs.store.scans):,} scans could not be used, being "
            "unlike those that the predictor was fitted on."
        )
    notices += [
        f"{result.target.name}: {count:,} of {len(result.sample_ids):,} {samples} had no "
        "prediction, and the scores omit them. predictions.tsv gives each reason."
        for result in predictions
        if (count := np.count_nonzero(~result.is_predicted))
    ]
    return notices


def _describe_baselines(rows: pd.DataFrame) -> str:
    """Describe the baselines in one target's `rows` of scores.tsv, by its first metric."""
    metric = METRICS[rows["metric"].iloc[0]]
    baselines = rows[rows["metric"] == metric.name].set_index("model")
    sentences = []
    if CHANCE in baselines.index and metric.scale != "rate":  # a rate's is in the headline
        sentences.append(f"Chance is {summaries.format_numbers(baselines['value'][CHANCE])[0]}.")
    if CONFOUNDS in baselines.index:
        confounds: Any = baselines.loc[CONFOUNDS]
        names = join_with_and(confounds["features"].split("+"))
        (value,) = summaries.format_numbers(confounds["value"])
        sentences.append(f"The confounds alone ({names}) give {value}.")
    return " ".join(sentences)


def _select_site_rows(sites: pd.DataFrame, target_name: str) -> pd.DataFrame:
    """Return one target's rows of sites.tsv, largest site first, without the small sites."""
    if sites.empty:
        return sites
    # A smaller site's means would show individuals.
    is_shown = (sites["target"] == target_name) & (sites["n"] >= MIN_SCORED_PARTICIPANTS)
    return sites[is_shown].sort_values("n", ascending=False, kind="stable")


def _format_site_table(rows: pd.DataFrame) -> dict[str, Any]:
    """Format the result of `_select_site_rows`, with each score and its CI in one column."""
    if rows.empty:
        return html.format_table(rows)
    table = rows.dropna(axis=1, how="all").assign(metric=html.format_intervals(rows))
    table = table.drop(columns=["target", "value", "ci_low", "ci_high"], errors="ignore")
    names = {"metric": f"{METRICS[rows['metric'].iloc[0]].label} (95% CI)", "n": "participants"}
    table = table.rename(columns=names | {"n_withheld": "withheld"})
    return html.format_table(table.rename(columns=capitalize), html.MAX_SITES)


def _build_target_section(
    result: ExternalScores, tables: dict[str, pd.DataFrame], warning: str, is_charted: bool
) -> dict[str, Any]:
    """Return one target's sentences, tables and figures. `warning` is of its run's verdict."""
    target = result.primary.target
    rows = tables["scores"][tables["scores"]["target"] == target.name]
    site_rows = _select_site_rows(tables["sites"], target.name)
    figures = {}
    if is_charted:
        by_model = {
            summaries.label_model(entry.key.model): pd.DataFrame(entry.build_prediction_rows())
            for entry in (result.primary, *result.baselines)
        }
        figures["predictions"] = partial(charts.plot_predicted_vs_observed, by_model, target)
        if len(site_rows) and site_rows["site"].nunique() > 1:
            site_scores = site_rows.drop_duplicates("site")  # a multiclass target repeats them
            figures["sites"] = partial(charts.plot_site_scores, site_scores, rows.iloc[0])
    return {
        "target": target.name,
        "description": f"{rows['n'].iloc[0]:,} participants; {target.format_summary()}",
        "is_significant": False,
        "headline": summaries.describe_score(rows.iloc[0]),
        "score": _describe_baselines(rows),
        "added_value": summaries.describe_added_value(tables["added_value"], target.name),
        "baseline": warning,
        "table": html.format_scores_table(rows),
        "added_value_table": html.format_added_value_table(tables["added_value"], target.name),
        "sites": _format_site_table(site_rows),
        "figures": {name: html.render_figure(draw) for name, draw in figures.items()},
    }


def _build_comparison_section(groups: Variable, tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Return the findings, table and figures of the comparison of age gaps between `groups`."""
    rows, gaps = tables["gap_comparison"], tables["age_gap"]
    columns = {
        "Target": rows["target"],
        "Group": rows["group"] + " (n = " + rows["n"].astype(str) + ")",
        "Reference": rows["reference"] + " (n = " + rows["n_reference"].astype(str) + ")",
        "Difference (95% CI)": html.format_intervals(rows, "difference"),
        "p": rows["p_value"].map(format_p_value),
    }
    if len(rows) > 1:
        columns["Corrected p"] = rows["p_corrected"].map(format_p_value)
    return {
        "findings": [
            {
                "target": groups.name,
                "headline": summaries.describe_gap_comparison(row, len(rows)),
                "is_significant": row["p_corrected"] <= ALPHA,
                "baseline": "",
            }
            for row in rows.to_dict("records")
        ],
        "table": html.format_table(pd.DataFrame(columns)),
        "figures": [
            html.render_figure(
                partial(charts.plot_gap_comparison, gaps[gaps["target"] == name], groups, part)
            )
            for name, part in rows.groupby("target")
        ],
    }


def write_prediction_report(
    directory: Path,
    predictor: Predictor,
    inputs: ValidatedInputs,
    predictions: Sequence[TargetPredictions],
    scores: Sequence[ExternalScores],
    tables: dict[str, pd.DataFrame],
    groups: Variable | None = None,
) -> None:
    """Write report.html in `directory`, from the results and `tables` of `predict`.

    `groups` are those whose age gaps `tables` compares, if any.
    """
    targets = [
        _build_target_section(
            result,
            tables,
            describe_verdict(predictor, result.primary.target.name),
            is_charted=index < html.MAX_CHARTED_TARGETS,
        )
        for index, result in enumerate(scores)
    ]
    html.write_page(
        directory / "report.html",
        "prediction.html.jinja",
        name="Predictions",
        notices=_list_notices(inputs, predictions),
        exclusions=inputs.store.exclusions,
        methods=describe_prediction_methods(
            predictor, inputs, predictions[0], scores, tables.get("gap_comparison")
        ),
        targets=targets,
        demographic_sections=format_demographics(tables["demographics"]),
        min_site_size=MIN_SCORED_PARTICIPANTS,
        comparison=groups and _build_comparison_section(groups, tables),
    )
