"""Several image modalities per participant."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.errors import CohortError, ScanError
from gpuvae.probes.ridge.marginal_likelihood import list_mixtures
from tests.support import (
    SPOT_MM,
    get_primary_row,
    make_affine,
    make_brain,
    make_las_cohort,
    save_scan,
)

PATTERNS = ["*_T1w.nii", "*_label-WM_probseg.nii"]
SETTINGS = {"train.max_steps": 2, "split.folds": 2, "probe.permutations": 39}


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    """Write two modalities on different grids, and return their directory.

    Only the second modality predicts the target, and sub-007 lacks it.
    """
    directory = tmp_path_factory.mktemp("modalities")
    score = np.random.default_rng(0).uniform(size=41).round(2)
    for scan in make_las_cohort(directory, 0.4 * score, score=score).scans:
        image = nib.load(scan.path)
        second_modality_path = scan.path.with_name(f"{scan.person}_label-WM_probseg.nii")
        if scan.person != "sub-007":
            nib.save(nib.Nifti1Image(image.get_fdata() / 2000, image.affine), second_modality_path)
        save_scan(scan.path, make_brain(seed=int(scan.person[4:])), make_affine(5))
    return directory


@pytest.fixture(scope="module")
def run(scan_directory, tmp_path_factory):
    cohort = gv.read_cohort(scan_directory, pattern=PATTERNS)
    return gv.run(cohort, tmp_path_factory.mktemp("run"), "score", settings=SETTINGS, device="cpu")


def test_each_modality_is_a_view_with_its_own_grid_intensity_type_and_maps(run):
    assert run.recipe.model.views == ("mean", "texture", "mean2", "texture2")
    assert (run.recipe.prepare.values, run.recipe.prepare.other_values) == (
        "scanner",
        ("measured",),
    )
    assert get_primary_row(run.scores, "score", "r")["value"] > 0.8
    assert run.table("scores").groupby("model")["features"].first()["voxels"] == "mean+mean2"
    top_peak = run.table("peaks").query("map == 'score_pattern_mean2'").iloc[0]
    assert np.linalg.norm(top_peak[["x", "y", "z"]].to_numpy(float) - SPOT_MM) < 10
    assert "score_mean" not in set(run.table("peaks")["map"])
    decoded = gv.decode(run.model(), run.latents(), "mean2", scan=7).get_fdata()
    np.testing.assert_allclose(decoded, run.store.others[0].image(7).get_fdata(), atol=0.08)
    assert run.store.others[0].scans[7].path.name == "sub-008_label-WM_probseg.nii"


def test_participant_with_a_missing_modality_is_excluded_and_counted(run):
    assert get_primary_row(run.scores, "score", "r")["n"] == 40
    assert "sub-007" in pd.read_csv(run.path / "left_out.tsv", sep="\t")["scan_or_person"].item()
    assert "<td>missing modality</td><td>1</td>" in run.report.read_text()


def test_predictor_requires_all_modalities_in_training_order(run, scan_directory):
    table = gv.predict(run, gv.read_cohort(scan_directory, pattern=PATTERNS), device="cpu")
    saved_predictions = (
        run.table("predictions")
        .query("model == 'vae' and probe == 'ridge'")
        .sort_values("participant_id")
    )
    np.testing.assert_allclose(table["predicted"], saved_predictions["predicted"], atol=0.01)
    with pytest.raises(CohortError, match="takes 2 modalities"):
        gv.predict(run, gv.read_cohort(scan_directory, pattern=PATTERNS[0]))
    with pytest.raises(ScanError):
        gv.predict(run, gv.read_cohort(scan_directory, pattern=PATTERNS[::-1]))


def test_modalities_are_paired_by_session_and_excluded_together(tmp_path):
    for participant_number in range(1, 5):
        save_scan(
            tmp_path / f"d/sub-{participant_number}_gm.nii",
            make_brain(seed=participant_number) / 2000,
        )
        for session in (1, 2):
            seed = 10 * participant_number + session
            save_scan(
                tmp_path / f"d/sub-{participant_number}_ses-{session}_bold.nii",
                make_brain(frames=5, seed=seed),
            )
            save_scan(
                tmp_path / f"d/sub-{participant_number}_ses-{session}_T1w.nii",
                make_brain(seed=seed),
            )
    save_scan(tmp_path / "d/sub-2_ses-1_T1w.nii", make_brain() * 0)
    patterns = ["*_bold.nii", "*_T1w.nii", "*_gm.nii"]
    cohort = gv.read_cohort(tmp_path / "d", pattern=patterns, skip_bad=True)
    store = gv.prepare(cohort, tmp_path / "store")
    assert len(store.scans) == 7
    for bold, anatomy, grey in zip(
        store.scans, *(modality_store.scans for modality_store in store.others), strict=True
    ):
        assert anatomy.path.name == bold.path.name.replace("bold", "T1w")
        assert grey.path.name == f"{bold.person}_gm.nii"
    single_modality_store = gv.prepare(
        gv.read_cohort(tmp_path / "d", pattern=patterns[0]), tmp_path / "store"
    )
    assert (len(single_modality_store.scans), list(single_modality_store.path.glob("image-*"))) == (
        8,
        [],
    )
    with pytest.raises(CohortError, match="Only the first"):
        gv.read_cohort(tmp_path / "d", pattern=patterns[::-1])
    with pytest.raises(CohortError, match="More than one --pattern matches"):
        gv.read_cohort(tmp_path / "d", pattern=["*_gm.nii", "*gm.*"])


def test_mixture_count_is_bounded_and_includes_each_single_view():
    mixtures = list_mixtures(
        {view: [(view,), (view, f"{view}_more"), (f"{view}_else",)] for view in "abcd"}
    )
    assert len(mixtures) == 75
    assert all({view: 1} in mixtures for view in "abcd")
    assert dict.fromkeys("abcd", 0.25) in mixtures
