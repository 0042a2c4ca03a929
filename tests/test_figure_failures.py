"""A figure that fails to render does not fail the run."""

import logging

import pytest

import gpuvae as gv
from gpuvae.reporting import embedding
from tests.support import MINIMAL_SETTINGS


@pytest.mark.draws
def test_failing_figure_keeps_results_and_other_figures(cohort, tmp_path, monkeypatch, caplog):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error in /private/path")

    monkeypatch.setattr(embedding, "compute_tsne", raise_cuda_error)
    monkeypatch.setattr(logging.getLogger("gpuvae.reporting.html"), "filters", [])
    settings = MINIMAL_SETTINGS | {
        "model.views": "mean",
        "baselines.models": "chance",
        "maps.permutations": 0,
    }
    run = gv.run(cohort, tmp_path, "age", settings=settings, device="cpu")
    assert run.scores["value"].notna().any()
    assert (tmp_path / "figures/age_scores.png").exists()
    assert not (tmp_path / "figures/latent_map_mean.png").exists()
    assert "latent_map_mean could not be drawn" in caplog.text
    assert "/private/path" not in run.report.read_text()
