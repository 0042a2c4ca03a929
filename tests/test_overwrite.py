"""Commands preserve existing results and user files unless `overwrite` is set."""

import os
import signal
import time

import numpy as np
import pytest

import gpuvae as gv
from gpuvae.errors import OutputError
from gpuvae.workflow.feature_table import open_feature_table
from gpuvae.workflow.overwrite import OutputRequest
from tests.support import (
    MINIMAL_SETTINGS,
    make_brain,
    make_cohort,
    read_directory_contents,
    run_python,
)

SETTINGS = MINIMAL_SETTINGS | {
    "baselines.models": "",
    "model.views": "mean",
    "maps.permutations": 0,
}


def make_seeded_cohort(directory, first_id, participant_count=6, **columns):
    return make_cohort(
        directory,
        [make_brain(seed=first_id + n) for n in range(participant_count)],
        first_id,
        **columns,
    )


@pytest.fixture(scope="module")
def training_cohort(tmp_path_factory):
    return make_seeded_cohort(tmp_path_factory.mktemp("training"), 0, 14, iq=np.arange(14) + 90.5)


@pytest.fixture(scope="module")
def run(training_cohort):
    return gv.run(training_cohort, training_cohort.root.parent / "run", "iq", settings=SETTINGS)


def write_predictions(run, cohort, directory, **options):
    gv.predict(run, cohort, directory, **options)
    return directory / "predictions.tsv"


def write_features(run, cohort, directory, **options):
    gv.features(run, cohort, directory / "features.tsv", **options)
    return directory / "features.tsv"


@pytest.mark.parametrize("write_table", [write_predictions, write_features])
def test_different_scans_or_edited_table_require_overwrite(run, tmp_path, write_table):
    first_cohort, second_cohort = (
        make_seeded_cohort(tmp_path / "a", 100),
        make_seeded_cohort(tmp_path / "b", 200),
    )
    output_directory = tmp_path / "out"
    write_table(run, first_cohort, output_directory)
    table_path = write_table(run, first_cohort, output_directory)
    before = read_directory_contents(output_directory)
    with pytest.raises(OutputError, match=r"other data.*--overwrite"):
        write_table(run, second_cohort, output_directory)
    assert read_directory_contents(output_directory) == before
    table_path.write_text(table_path.read_text().replace("sub-100", "sub-100 (rescan)"))
    with pytest.raises(OutputError, match="edited"):
        write_table(run, first_cohort, output_directory)
    assert "rescan" in table_path.read_text()
    assert (
        "sub-200" in write_table(run, second_cohort, output_directory, overwrite=True).read_text()
    )


def test_features_of_a_different_model_require_overwrite(run, tmp_path):
    cohort = make_seeded_cohort(tmp_path, 100)
    write_features(run.model(0), cohort, tmp_path)
    with pytest.raises(OutputError, match="features of model"):
        write_features(run.model(1), cohort, tmp_path)


def test_predict_neither_deletes_nor_replaces_files_that_it_did_not_write(run, tmp_path):
    cohort = make_seeded_cohort(tmp_path, 100)
    output_directory = tmp_path / "out"
    gv.predict(run, cohort, output_directory)
    user_files = [
        output_directory / name for name in ("scores.tsv", "age_gap.tsv", "store/notes.txt")
    ]
    for path in user_files:
        path.write_text("user content")
    gv.predict(run, cohort, output_directory, overwrite=True)
    with pytest.raises(OutputError, match=r"scores\.tsv, which gpuvae did not write"):
        gv.predict(run, make_seeded_cohort(tmp_path, 100, iq=np.arange(6) + 92.5), output_directory)
    assert [path.read_text() for path in user_files] == ["user content"] * 3


def test_feature_table_is_locked_against_concurrent_writers(run, tmp_path):
    path = tmp_path / "features.tsv"
    with open_feature_table(path, OutputRequest(())):
        with pytest.raises(OutputError, match="in use"):
            gv.features(run, out=path)
        gv.features(run, out=tmp_path / "other.tsv")
    assert not path.exists()


TEMPORARY_FILES_SCRIPT = """
import os, signal
from gpuvae import io
with io.create_temporary_directory() as directory:
    (directory / "means.npy").write_text("scans")
    print(directory, flush=True)
    os.killpg(0, signal.SIGKILL)
"""


def test_a_killed_process_leaves_no_temporary_files(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = run_python("-c", TEMPORARY_FILES_SCRIPT, env=environment, start_new_session=True)
    assert process.returncode == -signal.SIGKILL
    assert process.stdout.startswith(str(tmp_path))
    deadline = time.monotonic() + 10
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not list(tmp_path.iterdir())


def test_sweep_keeps_only_the_stores_that_its_runs_use(training_cohort, tmp_path):
    settings = SETTINGS | {"split.folds": 1, "split.test_fraction": 0.5}
    smoothed_settings = settings | {"prepare.smooth_mm": 8}
    gv.sweep(training_cohort, tmp_path, "iq", settings=settings, latent_dims=[2])
    gv.sweep(training_cohort, tmp_path, "iq", settings=smoothed_settings, latent_dims=[3])
    stores = [gv.Run(tmp_path / f"standard-{latent_dim}").store for latent_dim in (2, 3)]
    assert [store.recipe.prepare.smooth_mm for store in stores] == [0, 8]
    with pytest.raises(OutputError, match="shared store"):
        gv.run(
            training_cohort,
            tmp_path / "other",
            "iq",
            settings=smoothed_settings,
            store=stores[0].path,
        )
    gv.sweep(training_cohort, tmp_path, "iq", settings=smoothed_settings, latent_dims=[2])
    assert [path.resolve() for path in tmp_path.glob("store*")] == [stores[1].path.resolve()]
