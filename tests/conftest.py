"""Shared fixtures, and the Hypothesis and Matplotlib configuration."""

import logging
import os

import pytest
from hypothesis import HealthCheck, settings

import gpuvae as gv
from tests.support import FAST_SETTINGS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "agg"


def reraise_figure_error(record):
    """Re-raise a logged figure error, which would otherwise become a placeholder figure."""
    raise record.args[-1]


logging.getLogger("gpuvae.reporting.html").addFilter(reraise_figure_error)


@pytest.fixture(autouse=True)
def _skip_report_unless_marked(request, monkeypatch):
    """Skip report rendering (half of a small run's time) unless the test is marked `draws`.

    Session fixtures are built before this one, so they still get their reports.
    """
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("gpuvae.reporting.run_report.write_report", lambda run: None)


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """Return a directory of 40 simulated participants with 40 frames each, on a coarse grid."""
    return gv.simulate(tmp_path_factory.mktemp("scans"), people=40, frames=40, voxel_mm=12)


@pytest.fixture(scope="session")
def cohort(scans):
    return gv.read_cohort(scans)


@pytest.fixture(scope="session")
def store(cohort, tmp_path_factory):
    return gv.prepare(cohort, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def model(store):
    return gv.train(store, people=store.roster.people[:28], settings=FAST_SETTINGS, device="cpu")


@pytest.fixture(scope="session")
def latents(store, model):
    return gv.encode(store, model, device="cpu")


@pytest.fixture(scope="session")
def finished_run(cohort, tmp_path_factory):
    """Return a finished run that tests share and must not modify."""
    output_directory = tmp_path_factory.mktemp("run")
    return gv.run(
        cohort, output_directory, ["age", "sex", "diagnosis"], settings=FAST_SETTINGS, device="cpu"
    )
