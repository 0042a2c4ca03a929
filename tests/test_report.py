"""The HTML report and the plotting functions."""

import matplotlib.figure
import pandas as pd
import pytest

import gpuvae as gv
from tests.support import MINIMAL_SETTINGS, assert_valid_in_browser

MARKUP_TEXT = "<script>alert(1)</script> $x^$"


@pytest.fixture(scope="module")
def markup_run(scans, cohort, tmp_path_factory):
    """Return a run with markup and formulas in a column name, its classes and its sites."""
    table = cohort.participants
    classes = pd.qcut(table["age"], 3, [MARKUP_TEXT, "=SUM(A1)", "../" + "long" * 40])
    table = table.assign(
        **{f"../{MARKUP_TEXT}": classes}, site=table["site"].map({"A": "<img src=x>", "B": "@B"})
    )
    return gv.run(
        gv.read_cohort(scans, table),
        tmp_path_factory.mktemp("markup"),
        f"../{MARKUP_TEXT}",
        settings=MINIMAL_SETTINGS,
    )


def test_report_summary_states_the_main_results(finished_run):
    summary = finished_run.report.read_text().partition('<h2 id="brain">')[0]
    row = finished_run.table("scores").iloc[0]
    assert f"mean absolute error is {row['value']:#.3g} (95% CI " in summary
    for phrase in (
        "simulated",
        "The scans predict it, adjusted for site",
        "the best baseline",
        "<td>Confounds alone (ridge)</td>",
        "The scans improve on the confounds alone",
        "Participants by diagnosis",
        "With the confounds regressed out",
        "positive: M",
    ):
        assert phrase in summary


def test_report_plots_sites_and_states_the_site_adjustment(finished_run):
    page = finished_run.report.read_text()
    assert (
        page.count('alt="Scores by site"')
        == page.count("the scans predict it, adjusted for site")
        + page.count("The scans predict it, adjusted for site")
        == 3
    )


def test_user_text_is_escaped_in_html_tables_and_filenames(markup_run):
    page = markup_run.report.read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page
    predictions = pd.read_csv(markup_run.path / "predictions.tsv", sep="\t")
    assert "'=SUM(A1)" in set(predictions["observed"]) & set(predictions["predicted"])
    assert all(not path.name.startswith(".") for path in (markup_run.path / "maps").iterdir())


@pytest.mark.draws
def test_report_regenerates_the_page_and_pdf_figures(markup_run):
    markup_run.report.unlink()
    page = gv.report(markup_run.path).read_text()
    assert page.count("<img") == len(list((markup_run.path / "figures").glob("*.pdf"))) >= 10


def test_each_plot_function_returns_a_figure(finished_run):
    figures = [
        plot(finished_run, "age")
        for plot in (
            gv.plot.scores,
            gv.plot.predictions,
            gv.plot.sites,
            gv.plot.difference,
            gv.plot.pattern,
            gv.plot.along,
        )
    ]
    figures += [
        plot(finished_run)
        for plot in (gv.plot.training, gv.plot.mask, gv.plot.reconstructions, gv.plot.latent_map)
    ]
    assert all(isinstance(figure, matplotlib.figure.Figure) for figure in figures)
    assert len(figures[1].axes[0].collections[0].get_offsets()) == 40
    assert figures[0]._repr_png_().startswith(b"\x89PNG")


def test_reports_render_offline_in_a_browser(finished_run, markup_run, cohort, tmp_path):
    gv.predict(finished_run, cohort, tmp_path, compare="diagnosis", device="cpu")
    assert all(run.report.read_text().count("<img") >= 10 for run in (finished_run, markup_run))
    assert_valid_in_browser(finished_run.report, markup_run.report, tmp_path / "report.html")
