"""Summarise a run's result tables in sentences."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.config.components import CHANCE
from gpuvae.evaluation import verdicts
from gpuvae.evaluation.added_value import COMBINED_SUFFIX
from gpuvae.evaluation.cross_validation import ADJUSTED_SUFFIX
from gpuvae.evaluation.p_values import describe_p_value
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.evaluation.unused_columns import describe_predictive_columns
from gpuvae.latents.baselines import BASELINES
from gpuvae.metrics import METRICS, PRIMARY_METRIC_NAMES
from gpuvae.reporting.prose import capitalize, join_with_and
from gpuvae.results import Run

_COMPARISON_PHRASES = {
    "better": "The VAE beat the best baseline",
    "unclear": "The VAE did not clearly beat the best baseline",
    "level": "The VAE did not beat the best baseline",
    "worse": "The VAE did worse than the best baseline",
}


def format_numbers(*values: float, max_decimals: int = 20) -> list[str]:
    """Format `values` with equal decimals, which give the largest three significant digits."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0)
    decimals = max(2 - math.floor(math.log10(largest)), 0) if largest else 0
    decimals = min(decimals, max_decimals)
    return [f"{value:z,.{decimals}f}" if math.isfinite(value) else "n/a" for value in values]


def _format_with_ci(row: Any) -> str:
    decimals = len(format_numbers(row["value"])[0].partition(".")[2])
    value, low, high = (f"{row[name]:z,.{decimals}f}" for name in ("value", "ci_low", "ci_high"))
    return f"{value} (95% CI {low} to {high})"


def describe_score(row: Any) -> str:
    """Return a sentence with the metric, value and 95% CI in a `row` of scores.tsv."""
    label = METRICS[row["metric"]].label
    if pd.isna(row["value"]):
        return f"There are too few participants to estimate the {label}."
    chance = " Chance is 0.5." if METRICS[row["metric"]].scale == "rate" else ""
    return f"The {label} is {_format_with_ci(row)}.{chance}"


def describe_added_value(table: pd.DataFrame, target_name: str, is_significant: bool = True) -> str:
    """Return a sentence on the target's primary metric in added_value.tsv, or "" if it has none.

    Unless the target `is_significant`, an improvement is followed by a caveat.
    """
    rows = [
        row
        for row in table.to_dict("records")
        if row["target"] == target_name and row["metric"] in PRIMARY_METRIC_NAMES
    ]
    if not rows or pd.isna((row := rows[0])["difference"]):
        return ""
    label = METRICS[row["metric"]].label
    combined, alone = format_numbers(row["with_scans"], row["confounds_alone"])
    if row["ci_low"] == row["ci_high"] == 0:  # as when the scans got no weight in any fold
        return f"The scans do not improve on the confounds alone: {label} {alone} either way."
    is_error = METRICS[row["metric"]].scale == "error"  # its differences are relatively small
    difference, low, high = format_numbers(
        row["difference"],
        row["ci_low"],
        row["ci_high"],
        max_decimals=len(alone.partition(".")[2]) + is_error,
    )
    is_better = row["verdict"] == "better"
    finding = {"better": "improve", "unclear": "do not clearly improve"}.get(
        row["verdict"], "do not improve"
    )
    caveat = " That does not make it a finding." if is_better and not is_significant else ""
    return (
        f"The scans {finding} on the confounds alone: {label} {combined} with the "
        f"scans and {alone} without (difference {difference}, 95% CI {low} to {high}).{caveat}"
    )


def describe_gap_comparison(row: Mapping[Any, Any], test_count: int) -> str:
    """Return a sentence for a `row` of gap_comparison.tsv, which has `test_count` rows."""
    difference, low, high = format_numbers(row["difference"], row["ci_low"], row["ci_high"])
    finding = "does not clearly differ between {group} and {reference}"
    if row["p_corrected"] <= ALPHA:
        direction = "higher" if row["difference"] > 0 else "lower"
        finding = f"is {direction} in {{group}} than in {{reference}}"
    target = "" if row["target"].lower() == "age" else f" ({row['target']})"
    groups = {"group": f"'{row['group']}'", "reference": f"'{row['reference']}'"}
    return (
        f"The brain age gap{target} {finding.format(**groups)} (difference "
        f"{difference}, 95% CI {low} to {high}; {'corrected ' * (test_count > 1)}"
        f"{describe_p_value(row['p_corrected'])}; n = {row['n']:,} and {row['n_reference']:,}), "
        f"adjusted for {join_with_and(row['allowing_for'].split(', '))}."
    )


def format_prediction_lines(directory: Path, compare: str | None = None) -> list[str]:
    """Return the terminal's lines for the scores, and any gap comparison, that `predict` wrote."""

    def read_table(name: str) -> pd.DataFrame:
        path = directory / f"{name}.tsv"
        text_columns = ("target", "group", "reference", "allowing_for")
        return io.read_tsv(path, text_columns) if path.exists() else pd.DataFrame()

    added_value = read_table("added_value")
    lines = [
        f"{row['target']}: {describe_score(row)} {describe_added_value(added_value, row['target'])}"
        for row in read_table("scores").to_dict("records")
        if row["primary"] and row["metric"] in PRIMARY_METRIC_NAMES
    ]
    comparisons = read_table("gap_comparison").to_dict("records") if compare else []
    lines += [f"{compare}: {describe_gap_comparison(row, len(comparisons))}" for row in comparisons]
    return [line.strip() for line in lines]


def describe_test_verdict(
    row: Mapping[Any, Any], permutation_count: int = 0, target_count: int = 1
) -> str:
    """Return a sentence with the verdict and p-value in a `row` of verdicts.tsv.

    `permutation_count` and `target_count` give the smallest corrected p-value.
    """
    confounds = None if pd.isna(row["confounds"]) else join_with_and(row["confounds"].split(", "))
    adjustment = f", adjusted for {confounds}" if confounds else ""
    strongest = row.get("strongest_confound") or confounds
    corrected = "corrected " if target_count > 1 else ""
    p = corrected + describe_p_value(row["p_corrected"], permutation_count, target_count)
    return {
        verdicts.PREDICTED: f"The scans predict it{adjustment} ({p}).",
        verdicts.INCONSISTENT: f"The test is significant{adjustment} ({p}), but the scans alone "
        "score at or near chance, so nothing is claimed.",
        verdicts.INSEPARABLE: f"It cannot be separated from {strongest}, so nothing is claimed.",
        verdicts.CONFOUNDED: f"Its score is explained by a confound, chiefly {strongest}: there is "
        f"no evidence that the scans predict it{adjustment} ({p}).",
        verdicts.TOO_FEW: f"There are too few participants to tell whether the scans predict it "
        f"({p}).",
        verdicts.NO_EVIDENCE: f"There is no evidence that the scans predict it{adjustment} ({p}).",
        verdicts.UNTESTED: "It was not tested, as probe.permutations is 0.",
    }[row["verdict"]]


def describe_baseline(model: str, element_name: str = "voxels") -> str:
    """Return a noun phrase for the baseline `model`, in a space of `element_name` (a plural)."""
    return BASELINES[model].description.replace("voxels", element_name)


def label_model(model: str, element_name: str = "voxels") -> str:
    """Return the name in tables and legends of `model`, a value in scores.tsv."""
    if model not in BASELINES:
        return model.replace("vae", "VAE")
    return capitalize(describe_baseline(model, element_name).removeprefix("the "))


def label_models(rows: pd.DataFrame, element_name: str = "voxels") -> list[str]:
    """Return a readable name for the model and probe in each of the `rows` of scores.tsv."""
    suffixes = {ADJUSTED_SUFFIX: ", confounds regressed out", COMBINED_SUFFIX: " and confounds"}

    def label_row(row: Mapping[Any, Any]) -> str:
        model, probe = row["model"], row["probe"]
        name = label_model(model, element_name)
        for suffix, phrase in suffixes.items():
            if probe.endswith(suffix):
                name, probe = name + phrase, probe.removesuffix(suffix)
        notes = [probe] * (model != CHANCE) + ["primary"] * bool(row["primary"])
        return f"{name} ({', '.join(notes)})" if notes else name

    return list(map(label_row, rows.to_dict("records")))


def _describe_baseline_comparison(
    scores: pd.DataFrame,
    comparisons: pd.DataFrame,
    is_significant: bool,
    element_name: str = "voxels",
) -> str:
    """Return a sentence that compares one target's primary score with its best baseline."""
    baselines = scores[scores["model"].isin(BASELINES)]
    if baselines.empty:
        return "No baseline was run."
    primary = scores[scores["primary"]].iloc[0]
    metric = METRICS[primary["metric"]]
    best = baselines.iloc[int((metric.sign * baselines["value"]).argmax())]
    verdict = comparisons.set_index("baseline").loc[best["model"], "verdict"]
    if verdict == "unclear" and metric.sign * (primary["value"] - best["value"]) <= 0:
        verdict = "level"
    caveat = (
        " That does not make it a finding." if verdict == "better" and not is_significant else ""
    )
    value, best_value = format_numbers(primary["value"], best["value"])
    return (
        f"{_COMPARISON_PHRASES[str(verdict)]}, {describe_baseline(best['model'], element_name)} "
        f"({metric.label} {value} against {best_value}).{caveat}"
    )


def _describe_weak_score(scores: pd.DataFrame) -> str:
    """Return a caveat if the CI of the primary AUC or r, in one target's `scores`, has chance."""
    lower_bounds = scores[scores["primary"]].set_index("metric")["ci_low"]
    name, chance = ("auc", 0.5) if "auc" in lower_bounds else ("r", 0)
    if lower_bounds.get(name, math.inf) > chance:
        return ""
    return (
        f"The prediction is weak or imprecise: the CI of its {METRICS[name].label} includes chance."
    )


def summarize_targets(run: Run) -> list[dict[str, Any]]:
    """Return each target's verdict, baseline comparison and scores, as a dict of sentences."""
    tables = {name: run.table(name) for name in ("scores", "comparisons", "permutations")}
    added_value = run.table("added_value")
    element_name = run.store.space.element_names[1]
    verdict_by_target = {row["target"]: row for row in run.table("verdicts").to_dict("records")}

    def select_rows(table: str, target: Variable) -> pd.DataFrame:
        rows = tables[table]
        return (
            rows[(rows["target"] == target.name) & rows["metric"].isin(PRIMARY_METRIC_NAMES)]
            if len(rows)
            else rows
        )

    def summarize_target(target: Variable) -> dict[str, Any]:
        scores = select_rows("scores", target)
        primary = scores[scores["primary"]].iloc[0]
        details = []
        for _, row in scores[scores["probe"].str.endswith(ADJUSTED_SUFFIX)].iterrows():
            details.append(
                f"With the confounds regressed out, the {METRICS[row['metric']].label} is "
                f"{_format_with_ci(row)}."
            )
        if verdict := verdict_by_target.get(target.name):
            headline = describe_test_verdict(
                verdict, run.study.permutation_count, len(verdict_by_target)
            )
            if pd.isna(verdict["confounds"]):
                details.append("No site, motion or other confound was detected.")
        else:  # the run has no verdicts.tsv
            headline = "This run's test was not adjusted for confounds. Repeat it for a verdict."
            details += [
                f"Adjusted for site only, {describe_p_value(row['p_value'], row['permutations'])}."
                for row in select_rows("permutations", target).to_dict("records")
            ]
        is_significant = target.name in run.predicted_targets
        all_scores = tables["scores"][tables["scores"]["target"] == target.name]
        caveat = _describe_weak_score(all_scores) if is_significant else ""
        unused = describe_predictive_columns(run.study, target)
        return {
            "target": target.name,
            "unused_columns": unused and f"Unused columns that alone predict it: {unused}.",
            "description": f"{primary['n']:,} participants; {target.format_summary()}",
            "is_significant": is_significant,
            "headline": headline,
            "score": f"{describe_score(primary)} {caveat}".strip(),
            "added_value": describe_added_value(added_value, target.name, is_significant),
            "baseline": _describe_baseline_comparison(
                scores, select_rows("comparisons", target), is_significant, element_name
            ),
            "details": " ".join(details),
        }

    return list(map(summarize_target, run.study.targets))


def format_verdict_lines(run: Run) -> list[str]:
    """Return the terminal's lines: each target's verdict and baseline, then any added value."""
    lines = []
    for summary in summarize_targets(run):
        lines.append(f"{summary['target']}: {summary['headline']} {summary['baseline']}")
        lines += [f"  {summary['added_value']}"] if summary["added_value"] else []
    return lines
