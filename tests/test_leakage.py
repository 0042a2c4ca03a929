"""Test participants never influence fitting, tuning or model selection."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd

import gpuvae as gv
from gpuvae.io import load_arrays
from tests.support import FAST_SETTINGS, MINIMAL_SETTINGS, get_primary_row, make_brain, save_scan


def test_random_labels_stay_at_chance_with_two_near_identical_scans_each(tmp_path):
    rng, participant_ids = np.random.default_rng(0), [f"sub-{n:03d}" for n in range(100)]
    for number, participant_id in enumerate(participant_ids):
        for session in (1, 2):
            data = make_brain(frames=8, seed=number)
            save_scan(
                tmp_path / "scans" / f"{participant_id}_ses-{session}_bold.nii",
                data * rng.normal(1, 1e-3, data.shape),
            )
    table = pd.DataFrame({"participant_id": participant_ids, "coin": rng.permutation(100) % 2})
    settings = FAST_SETTINGS | {
        "train.max_steps": 40,
        "split.folds": 3,
        "probe.probes": "ridge,svm,mknn",
    }
    run = gv.run(
        gv.read_cohort(tmp_path / "scans", table), tmp_path / "run", "coin", settings=settings
    )
    aucs = run.table("scores").query("metric == 'auc'")
    assert aucs["value"].between(0.3, 0.7).all()
    assert set(aucs["n"]) == {100}
    # The features identify participants, so leakage would raise the AUC.
    assert run.table("identification").query("model == 'vae'")["accuracy"].min() > 0.95


def test_held_out_data_does_not_affect_fold_weights_or_other_predictions(
    finished_run, scans, tmp_path
):
    shutil.copytree(scans, tmp_path / "scans")
    table, rng = (
        finished_run.store.participants.set_index("participant_id"),
        np.random.default_rng(0),
    )
    unchanged_id, *changed_ids = finished_run.folds[0].test
    for participant_id in changed_ids:
        (path,) = (tmp_path / "scans" / participant_id).rglob("*.nii.gz")
        image = nib.load(path)
        data = image.get_fdata()
        data[finished_run.store.space.mask] *= rng.uniform(
            0.8, 1.2, data[finished_run.store.space.mask].shape
        )
        nib.save(nib.Nifti1Image(data, image.affine, image.header), path)
    table.loc[changed_ids, "age"] = rng.uniform(0, 9, len(changed_ids))
    altered_run = gv.run(
        gv.read_cohort(tmp_path / "scans", table),
        tmp_path / "run",
        "age",
        settings=FAST_SETTINGS,
        device="cpu",
    )

    def has_same_weights(fold, view):
        a, b = (
            load_arrays(run.path / f"models/fold-{fold}/{view}.safetensors")[0]
            for run in (finished_run, altered_run)
        )
        return all(np.array_equal(a[name], b[name]) for name in a)

    for view in ("mean", "fluctuation"):
        assert has_same_weights(0, view)
        assert not has_same_weights(1, view)
    before, after = (
        run.table("predictions")
        .query(f"participant_id == '{unchanged_id}' and target == 'age'")["predicted"]
        .astype(float)
        for run in (finished_run, altered_run)
    )
    assert len(before) == 8
    np.testing.assert_allclose(after, before, rtol=1e-5)


def test_pretraining_participants_are_excluded_from_test_sets(cohort, store, tmp_path):
    gv.train(store, tmp_path / "model", store.roster.people[:20], settings=MINIMAL_SETTINGS)
    run = gv.run(
        cohort,
        tmp_path / "run",
        "age",
        settings=MINIMAL_SETTINGS | {"train.start_from": tmp_path / "model"},
    )
    assert (
        sorted(participant_id for fold in run.folds for participant_id in fold.test)
        == store.roster.people[20:]
    )
    assert get_primary_row(run.scores, "age", "mae")["n"] == 20
