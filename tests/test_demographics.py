"""demographics.tsv, and its table in the reports."""

import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.evaluation.demographics import build_demographics
from gpuvae.evaluation.study import Study
from gpuvae.reporting.demographics_table import format_demographics

COUNT = 120


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    indices = np.arange(COUNT)
    is_patient = indices % 3 == 0
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{index:03d}" for index in indices],
            "diagnosis": np.where(is_patient, "patient", "control"),
            "age": rng.normal(40 + 10 * is_patient, 8).round(1),
            "sex": np.where(indices % 2, "F", "M"),
            "site": [f"S{index // 12}" for index in indices],
            "iq": np.where(indices < 7, np.nan, rng.normal(100, 15, COUNT).round()),
            "hand": ["ambidextrous", *rng.choice(["left", "right"], COUNT - 1)],
            "stage": rng.choice(["early", "middle", "late"], COUNT),
            "visit_count": np.where(indices < 90, 9, indices % 8),
            "family_id": indices // 2 + 500,
            "MRN": rng.choice(10**7, COUNT, replace=False),
            "record": indices + 1000,
            "hospital_number": rng.choice(10**7, COUNT, replace=False) + 10**7,
            "surname": [f"Name{chr(65 + index % 26)}{chr(97 + index // 26)}" for index in indices],
            "date_of_birth": pd.date_range("1960-01-01", periods=COUNT, freq="97D").astype(str),
            "scan_date": pd.date_range("2011-01-01", periods=COUNT, freq="3D").strftime("%Y%m%d"),
        }
    )


def build_table(table, target):
    """Return the rows of demographics.tsv for the column `target` of `table`."""
    scans = build_scan_table({"person": name} for name in table["participant_id"])
    recipe = gv.load_recipe(settings={"probe.targets": target})
    return build_demographics(Study.from_design(StudyDesign(table.astype("string"), scans, recipe)))


def test_means_counts_and_standardised_differences_match_pandas(table):
    rows = build_table(table, "diagnosis").fillna({"level": ""})
    rows = rows.set_index(["covariate", "level", "group"]).sort_index()
    for name in ("age", "iq"):
        expected = table.groupby("diagnosis")[name].agg(["count", "mean", "std"])
        actual = rows.loc[name, ""].loc[expected.index]
        np.testing.assert_allclose(actual[["n", "mean", "sd"]], expected)
        smd = expected["mean"].diff().iloc[1] / np.sqrt((expected["std"] ** 2).mean())
        assert actual["smd"]["patient"] == pytest.approx(smd)
    rates = (table["hand"] == "left").groupby(table["diagnosis"]).mean()
    actual = rows.loc["hand", "left"].loc[rates.index]
    np.testing.assert_allclose(actual["percent"], 100 * rates)
    smd = rates.diff().iloc[1] / np.sqrt((rates * (1 - rates)).mean())
    assert actual["smd"]["patient"] == pytest.approx(smd)
    assert rows.loc[("age", "", "patient"), ["imbalanced", "adjusted"]].all()
    assert not rows.loc["sex", "imbalanced"].any()
    assert not rows.loc["iq", "adjusted"].any()


def test_ids_dates_and_rare_labels_are_omitted(table):
    rows = build_table(table, "diagnosis")
    expected = {"participants", "age", "sex", "site", "iq", "hand", "stage", "visit_count"}
    assert set(rows["covariate"]) == expected
    assert set(rows.query("covariate == 'hand'")["level"]) == {"left", "right", "(other)"}


@pytest.mark.parametrize(
    ("target", "sizes"), [("age", [120, 60, 60]), ("visit_count", [120, 30, 90])]
)
def test_numeric_target_is_split_at_its_median(table, target, sizes):
    rows = build_table(table, target)
    assert rows.query("covariate == 'participants'")["count"].tolist() == sizes
    own_rows = rows[rows["covariate"] == target]
    assert own_rows["mean"].iloc[0] == pytest.approx(table[target].mean())
    assert not own_rows["imbalanced"].any()


def test_report_table_marks_imbalances_and_collapses_many_levels(table):
    (section,) = format_demographics(build_table(table, "diagnosis"))
    header = [
        "Covariate",
        "All (n = 120)",
        "control (n = 80)",
        "patient (n = 40)",
        "SMD",
        "Missing",
    ]
    assert section["table"]["header"] == header
    cells = {row[0]: row[1:] for row in section["table"]["rows"]}
    assert cells["age, mean (SD)"][3].endswith("†")
    assert cells["sex: F, n (%)"] == ["60 (50%)", "40 (50%)", "20 (50%)", "0.00", "0"]
    assert cells["iq, mean (SD)"][-1] == "7"
    assert "site (10 levels)" in cells
    assert len(section["levels"]["rows"]) == 10
    assert section["imbalances"].startswith("Imbalanced, and adjusted for: age.")


def test_report_table_has_a_column_for_each_of_three_classes(table):
    (section,) = format_demographics(build_table(table, "stage"))
    assert section["table"]["header"][-2] == "Largest SMD"
    assert {len(row) for row in section["table"]["rows"]} == {7}
