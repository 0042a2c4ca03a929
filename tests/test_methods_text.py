"""The methods paragraph for each type of input, and the findings of `predict`."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.cli import printing
from gpuvae.reporting.methods_text import describe_methods
from tests.support import MINIMAL_SETTINGS, make_brain, make_cohort
from tests.surface_support import simulate_surface_cohort

INTERNAL_TERMS = r"\b(views?|probes?|stores?|recipes?|latents|targets?|frames?|mean_fd|None|nan)\b"
SETTINGS = MINIMAL_SETTINGS | {"probe.permutations": 19, "maps.permutations": 19}


def assert_publishable(text):
    """Assert that `text` has no internal term, broken punctuation or mismatched plural."""
    assert not re.findall(INTERNAL_TERMS, text), text
    assert not re.findall(r"  | [,.;)]|[,.;]{2}(?<!al\.,)|\(\)|(?<![\d,.])1 [a-z]+s\b", text), text
    assert not re.findall(r"(?<!et al)\. [a-z]", text), text


def read_methods(page):
    return html.unescape(re.search('id="methods-paragraph">(.*?)</p>', page)[1])


def test_methods_of_a_multi_site_fmri_run(finished_run):
    text = describe_methods(finished_run)
    assert_publishable(text)
    for phrase in (
        "40 participants, with one scan each; none was excluded.",
        "each scan's temporal mean image",
        "no outcome was adjusted for itself",
        "The added value of the scans",
    ):
        assert phrase in text


def test_methods_of_lesion_masks_with_one_confound_and_one_split(tmp_path):
    rng = np.random.default_rng(0)
    lesions = [np.zeros(make_brain().shape, np.float32) for _ in range(20)]
    for lesion in lesions:
        lesion[tuple(slice(rng.integers(1, 4), rng.integers(5, 8)) for _ in range(3))] = 1
    cohort = make_cohort(tmp_path / "scans", lesions, severity=rng.normal(size=20).round(2))
    settings = SETTINGS | {"split.folds": 1, "model.views": "mean"}
    text = describe_methods(gv.run(cohort, tmp_path / "run", "severity", settings=settings))
    assert_publishable(text)
    assert "The only confound considered was lesion volume." in text
    assert "A variational autoencoder (VAE; Kingma and Welling, 2013) was trained" in text
    assert "fold" not in text


@pytest.mark.draws
@pytest.mark.parametrize(
    ("file_format", "frame_count", "element_name"),
    [("mgh", 0, "vertices"), ("ptseries", 40, "parcels")],
)
def test_surface_report_names_its_elements(tmp_path, file_format, frame_count, element_name):
    cohort = simulate_surface_cohort(tmp_path / "scans", file_format, frame_count=frame_count)
    run = gv.run(cohort, tmp_path / "run", "age", settings=SETTINGS, device="cpu")
    page = run.report.read_text()
    assert_publishable(read_methods(page))
    assert element_name in read_methods(page)
    assert "voxel" not in read_methods(page) + page.partition('<h2 id="brain">')[0]


def test_gap_comparison_is_in_the_terminal_headline_figures_and_methods(
    finished_run, cohort, tmp_path, capsys
):
    table = gv.predict(finished_run, cohort, tmp_path, compare="diagnosis", device="cpu")
    printing.print_predictions(table, tmp_path, "diagnosis")
    row = pd.read_csv(tmp_path / "gap_comparison.tsv", sep="\t").iloc[0]
    sentence = re.search("diagnosis: (The brain age gap .*)", capsys.readouterr().out)[1]
    difference = float(re.search(r"difference (\S+),", sentence)[1])
    assert difference == pytest.approx(row["difference"], abs=0.06)
    page = (tmp_path / "report.html").read_text()
    assert sentence in html.unescape(page.partition("<nav")[0])
    assert 'alt="Age gaps by group"' in page
    assert "40 of 40 participants were used to fit this predictor" in page
    text = read_methods(page)
    assert_publishable(text)
    assert (
        "For 40 of the 40 participants, the participant or a relative was in the training" in text
    )
    assert "Gaps in the group 'patient' were compared with those in the group 'control'" in text


def test_run_prints_added_value_that_matches_its_scores(finished_run, capsys):
    printing.print_run(finished_run, scores_only=False)
    assert capsys.readouterr().out.count("on the confounds alone:") == 3
    scores = finished_run.scores.set_index(["target", "metric", "model", "probe"])["value"]
    for row in finished_run.table("added_value").itertuples():
        combined = scores[row.target, row.metric, "vae", "ridge_with_confounds"]
        confounds_only = scores[row.target, row.metric, "confounds", "ridge"]
        assert row.difference == pytest.approx(combined - confounds_only)
        assert row.ci_low <= row.difference <= row.ci_high
