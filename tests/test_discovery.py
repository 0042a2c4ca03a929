"""Scan discovery in real-world directory layouts, and fold assignment."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.cohort.splits import make_folds
from gpuvae.errors import CohortError, ScanError
from tests.support import (
    SHARED,
    make_affine,
    make_brain,
    needs_shared,
    prepare_store,
    save_scan,
    write_cohort,
)

MNI = "space-MNI152NLin2009cAsym"


def write_bids_tree(directory, *suffixes):
    for participant_id in ("sub-01", "sub-02"):
        for suffix in suffixes:
            save_scan(
                directory / participant_id / "func" / f"{participant_id}_{suffix}.nii.gz",
                make_brain(frames=3),
            )
    return directory


def list_scan_suffixes(cohort):
    """Return the file names of sub-01's scans, without the id and the extension."""
    return [
        scan.path.name.removeprefix("sub-01_").removesuffix(".nii.gz")
        for scan in cohort.scans
        if scan.person == "sub-01"
    ]


def test_fmriprep_gives_one_image_for_each_acquisition(tmp_path):
    expected = [f"task-rest_run-{n}_{MNI}_desc-preproc_bold" for n in (1, 2)]
    ignored = [
        f"task-rest_run-1_{MNI}_boldref",
        f"task-rest_run-1_{MNI}_desc-brain_mask",
        "task-rest_run-1_space-T1w_desc-preproc_bold",
        "task-rest_run-1_echo-1_desc-preproc_bold",
        f"task-rest_run-1_{MNI}_desc-smoothAROMAnonaggr_bold",
        f"{MNI}_desc-preproc_T1w",
    ]
    assert (
        list_scan_suffixes(gv.read_cohort(write_bids_tree(tmp_path, *expected, *ignored)))
        == expected
    )
    assert list_scan_suffixes(gv.read_cohort(tmp_path, suffix="T1w")) == [f"{MNI}_desc-preproc_T1w"]


@pytest.mark.parametrize(
    ("entity", "option"),
    [("task", "task"), ("space", "space"), ("res", "resolution"), ("echo", "echo")],
)
def test_ambiguous_entity_error_lists_the_values_and_the_option(tmp_path, entity, option):
    write_bids_tree(tmp_path, f"{entity}-1_bold", f"{entity}-2_bold")
    with pytest.raises(CohortError, match=f"1, 2. Select one with --{option}"):
        gv.read_cohort(tmp_path)
    assert list_scan_suffixes(gv.read_cohort(tmp_path, **{option: "2"})) == [f"{entity}-2_bold"]
    with pytest.raises(CohortError, match=r"Found: 1, 2"):
        gv.read_cohort(tmp_path, **{option: "3"})


def test_hidden_files_derivatives_and_copies_are_ignored(tmp_path):
    paths = write_cohort(tmp_path)
    for ignored_name in (
        "._sub-01_bold.nii.gz",
        "__MACOSX/sub-07_bold.nii",
        ".git/x.nii",
        "derivatives/sub-01_bold.nii",
        "Thumbs.db",
    ):
        (tmp_path / ignored_name).parent.mkdir(exist_ok=True)
        (tmp_path / ignored_name).write_text("not a scan")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "sub-01_desc-brain_mask.nii.gz").symlink_to("not-fetched")
    shutil.copy(paths[0], tmp_path / "sub-01_bold (1).nii.gz")
    shutil.copy(paths[1], tmp_path / "sub-02_bold - Copy.nii.gz")
    assert [scan.path for scan in gv.read_cohort(tmp_path).scans] == paths


def test_compressed_and_uncompressed_copies_count_as_one_scan(tmp_path):
    path = write_cohort(tmp_path)[0]
    path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    assert len(gv.read_cohort(tmp_path).scans) == 3


def test_unfetched_datalad_scan_error_suggests_datalad_get(tmp_path):
    write_cohort(tmp_path)
    (tmp_path / "sub-04_bold.nii.gz").symlink_to(".git/annex/objects/abc")
    with pytest.raises(ScanError, match="datalad get"):
        gv.read_cohort(tmp_path)


def test_cohort_is_read_from_a_table_of_paths(tmp_path):
    write_cohort(tmp_path / "scans", name="{}.nii")
    rows = "Subject,Path,age\nann,scans/1.nii,30\nann,scans\\2.nii,30\nbo,scans/3.nii,41\n"
    (tmp_path / "scans.csv").write_text(rows)
    cohort = gv.read_cohort(tmp_path / "scans.csv")
    assert [(scan.person, scan.path.name) for scan in cohort.scans] == [
        ("ann", "1.nii"),
        ("ann", "2.nii"),
        ("bo", "3.nii"),
    ]
    assert cohort.participants["age"].tolist() == [30, 41]


def test_runs_are_grouped_by_participant_without_a_table(tmp_path):
    for name in ("anna_run-1", "anna_run-2", "ben_run-1"):
        save_scan(tmp_path / f"{name}.nii", make_brain())
    assert [scan.person for scan in gv.read_cohort(tmp_path).scans] == ["anna", "anna", "ben"]


def test_relatives_and_duplicate_scans_are_in_the_same_fold(tmp_path, caplog):
    paths = write_cohort(tmp_path / "scans", participant_count=12)
    shutil.copy(paths[0], paths[11])
    table = pd.DataFrame(
        {
            "participant_id": [f"sub-{n:02d}" for n in range(1, 13)],
            "family": [*"aabbbcd", None, None, *"efg"],
        }
    )
    scan_metadata = gv.prepare(gv.read_cohort(tmp_path / "scans", table), tmp_path / "store").roster
    assert "copied under the ids sub-01, sub-12" in caplog.text
    group_ids = scan_metadata.build_design(gv.Recipe()).group_ids
    assert len(set(group_ids.values())) == 8
    for seed in range(5):
        folds = make_folds(
            scan_metadata.table,
            group_ids,
            gv.load_recipe(settings={"seed": seed, "split.folds": 3}),
        )
        fold_indices = {
            int(participant_id[4:]): fold.index for fold in folds for participant_id in fold.test
        }
        assert fold_indices[1] == fold_indices[2] == fold_indices[12]
        assert fold_indices[3] == fold_indices[4] == fold_indices[5]
        assert all(sorted(fold.train + fold.test) == scan_metadata.people for fold in folds)


def test_stratified_holdout_and_leave_site_out_splits_have_expected_test_sets(cohort):
    def build_folds(**split):
        return make_folds(
            cohort.table,
            cohort.build_design(gv.Recipe()).group_ids,
            gv.load_recipe(settings={"split": split}),
        )

    table = cohort.participants.set_index("participant_id")
    assert [(table.loc[list(f.test), "sex"] == "M").sum() for f in build_folds(stratify="sex")] == [
        4
    ] * 5
    assert [(len(fold.train), len(fold.test)) for fold in build_folds(folds=1)] == [(32, 8)]
    assert [set(table.loc[list(f.test), "site"]) for f in build_folds(leave_site_out=True)] == [
        {"A"},
        {"B"},
    ]


def test_check_reports_all_problems_in_one_call(tmp_path):
    from gpuvae.cohort.cohort import build_cohort

    paths = write_cohort(tmp_path, participant_count=8)
    paths[0].write_bytes(b"")
    table = pd.DataFrame({"participant_id": range(1, 9), "age": np.arange(8.5, 16), "hand": "R"})
    findings = gv.check(build_cohort(tmp_path, table, gv.Recipe().cohort), ["agee", "hand"])
    for problem, message in zip(
        findings.problems, ["--skip-bad", "Did you mean 'age'", "two or more"], strict=True
    ):
        assert message in problem


@needs_shared
def test_real_fmriprep_tree_gives_one_scan_per_participant(tmp_path):
    source, scan = (
        SHARED / "data/fmriprep",
        save_scan(tmp_path / "scan.nii.gz", make_brain(frames=3)),
    )
    for name in gzip.decompress((source / "ds000228_files.txt.gz").read_bytes()).decode().split():
        path = tmp_path / "tree" / name
        if name.endswith((".nii", ".nii.gz", ".gii")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(scan)
    cohort = gv.read_cohort(tmp_path / "tree", source / "participants.tsv")
    assert len(cohort.scans) == len(cohort.participants) == 155
    assert all(s.path.name.endswith(f"{MNI}_res-2_desc-preproc_bold.nii.gz") for s in cohort.scans)


@needs_shared
def test_the_haxby_scans_prepare_train_and_encode(tmp_path):
    store = prepare_store(SHARED / "data/haxby", tmp_path)
    latents = gv.encode(
        store, gv.train(store, settings={"train.max_steps": 20, "train.compile": False})
    )
    assert latents["fluctuation"].shape == (12 * 121, 128)


def test_an_exact_session_label_is_preferred_to_a_padded_one(tmp_path):
    write_bids_tree(tmp_path, "ses-1_bold", "ses-01_bold", "ses-02_bold")
    for label, expected in {"1": "ses-1_bold", "01": "ses-01_bold", "2": "ses-02_bold"}.items():
        assert list_scan_suffixes(gv.read_cohort(tmp_path, session=label)) == [expected]
    with pytest.raises(CohortError, match="Found: 01, 02, 1"):
        gv.read_cohort(tmp_path, session="001")


def save_mgz(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.MGHImage(make_brain(), make_affine()), path)
    return path


def test_freesurfer_outputs_beside_nifti_scans_are_used_only_if_selected(tmp_path):
    table = pd.DataFrame({"participant_id": ["s01", "s02", "s03"]})
    scans = [save_scan(tmp_path / f"s0{number}/t1.nii", make_brain()) for number in (1, 2)]
    scans.append(save_mgz(tmp_path / "s03/t1.mgz"))
    save_mgz(tmp_path / "s01/t1.mgz")
    volumes = [save_mgz(tmp_path / f"s0{number}/mri/norm.mgz") for number in (1, 2, 3)]
    assert [scan.path for scan in gv.read_cohort(tmp_path, table).scans] == scans
    assert [
        scan.path for scan in gv.read_cohort(tmp_path, table, pattern="norm.*").scans
    ] == volumes


def test_several_mgz_modalities_are_listed_as_patterns(tmp_path):
    paths = [save_mgz(tmp_path / f"sub-01/mri/{name}.mgz") for name in ("aseg", "norm")]
    with pytest.raises(CohortError, match=r"'sub-\{id\}/mri/norm\.mg\?'"):
        gv.read_cohort(tmp_path)
    assert gv.read_cohort(tmp_path, pattern="sub-{id}/mri/norm.mg?").scans[0].path == paths[1]
