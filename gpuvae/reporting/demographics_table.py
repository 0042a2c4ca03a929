"""Format demographics.tsv as the first table of a paper: a column for each group."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from gpuvae.reporting.prose import join_with_and
from gpuvae.reporting.style import truncate_label

_MAX_COVARIATES = 30
_MAX_GROUPS = 8
_MAX_LEVELS = 6  # a covariate with more goes in a collapsed table
_MAX_NAMED_IMBALANCES = 8


def _format_summary(row: Mapping[Any, Any], decimals: int) -> str:
    """Return "count (percent%)" or "mean (SD)" for a row of demographics.tsv."""
    if pd.notna(row["count"]):
        return f"{int(row['count']):,}" + (f" ({row['percent']:.0f}%)" if row["n"] else "")
    if pd.isna(row["mean"]):
        return "n/a"
    return f"{row['mean']:z,.{decimals}f} ({row['sd']:,.{decimals}f})"


def _format_smd(rows: pd.DataFrame) -> str:
    """Return the standardised difference of largest magnitude in `rows`, marked if imbalanced."""
    values = rows["smd"].dropna()
    if values.empty:
        return ""
    smd = values.iloc[int(values.abs().argmax())]
    return f"{smd:z.2f}".replace("inf", "∞") + (" †" if rows["imbalanced"].any() else "")


def _format_row(rows: pd.DataFrame, sample_count: int) -> list[str]:
    """Return the cells of one covariate or level, from its `rows`: all samples, then the groups."""
    name, level = rows[["covariate", "level"]].iloc[0]
    label = f"{name}, mean (SD)" if pd.isna(level) else f"{name}: {truncate_label(level)}, n (%)"
    std = rows["sd"].iloc[0]  # it gets two significant digits
    decimals = max(1 - math.floor(math.log10(std)), 0) if std > 0 else 0
    shown = rows.head(1 + _MAX_GROUPS).to_dict("records")
    summaries = [_format_summary(row, decimals) for row in shown]
    return [label, *summaries, _format_smd(rows), f"{sample_count - rows['n'].iloc[0]:,}"]


def _describe_imbalances(rows: pd.DataFrame) -> str:
    """Name the imbalanced covariates in one target's `rows`, by whether they are adjusted for."""
    sentences = []
    for is_adjusted, phrase in ((True, "adjusted for"), (False, "not adjusted for")):
        selected = rows[rows["imbalanced"] & (rows["adjusted"] == is_adjusted)]
        names = list(selected["covariate"].unique())
        if len(names) > _MAX_NAMED_IMBALANCES:
            names[_MAX_NAMED_IMBALANCES - 1 :] = [f"{len(names) - _MAX_NAMED_IMBALANCES + 1} more"]
        sentences += [f"Imbalanced, and {phrase}: {join_with_and(names)}."] if names else []
    return " ".join(sentences) or "No covariate is imbalanced."


def _format_target_table(target_name: str, rows: pd.DataFrame) -> dict[str, Any]:
    """Return the content of the templates' `demographics` macro for one target's `rows`."""
    # The group sizes come first, and each covariate or level has a row for each of them.
    step = int(rows["covariate"].eq(rows["covariate"].iloc[0]).cummin().sum())
    sizes, rows = rows.iloc[:step], rows.iloc[step:]
    sample_count = int(sizes["n"].iloc[0])
    main_rows: list[list[str]] = []
    level_rows: list[list[str]] = []
    by_covariate = list(rows.groupby("covariate", sort=False))
    for name, covariate_rows in by_covariate[:_MAX_COVARIATES]:
        levels = [covariate_rows.iloc[i : i + step] for i in range(0, len(covariate_rows), step)]
        cells = [_format_row(level_part, sample_count) for level_part in levels]
        if len(levels) > _MAX_LEVELS:
            level_rows += cells
            blanks = [""] * (len(cells[0]) - 3)
            label = f"{name} ({len(levels)} levels)"
            cells = [[label, *blanks, _format_smd(covariate_rows), cells[0][-1]]]
        main_rows += cells
    groups = [
        f"{'All' if index == 0 else truncate_label(row['group'])} (n = {int(row['count']):,})"
        for index, row in enumerate(sizes.head(1 + _MAX_GROUPS).to_dict("records"))
    ]
    header = ["Covariate", *groups, "SMD" if step == 3 else "Largest SMD", "Missing"]
    shared = {"header": header, "marks_rows": True}
    omitted_count = len(by_covariate) - _MAX_COVARIATES
    return {
        "target": target_name,
        "unit": sizes["covariate"].iloc[0],
        "reference": sizes["group"].iloc[1],
        "omitted_group_count": step - 1 - _MAX_GROUPS,
        "imbalances": _describe_imbalances(rows),
        "table": shared | {"rows": main_rows, "omitted_count": omitted_count},
        "levels": shared | {"rows": level_rows, "omitted_count": 0},
    }


def format_demographics(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each target's tables and imbalances from demographics.tsv, for the templates."""
    by_target = table.groupby("target", sort=False) if len(table) else ()
    return [_format_target_table(str(name), rows) for name, rows in by_target]
