"""Outputs of the second release (format 2) still apply, with the input checks they support."""

import shutil

import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.errors import CohortError, OutputError
from tests.releases import run_release
from tests.support import make_brain, make_cohort, read_directory_contents

RELEASE_COMMIT = "a7e3b40"
SETTINGS = {
    "train.max_steps": 5,
    "train.precision": "float32",
    "split.folds": 2,
    "probe.permutations": 19,
    "maps.permutations": 0,
    "baselines.models": "chance",
}
WRITE_OUTPUTS_SCRIPT = f"""
import gpuvae as gv
import gpuvae.workflow.conclusion, gpuvae.workflow.deviations
gpuvae.workflow.conclusion.write_report = lambda run: None
gpuvae.workflow.deviations.write_deviation_report = lambda *arguments, **options: None
assert gpuvae.files.folders.FORMAT_VERSION == 2
training, new = gv.read_cohort("training/scans"), gv.read_cohort("new/scans")
gv.run(training, "run", ["age", "sex"], settings={SETTINGS}, device="cpu")
gv.predict("run", new, "predicted", device="cpu")
gv.features("run/models/fold-0", new, "features.tsv", device="cpu")
gv.deviations(training, "fitted", "age > 0", settings={{"deviations.steps": 5}}, device="cpu")
gv.deviations(new, "mapped", norm="fitted/norm", device="cpu")
"""


def make_scans(ages, first_id):
    is_affected = np.arange(12)[:, None] < 4
    return [
        make_brain(seed=first_id + n) * (1 - is_affected * age / 400) for n, age in enumerate(ages)
    ]


def write_cohort(directory, ages, first_id, sex_codes=(0, 1)):
    sex = np.resize(sex_codes, len(ages))
    return make_cohort(directory, make_scans(ages, first_id), first_id, age=ages, sex=sex)


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format2")
    write_cohort(directory / "training", np.linspace(20.5, 80.5, 40), 0)
    write_cohort(directory / "new", [30.5, 40.5, 50.5, 60.5], 100)
    return run_release(RELEASE_COMMIT, WRITE_OUTPUTS_SCRIPT, directory)


def read_table(path):
    return pd.read_csv(path, sep="\t")


def test_format_2_predictor_model_and_norm_reproduce_saved_results(release_directory, tmp_path):
    before = read_directory_contents(release_directory)
    new_cohort = gv.read_cohort(release_directory / "new/scans")
    expected = read_table(release_directory / "predicted/predictions.tsv")
    for source in (
        release_directory / "run",
        gv.load_predictor(release_directory / "run/predictor", "cpu"),
    ):
        actual = gv.predict(source, new_cohort, device="cpu")
        np.testing.assert_allclose(actual["predicted"], expected["predicted"], atol=1e-3)
    features = gv.features(release_directory / "run/models/fold-0", new_cohort, device="cpu")
    np.testing.assert_allclose(
        features.iloc[:, 1:], read_table(release_directory / "features.tsv").iloc[:, 1:], atol=1e-3
    )
    maps = gv.deviations(new_cohort, tmp_path, norm=release_directory / "fitted/norm", device="cpu")
    expected = read_table(release_directory / "mapped/deviations.tsv")
    np.testing.assert_allclose(maps["p_value"], expected["p_value"], atol=1e-6)
    assert read_directory_contents(release_directory) == before


def test_format_2_predictor_and_norm_check_image_type_and_class_codes(release_directory, tmp_path):
    inverted = make_cohort(
        tmp_path / "a", [(make_brain() > 0) * (2200 - make_brain())], 200, age=[50], sex=[0]
    )
    recoded = write_cohort(tmp_path / "b", [30.5, 40.5], 200, sex_codes=(1, 2))
    for cohort, message in [
        (inverted, "unlike the training scans"),
        (recoded, "'sex' has the codes"),
    ]:
        with pytest.raises(CohortError, match=message):
            gv.predict(release_directory / "run", cohort)
        with pytest.raises(CohortError, match=message):
            gv.deviations(cohort, tmp_path / "maps", norm=release_directory / "fitted/norm")


@pytest.mark.parametrize("suffix", [" months", ""])
def test_format_2_predictor_does_not_read_months_as_years(release_directory, tmp_path, suffix):
    ages = [30, 40, 50]
    cells = [f"{12 * age}{suffix}" for age in ages]
    cohort = make_cohort(tmp_path, make_scans(ages, 200), 200, age=cells)
    with pytest.raises(CohortError, match="units may differ"):
        gv.predict(release_directory / "run", cohort)


def test_format_2_latents_are_decoded_only_by_their_model(release_directory):
    run = gv.Run(release_directory / "run", "cpu")
    assert gv.decode(run.model(0), run.latents(0)).shape == make_brain().shape
    with pytest.raises(CohortError, match="another model's"):
        gv.decode(run.model(1), run.latents(0))


def test_format_2_outputs_follow_the_overwrite_rule(release_directory, tmp_path):
    for name in ("run", "predicted", "fitted"):
        shutil.copytree(release_directory / name, tmp_path / name)
    training, new_cohort = (
        gv.read_cohort(release_directory / name / "scans") for name in ("training", "new")
    )
    with pytest.raises(OutputError, match="other data"):
        gv.predict(release_directory / "run", training, tmp_path / "predicted")
    with pytest.raises(OutputError, match="a fitted norm"):
        gv.deviations(training, tmp_path / "fitted", norm=release_directory / "fitted/norm")
    gv.predict(release_directory / "run", new_cohort, tmp_path / "predicted")
    assert gv.run(training, tmp_path / "run", "age", settings=SETTINGS).predictor.contract.images
