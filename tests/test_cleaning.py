"""Temporal cleaning, checked against nilearn."""

import json
import tracemalloc

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn import signal
from nilearn.interfaces.fmriprep import load_confounds_strategy

import gpuvae as gv
from gpuvae.errors import ScanError
from tests.support import IDENTITY_SETTINGS, make_brain, prepare_store, save_scan

FRAME_COUNT = 120


def write_fmriprep_scan(
    directory, participant_id="sub-01", suffix="timeseries", rows=FRAME_COUNT, motion=0.2
):
    rng = np.random.default_rng(1)
    bases = [f"{motion_type}_{axis}" for motion_type in ("trans", "rot") for axis in "xyz"] + [
        "csf",
        "white_matter",
    ]
    expansions = ("", "_derivative1", "_power2", "_derivative1_power2")
    names = [base + expansion for base in bases for expansion in expansions] + [
        "cosine00",
        "cosine01",
    ]
    table = pd.DataFrame(rng.normal(size=(rows, len(names))), columns=names)
    table["framewise_displacement"] = np.where(np.arange(rows) % 40 == 30, 2.0, motion)
    table["std_dvars"] = 1.0
    data = make_brain(frames=FRAME_COUNT) * (
        1 + 0.05 * table["trans_x"].to_numpy()[:FRAME_COUNT] + np.arange(FRAME_COUNT) / 900
    )
    table.loc[0, [name for name in table if "derivative" in name or "displacement" in name]] = (
        np.nan
    )
    for frame in (0, 1):
        table[f"non_steady_state_outlier0{frame}"] = (np.arange(rows) == frame) * 1
        data[..., frame] *= 3
    stem = f"{participant_id}_task-rest"
    path = save_scan(
        directory / f"{stem}_space-MNI152NLin6Asym_desc-preproc_bold.nii.gz",
        data.astype(np.float32),
    )
    table.to_csv(
        directory / f"{stem}_desc-confounds_{suffix}.tsv", sep="\t", index=False, na_rep="n/a"
    )
    (directory / f"{stem}_desc-confounds_{suffix}.json").write_text(json.dumps({}))
    return path


def assert_matches_nilearn(store, series, **options):
    expected = signal.clean(series, standardize=None, t_r=2.0, **options)
    expected -= expected.mean(axis=0)
    np.testing.assert_allclose(
        store.frames[: store.scans[0].frames], expected / expected.std(axis=0), atol=5e-3
    )


def load_masked_series(path, store):
    return nib.load(path).get_fdata()[store.space.mask].T


def test_detrending_is_the_default(tmp_path):
    path = save_scan(tmp_path / "scan.nii", make_brain(frames=50) * np.linspace(1, 1.3, 50))
    store = prepare_store(path, tmp_path / "store")
    assert_matches_nilearn(store, load_masked_series(path, store), detrend=True)
    np.testing.assert_allclose(
        store.means[0], load_masked_series(path, store).mean(axis=0), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("suffix", "strategy"),
    [("timeseries", "auto"), ("regressors", "auto"), ("timeseries", "scrubbing")],
)
def test_fmriprep_confound_regression_matches_nilearn(tmp_path, suffix, strategy):
    path = write_fmriprep_scan(tmp_path, suffix=suffix)
    store = prepare_store(tmp_path, tmp_path / "store", {"clean.confounds": strategy})
    confounds, sample_mask = load_confounds_strategy(str(path), strategy.replace("auto", "simple"))
    assert len(sample_mask) == {"auto": 118, "scrubbing": 115}[strategy]
    assert_matches_nilearn(
        store, load_masked_series(path, store), confounds=confounds, sample_mask=sample_mask
    )


def test_non_steady_state_frames_are_excluded_from_the_mean(tmp_path):
    path = write_fmriprep_scan(tmp_path)
    store = prepare_store(tmp_path, tmp_path / "store", {"clean.confounds": "none"})
    np.testing.assert_allclose(
        store.means[0], load_masked_series(path, store)[2:].mean(axis=0), rtol=1e-5
    )


def test_band_pass_with_scrubbing_matches_nilearn(tmp_path):
    path = write_fmriprep_scan(tmp_path)
    store = prepare_store(
        tmp_path,
        tmp_path / "store",
        {"clean": {"low_pass": 0.2, "high_pass": 0.01, "scrub_fd": 0.5}},
    )
    confounds, _ = load_confounds_strategy(str(path), "simple")
    sample_mask = np.flatnonzero(np.arange(2, FRAME_COUNT) % 40 != 30)
    options = {
        "confounds": confounds[2:].to_numpy(),
        "sample_mask": sample_mask,
        "low_pass": 0.2,
        "high_pass": 0.01,
    }
    assert_matches_nilearn(store, load_masked_series(path, store)[2:], **options)


def test_confound_row_count_mismatch_reports_both_counts(tmp_path):
    write_fmriprep_scan(tmp_path, rows=FRAME_COUNT + 1)
    with pytest.raises(ScanError, match="120 frames, found 121 rows"):
        prepare_store(tmp_path, tmp_path / "store")


def test_high_motion_scans_are_excluded_and_listed(tmp_path):
    write_fmriprep_scan(tmp_path)
    write_fmriprep_scan(tmp_path, "sub-02", motion=0.7)
    store = prepare_store(tmp_path, tmp_path / "store", {"clean.max_mean_fd": 0.5})
    assert [scan.person for scan in store.scans] == ["sub-01"]
    assert "displacement 0.73" in store.exclusions[0][1]


@pytest.mark.parametrize(
    ("frames", "tr", "settings", "window", "window_count"),
    [
        (490, 0.735, {}, 15, 33),
        (150, 2.0, {"prepare.max_frames": 100}, 5, 20),
        (20, 2.0, {"prepare.window": 3}, 3, 7),
    ],
)
def test_thesis_recipe_averages_frames_in_windows(
    tmp_path, frames, tr, settings, window, window_count
):
    data = make_brain(frames=frames)
    store = gv.prepare(
        gv.read_cohort(save_scan(tmp_path / "scan.nii", data, tr=tr)),
        tmp_path / "store",
        "thesis",
        settings,
    )
    expected = np.stack(
        [data[..., window * n : window * (n + 1)].mean(axis=3) for n in range(window_count)], axis=3
    )
    assert store.space.mask.all()
    np.testing.assert_allclose(store.image(0).get_fdata(), expected, atol=0.1)


def test_unfetched_datalad_confounds_raise_only_when_required(tmp_path):
    write_fmriprep_scan(tmp_path)
    (path,) = tmp_path.glob("*.tsv")
    path.unlink()
    path.symlink_to(".git/annex/objects/abc")
    with pytest.raises(ScanError, match="datalad get"):
        prepare_store(tmp_path, tmp_path / "store")
    assert (
        prepare_store(tmp_path, tmp_path / "store", {"clean.confounds": "none"}).scans[0].frames
        == 120
    )


@pytest.mark.parametrize(
    "name",
    [
        "s6sub-01_task-rest_space-MNI152NLin6Asym_desc-preproc_bold.nii",
        "sub-01_task-rest_space-MNI_res-2_desc-blurred_fwhm-5_bold.nii.gz",
        "rest.nii",
    ],
)
def test_confounds_are_matched_to_renamed_scans(tmp_path, name):
    path = write_fmriprep_scan(tmp_path / "scans")
    expected = prepare_store(path.parent, tmp_path / "before").frames
    nib.save(nib.load(path), path.with_name(name))
    path.unlink()
    np.testing.assert_array_equal(prepare_store(path.parent, tmp_path / "after").frames, expected)


def test_legacy_confound_columns_give_the_same_cleaning(tmp_path):
    path = write_fmriprep_scan(tmp_path / "scans")
    (confounds_path,) = path.parent.glob("*.tsv")
    table = pd.read_csv(confounds_path, sep="\t")
    legacy_names = {f"trans_{a}": a.upper() for a in "xyz"} | {
        f"rot_{a}": f"Rot{a.upper()}" for a in "xyz"
    }
    for name in legacy_names:
        derivative = table[name].diff()
        table[f"{name}_derivative1"] = derivative
        table[f"{name}_power2"] = table[name] ** 2
        table[f"{name}_derivative1_power2"] = derivative**2
    table.to_csv(confounds_path, sep="\t", index=False, na_rep="n/a")
    confounds, sample_mask = load_confounds_strategy(str(path), "simple")
    confounds_path.unlink()
    legacy_names |= {"csf": "CSF", "white_matter": "WhiteMatter"}
    legacy_names |= {f"cosine0{n}": f"Cosine0{n}" for n in (0, 1)}
    legacy_names |= {f"non_steady_state_outlier0{n}": f"NonSteadyStateOutlier0{n}" for n in (0, 1)}
    legacy_path = path.with_name("sub-01_task-rest_bold_confounds.tsv")
    table[list(legacy_names)].rename(columns=legacy_names).to_csv(
        legacy_path, sep="\t", index=False
    )
    store = prepare_store(path.parent, tmp_path / "store")
    assert_matches_nilearn(
        store, load_masked_series(path, store), confounds=confounds, sample_mask=sample_mask
    )


@pytest.mark.parametrize(
    ("edit", "settings", "message"),
    [
        (lambda rows: rows.assign(white_matter=np.nan), {}, "needs white_matter"),
        (
            lambda rows: rows.drop(columns="std_dvars"),
            {"clean.confounds": "scrubbing"},
            "std_dvars",
        ),
        (
            lambda rows: rows.drop(columns="framewise_displacement"),
            {"clean.max_mean_fd": 0.3},
            "column framewise_displacement",
        ),
    ],
)
def test_check_reports_unusable_confound_columns(tmp_path, edit, settings, message):
    write_fmriprep_scan(tmp_path)
    write_fmriprep_scan(tmp_path, "sub-02")
    confounds_path = next(tmp_path.glob("sub-02*.tsv"))
    edit(pd.read_csv(confounds_path, sep="\t")).to_csv(
        confounds_path, sep="\t", index=False, na_rep="n/a"
    )
    (problem,) = gv.check(gv.read_cohort(tmp_path), settings=settings).problems
    assert message in problem


def test_unmatched_confounds_file_in_the_scan_directory_raises(tmp_path):
    for n, path in enumerate(
        [write_fmriprep_scan(tmp_path), write_fmriprep_scan(tmp_path, "sub-02")]
    ):
        path.rename(tmp_path / f"person{n}.nii.gz")
    with pytest.raises(ScanError, match="cannot tell whether sub-01_task-rest_desc-confounds"):
        prepare_store(tmp_path, tmp_path / "store")


def test_confounds_file_missing_for_some_scans_raises(tmp_path):
    write_fmriprep_scan(tmp_path)
    write_fmriprep_scan(tmp_path, "sub-02")
    next(tmp_path.glob("sub-02*.tsv")).unlink()
    with pytest.raises(ScanError, match=r"sub-02.*has no confounds file"):
        prepare_store(tmp_path, tmp_path / "store")


@pytest.mark.parametrize("max_frames", [0, 12])
def test_all_zero_censored_frames_are_dropped(tmp_path, max_frames):
    data = make_brain(frames=25)
    data[..., [0, 1, 2, 3, 9, 24]] = 0
    settings = IDENTITY_SETTINGS | {"prepare.max_frames": max_frames}
    store = prepare_store(
        save_scan(tmp_path / "errts.x.nii.gz", data), tmp_path / "store", settings
    )
    expected = data[store.space.mask].T[data.any(axis=(0, 1, 2))][: max_frames or None]
    np.testing.assert_allclose(store.rows(0), expected, atol=0.1)


def test_long_scan_filtering_matches_nilearn_with_bounded_memory(tmp_path):
    path = save_scan(tmp_path / "long.nii", make_brain((4, 5, 4), frames=4000))
    tracemalloc.start()
    store = prepare_store(path, tmp_path / "store", {"clean.high_pass": 0.02})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4000**2 * 4
    assert_matches_nilearn(store, load_masked_series(path, store), high_pass=0.02)


def test_check_reports_too_few_degrees_of_freedom_after_filter_and_regressors(tmp_path):
    write_fmriprep_scan(tmp_path)
    # 118 steady frames x 0.07 Hz / 0.25 Hz, less 28 regressors.
    settings = {"clean.high_pass": 0.01, "clean.low_pass": 0.08}
    (problem,) = gv.check(gv.read_cohort(tmp_path), settings=settings).problems
    assert "28 regressors, they have 5 degrees of freedom" in problem
    store = prepare_store(tmp_path, tmp_path / "store", settings | {"clean.confounds": "none"})
    assert store.scans[0].frames == 118


def test_filter_transients_count_against_the_degrees_of_freedom(tmp_path):
    path = save_scan(tmp_path / "scan.nii", make_brain(frames=100), tr=0.8)
    band = {"high_pass": 0.01, "low_pass": 0.08}
    noise = signal.clean(np.random.default_rng(0).normal(size=(100, 60)), t_r=0.8, **band)
    assert np.abs(np.corrcoef(noise.T)[np.triu_indices(60, 1)]).mean() > 0.33
    with pytest.raises(ScanError, match="5 degrees of freedom"):
        prepare_store(path, tmp_path / "store", {"clean": band})


def test_a_scan_shorter_than_the_filter_padding_is_filtered(tmp_path):
    path = save_scan(tmp_path / "scan.nii", make_brain(frames=30))
    band = {"high_pass": 0.01, "low_pass": 0.2}
    store = prepare_store(path, tmp_path / "store", {"clean": band})
    assert_matches_nilearn(store, load_masked_series(path, store), butterworth__padlen=29, **band)


def set_displacement(directory, displacement):
    (path,) = directory.glob("sub-01*.tsv")
    table = pd.read_csv(path, sep="\t").assign(framewise_displacement=displacement)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")


@pytest.mark.parametrize(
    ("settings", "low_motion_count", "message"),
    [
        ({"clean.confounds": "scrubbing"}, 0, "0 of its 120 frames are left after scrubbing"),
        ({"clean.scrub_fd": 0.5}, 0, "0 of its 120 frames are left after scrubbing"),
        ({"clean.scrub_fd": 0.5}, 36, "34 of its 120 frames.*4 degrees of freedom"),
        ({"clean.scrub_fd": 0.5, "clean.confounds": "none"}, 8, "censoring, they have 4 degrees"),
    ],
)
def test_heavily_scrubbed_scan_error_reports_the_scrubbing(
    tmp_path, settings, low_motion_count, message
):
    write_fmriprep_scan(tmp_path)
    set_displacement(tmp_path, np.where(np.arange(FRAME_COUNT) < low_motion_count, 0.1, 3))
    with pytest.raises(ScanError, match=rf"bold\.nii\.gz: .*{message}"):
        prepare_store(tmp_path, tmp_path / "store", settings)


def test_max_mean_fd_excludes_a_fully_scrubbed_scan(tmp_path):
    write_fmriprep_scan(tmp_path, motion=3)
    write_fmriprep_scan(tmp_path, "sub-02")
    settings = {"clean.confounds": "scrubbing", "clean.max_mean_fd": 0.5}
    store = prepare_store(tmp_path, tmp_path / "store", settings)
    assert [scan.person for scan in store.scans] == ["sub-02"]


@pytest.mark.parametrize(
    ("entities", "is_regressed"),
    [
        ("desc-nonaggrDenoised", False),
        ("desc-smoothAROMAnonaggr", False),
        ("desc-optcomCleaned", False),
        ("desc-nonDenoised", True),
        ("rec-denoised_desc-preproc", True),
    ],
)
def test_denoised_scans_are_not_regressed_again(tmp_path, entities, is_regressed):
    path = write_fmriprep_scan(tmp_path, "sub-resident")
    path = path.rename(path.with_name(f"sub-resident_task-rest_{entities}_bold.nii.gz"))
    store = prepare_store(tmp_path, tmp_path / "store")
    assert store.scans[0].was_regressed == is_regressed
    if not is_regressed:
        assert_matches_nilearn(store, load_masked_series(path, store)[2:])
