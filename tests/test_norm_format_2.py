"""A norm saved in format 2 still applies, with the checks that its contents allow."""

import io
import os
import subprocess
import tarfile

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.errors import CohortError, OutputError
from tests.support import ROOT, make_las_cohort, read_directory_contents, run_python

RELEASE = "a7e3b40"
FIT_SCRIPT = """
import gpuvae as gv
import gpuvae.workflow.deviations as workflow
workflow.write_deviation_report = lambda *args, **options: None
settings = {"deviations.steps": 20, "split.folds": 2}
cohort = gv.read_cohort("scans")
gv.deviations(cohort, "fitted", "group == 'control'", settings=settings, device="cpu")
"""


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    """Return a directory with `scans` and, in `fitted`, the release's output for them."""
    archive = subprocess.run(["git", "archive", RELEASE, "gpuvae"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history to take the release from")
    directory = tmp_path_factory.mktemp("format2")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    make_las_cohort(
        directory / "scans",
        [0] * 45 + [0.4],
        group=["control"] * 24 + ["new"] * 22,
        age=np.r_[np.linspace(20, 80, 24), np.linspace(25, 75, 22)].round(),
        sex=[0, 1] * 23,
        site=["tiny"] + ["A"] * 45,
    )
    environment = os.environ | {"PYTHONPATH": str(directory)}
    process = run_python("-c", FIT_SCRIPT, cwd=directory, env=environment)
    assert process.returncode == 0, process.stderr
    return directory


def read_new_cohort(directory, **changes):
    table = gv.read_cohort(directory / "scans").participants[24:].assign(**changes)
    return gv.read_cohort(directory / "scans", table)


def test_format_2_norm_reproduces_its_maps_scores_and_p_values(release_directory, tmp_path):
    before = read_directory_contents(release_directory / "fitted")
    actual = gv.deviations(
        read_new_cohort(release_directory),
        tmp_path,
        norm=release_directory / "fitted",
        device="cpu",
    )
    expected = pd.read_csv(release_directory / "fitted/deviations.tsv", sep="\t")[24:]
    columns = ["score", "p_value"]
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-3)
    name = actual["map"].iloc[-1]
    maps = (
        nib.load(directory / name).get_fdata()
        for directory in (tmp_path, release_directory / "fitted")
    )
    np.testing.assert_allclose(*maps, atol=0.02)
    assert actual["diffuse_score"].isna().all()
    assert read_directory_contents(release_directory / "fitted") == before


def test_format_2_norm_withholds_biased_results_and_is_not_overwritten(release_directory, tmp_path):
    norm = gv.load_norm(release_directory / "fitted")
    cohort = read_new_cohort(
        release_directory, site=["tiny", "B"] + ["A"] * 20, age=[50, 50, None, 99] + [50] * 18
    )
    table = gv.deviations(cohort, tmp_path, norm=norm)
    assert table["score"].isna().tolist() == [True] * 4 + [False] * 18
    with pytest.raises(CohortError, match="'sex' has the codes"):
        gv.deviations(read_new_cohort(release_directory, sex=[1, 2] * 11), tmp_path, norm=norm)
    with pytest.raises(OutputError, match="holds a fitted norm"):
        gv.deviations(
            gv.read_cohort(release_directory / "scans"), release_directory / "fitted", norm=norm
        )


def test_format_2_norm_adapts_and_ranks_among_the_local_controls(release_directory, tmp_path):
    cohort = read_new_cohort(release_directory, site="B", group=["control"] * 20 + ["patient"] * 2)
    table = gv.deviations(cohort, tmp_path, "group == 'control'", norm=release_directory / "fitted")
    assert table["p_value"].iloc[-1] == pytest.approx(1 / 21, abs=1e-5)
    assert table["diffuse_score"].notna().all()
