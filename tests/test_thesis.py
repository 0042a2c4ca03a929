"""The thesis recipe, fully trained on a small cohort with simulated effects."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from tests.support import save_scan

PARTICIPANT_COUNT, FRAME_COUNT = 48, 4
SPOT_MM, SWITCH_MM = (-16, 8, 0), (16, -10, 0)  # on the left, and on the right
SETTINGS = {
    "model.latent_dim": 8,
    "prepare.window": 1,
    "train.compile": False,
    "train.epochs": 35,
    "split.test_fraction": 0.33,
    "split.stratify": "cell",
    "maps.permutations": 39,
}


def write_scan(path, dose, switch, shape=(10, 12, 9), seed=0):
    affine = nib.affines.from_matvec(np.eye(3) * 7.0, (1 - np.array(shape)) * 3.5)
    coordinates_mm = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))

    def make_blob(centre, width):
        return np.exp(-np.square((coordinates_mm - centre) / width).sum(axis=-1) / 2)[..., None]

    data = (
        0.5 * make_blob(0, 24) + dose * make_blob(SPOT_MM, 12) + switch * make_blob(SWITCH_MM, 12)
    )
    data += np.random.default_rng(seed).normal(0, 0.01, data.shape)
    data[0, 0, 0] = 1.5  # gives every scan the same maximum for rescaling
    return save_scan(path, (1000 * data).astype(np.float32), affine)


@pytest.fixture(scope="module")
def simulated_cohort(tmp_path_factory):
    """Return a cohort in which `group` and `dose` brighten a blob.

    `order` only determines whether a second blob switches on or off during the scan.
    """
    directory, indices = tmp_path_factory.mktemp("simulated"), np.arange(PARTICIPANT_COUNT)
    table = pd.DataFrame(
        {"id": indices, "group": indices % 2, "order": indices // 2 % 2, "cell": indices % 4}
    )
    table["dose"] = 0.6 * table["group"] + np.random.default_rng(0).uniform(
        0, 0.3, PARTICIPANT_COUNT
    )
    for participant in table.itertuples():
        switch = np.repeat([0, 0.8], FRAME_COUNT // 2)[:: 1 - 2 * participant.order]
        path = write_scan(
            directory / f"sub-{participant.id}_bold.nii",
            participant.dose,
            switch,
            seed=participant.id,
        )
        if participant.id % 3 == 0:  # stored LAS
            nib.save(nib.load(path, mmap=False).as_reoriented([[0, -1], [1, 1], [2, 1]]), path)
    return gv.read_cohort(directory, table)


@pytest.fixture(scope="module", params=["standard", "time"])
def run(request, simulated_cohort, tmp_path_factory):
    settings = SETTINGS | {"model.prior": request.param}
    return gv.run(
        simulated_cohort,
        tmp_path_factory.mktemp("thesis"),
        ["group", "dose", "order"],
        "thesis",
        settings,
    )


def get_probe_scores(run, target, metric):
    model = {"standard": "vae", "time": "ivae"}[run.recipe.model.prior]
    rows = run.table("scores").query("target == @target and metric == @metric")
    rows = rows[~rows["probe"].str.endswith("_with_confounds")]
    values = rows.set_index(["model", "probe"])["value"]
    assert {("pca", "msvm"), ("chance", "mean")} <= set(values.index)
    return values[model]


def test_every_probe_recovers_a_simulated_effect(run):
    assert not run.model().warnings
    for target, metric in (("group", "auc"), ("dose", "r")):
        scores = get_probe_scores(run, target, metric)
        assert set(scores.index) == {"svm", "msvm", "knn", "mknn", "lstm"}
        assert scores.min() > 0.8, scores


def test_frame_order_signal_is_detected_by_lstm_but_not_msvm(run):
    scores = get_probe_scores(run, "order", "auc")
    assert scores["lstm"] > 0.9
    assert scores["msvm"] < 0.8


def test_unilateral_effect_peaks_at_its_location(run):
    for target in ("group", "dose"):
        image = nib.load(run.path / f"maps/{target}_raw.nii.gz")
        values = image.get_fdata()
        peak = np.unravel_index(np.abs(values).argmax(), values.shape)
        assert values[peak] > 0
        assert np.linalg.norm(nib.affines.apply_affine(image.affine, peak) - SPOT_MM) < 10


def test_fine_tuning_on_a_different_grid_beats_training_from_scratch(run, tmp_path):
    for n in range(8):
        write_scan(
            tmp_path / f"sub-{n}_bold.nii", n / 8, np.linspace(0, 0.8, FRAME_COUNT), (11, 12, 10), n
        )
    store = gv.prepare(gv.read_cohort(tmp_path), tmp_path / "store", run.recipe)
    fine_tuned, from_scratch = (
        gv.train(store, settings={"train.max_steps": 8}, start_from=initial_model)
        for initial_model in (run.model(), None)
    )
    assert (
        fine_tuned.history["held_back_loss"].iloc[-1]
        < from_scratch.history["held_back_loss"].iloc[-1]
    )
