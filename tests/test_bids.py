"""`gpuvae-bids`: the two levels together equal `gpuvae run`, and never use stale output."""

import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import gpuvae as gv
from gpuvae import cli
from gpuvae.cli import bids
from gpuvae.store.scan_reader import ScanReader
from gpuvae.workflow.bids import output
from tests.support import MINIMAL_SETTINGS, build_set_options, read_directory_contents, run_python
from tests.surface_support import simulate_surface_cohort
from tests.test_distributed import LOOPBACK_ENVIRONMENT, TORCHRUN

PARTICIPANT_COUNT = 12
FRAME_COUNT = 60
SPACE = "space-MNI152NLin2009cAsym"
STUDY_OPTIONS = ["--target", "age", "--scores-only", *build_set_options(MINIMAL_SETTINGS)]
COARSE = {"prepare.register_mm": 4}


def write_confounds(path, rng, displacement_mm=0.1):
    """Write an fMRIPrep confounds table with a non-steady-state frame and a motion spike."""
    motion = [f"{name}_{axis}" for name in ("trans", "rot") for axis in "xyz"]
    expansions = ("", "_derivative1", "_power2", "_derivative1_power2")
    names = [base + suffix for base in (*motion, "csf", "white_matter") for suffix in expansions]
    table = pd.DataFrame(rng.normal(size=(FRAME_COUNT, len(names))), columns=names)
    table["cosine00"] = np.cos(np.linspace(0, np.pi, FRAME_COUNT))
    table["framewise_displacement"] = np.where(np.arange(FRAME_COUNT) == 30, 2, displacement_mm)
    table["std_dvars"] = 1.0
    table["non_steady_state_outlier00"] = (np.arange(FRAME_COUNT) == 0) * 1
    table.to_csv(path, sep="\t", index=False)
    path.with_suffix(".json").write_text("{}")


@pytest.fixture(scope="module")
def fmriprep_source(tmp_path_factory):
    """Return an fMRIPrep output whose scans have noisy backgrounds and different brain masks."""
    directory = tmp_path_factory.mktemp("fmriprep")
    gv.simulate(directory, people=PARTICIPANT_COUNT, frames=FRAME_COUNT, voxel_mm=10)
    rng = np.random.default_rng(0)
    for index, path in enumerate(sorted(directory.glob("sub-*/func/*"))):
        image, stem = nib.load(path), path.name.removesuffix("_bold.nii.gz")
        values = image.get_fdata(dtype=np.float32)
        mask = np.roll(values[..., 0] > 0, index % 3 - 1, axis=index % 2).astype(np.uint8)
        values += rng.uniform(1, 20, values.shape)
        values[0, 0, 0] = 1e5  # outside the mask, so it must not reach the scan's range
        if index == 1:
            values[7, 9, 7, 5] = np.nan
            values[..., 20] = 0  # a censored frame
        image = nib.Nifti1Image(values, image.affine, image.header, dtype=np.float32)
        nib.save(image, path.with_name(f"{stem}_{SPACE}_desc-preproc_bold.nii.gz"))
        mask_path = path.with_name(f"{stem}_{SPACE}_desc-brain_mask.nii.gz")
        nib.save(nib.Nifti1Image(mask, image.affine), mask_path)
        confounds_path = path.with_name(f"{stem}_desc-confounds_timeseries.tsv")
        write_confounds(confounds_path, rng, 0.9 if index == 2 else 0.1)
        path.unlink()
    return directory


@pytest.fixture
def dataset(fmriprep_source, tmp_path):
    """Return a copy of `fmriprep_source` that the test may change."""
    return shutil.copytree(fmriprep_source, tmp_path / "fmriprep")


@pytest.fixture
def call_bids(monkeypatch, capsys, caplog):
    """Return a function that runs `gpuvae-bids` in-process, and returns its output and log."""

    def call_main(*arguments, expected_status=0):
        caplog.clear()
        monkeypatch.setattr(sys, "argv", ["gpuvae-bids", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            bids.main()
        text = "".join(capsys.readouterr()) + caplog.text
        assert exit_info.value.code == expected_status, text
        return text

    return call_main


@pytest.fixture
def read_subjects(monkeypatch):
    """Return a list that receives the participant id of each scan whose frames are read."""
    subjects, read_selected_frames = [], ScanReader.read_selected_frames

    def record_read(self, scan, *arguments):
        subjects.append(scan.person)
        return read_selected_frames(self, scan, *arguments)

    monkeypatch.setattr(ScanReader, "read_selected_frames", record_read)
    return subjects


def get_bold_path(dataset, subject):
    return next(dataset.glob(f"{subject}/func/*_bold.nii.gz"))


def run_concurrent_jobs(dataset, output_directory, label_lists, *options):
    """Run one participant-level process for each of `label_lists`, and return their outputs."""

    def run_job(labels):
        arguments = [dataset, output_directory, "participant", "--participant_label", *labels]
        process = run_python("-m", "gpuvae.cli.bids", *arguments, *options, timeout=200)
        assert process.returncode == 0, process.stderr
        return process.stdout

    with ThreadPoolExecutor(len(label_lists)) as pool:
        return list(pool.map(run_job, label_lists))


def assert_store_matches_prepare(dataset, output_directory, settings=(), **selection):
    """Assert that the group level's store equals that of `prepare`, to float16's precision."""
    actual = gv.Store(output_directory / "group/store")
    cohort = gv.read_cohort(dataset, **selection)
    expected = gv.prepare(cohort, output_directory.parent / "expected", settings=settings)
    np.testing.assert_array_equal(actual.space.mask, expected.space.mask)
    np.testing.assert_allclose(actual.means, expected.means, rtol=1e-5)
    np.testing.assert_allclose(actual.deviations, expected.deviations, rtol=1e-3)
    np.testing.assert_allclose(actual.frames, expected.frames, atol=5e-3)
    exact_fields = ("path", "frames", "content", "non_finite_voxels", "constant_voxels", "mean_fd")
    for scan, reference in zip(actual.scans, expected.scans, strict=True):
        assert [getattr(scan, name) for name in exact_fields] == [
            getattr(reference, name) for name in exact_fields
        ]
        assert (scan.low, scan.high) == pytest.approx((reference.low, reference.high), rel=1e-4)


def assert_scores_match_run(dataset, output_directory, settings=()):
    expected = gv.run(
        gv.read_cohort(dataset),
        output_directory.parent / "run",
        "age",
        settings=MINIMAL_SETTINGS | dict(settings),
        scores_only=True,
    )
    actual = gv.Run(output_directory / "group")
    pd.testing.assert_frame_equal(actual.scores, expected.scores, rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("in out participant --participant-label 01 02 sub-03", ["01", "02", "sub-03"]),
        ("in out group --participant_label 01 02 --target age", ["01", "02"]),
        ("--participant-label=01 02 --task rest in out group", ["01", "02"]),
        ("in out group --participant-label 01 --participant_label 02", ["01", "02"]),
        ("--task rest in out group", []),
    ],
)
def test_participant_label_takes_several_values(arguments, expected):
    parameters = get_command(bids.app).make_context("gpuvae-bids", arguments.split()).params
    assert list(parameters["participant_label"] or ()) == expected
    assert (str(parameters["bids_dir"]), str(parameters["output_dir"])) == ("in", "out")


def test_options_are_those_of_run():
    def list_flags(command):
        return {flag for option in command.params for flag in option.opts if flag[0] == "-"}

    run_flags = list_flags(get_command(cli.app).commands["run"])
    assert run_flags - list_flags(get_command(bids.app)) == {"--out"}


def test_help_does_not_import_numerical_libraries():
    code = "import sys, gpuvae.cli.bids as c; c.app(standalone_mode=False); print(*sys.modules)"
    words = run_python("-c", code, "--help").stdout.split()
    assert "--participant_label" in words
    assert not {"torch", "numpy", "pandas"} & set(words)


def test_concurrent_jobs_then_group_level_equal_run(dataset, tmp_path, call_bids, read_subjects):
    before, directory = read_directory_contents(dataset), tmp_path / "out"
    labels = [f"{number:03d}" for number in range(1, PARTICIPANT_COUNT + 1)]
    outputs = run_concurrent_jobs(dataset, directory, [labels[:8], labels[:3:-1]])
    cleaned_counts = [int(text.partition(" cleaned")[0].split()[-1]) for text in outputs]
    assert sum(cleaned_counts) == PARTICIPANT_COUNT  # the four in both jobs are cleaned once
    assert "Scans: 12 up to date" in call_bids(dataset, directory, "participant")
    text = call_bids(dataset, directory, "group", *STUDY_OPTIONS)
    assert "Reusing the participant level's output for 12 scans" in text
    assert not read_subjects
    assert read_directory_contents(dataset) == before
    assert not list(directory.rglob(".partial-*"))
    description = json.loads((directory / "dataset_description.json").read_text())
    assert description["DatasetType"] == "derivative"
    assert description["GeneratedBy"] == [{"Name": "gpuvae", "Version": gv.__version__}]
    assert_store_matches_prepare(dataset, directory)
    assert_scores_match_run(dataset, directory)


@pytest.mark.parametrize(
    "settings",
    [
        {"prepare.voxel_mm": 14, "prepare.smooth_mm": 8},
        {"clean.low_pass": 0.2, "clean.scrub_fd": 1, "prepare.window": 2},
        {"prepare.max_frames": 45, "clean.max_mean_fd": 0.5},
        {"prepare.mask": "none"},
    ],
    ids=["resampled", "filtered", "truncated", "unmasked"],
)
def test_group_level_reuses_entries_with_any_settings(
    dataset, tmp_path, call_bids, read_subjects, settings
):
    options = [*STUDY_OPTIONS, *build_set_options(settings)]
    call_bids(dataset, tmp_path / "out", "participant", *options)
    read_subjects.clear()
    assert "Processing" not in call_bids(dataset, tmp_path / "out", "group", *options)
    assert not read_subjects
    assert_store_matches_prepare(dataset, tmp_path / "out", settings)


@pytest.mark.parametrize("file_format", ["dtseries", "func.gii"])
def test_group_level_reuses_surface_series(tmp_path, call_bids, read_subjects, file_format):
    dataset = simulate_surface_cohort(tmp_path / "in", file_format, PARTICIPANT_COUNT, 40).root
    assert "12 cleaned" in call_bids(dataset, tmp_path / "out", "participant")
    read_subjects.clear()
    call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS)
    assert not read_subjects
    assert_store_matches_prepare(dataset, tmp_path / "out")


def test_group_level_processes_missing_changed_and_damaged_entries(
    dataset, tmp_path, call_bids, read_subjects
):
    directory = tmp_path / "out"
    call_bids(dataset, directory, "participant", "--participant-label", *range(1, 12))
    changed = nib.load(get_bold_path(dataset, "sub-001"))
    changed = nib.Nifti1Image(changed.get_fdata()[..., ::-1], changed.affine, changed.header)
    nib.save(changed, get_bold_path(dataset, "sub-001"))
    write_confounds(next(dataset.glob("sub-002/func/*.tsv")), np.random.default_rng(1))
    truncated, corrupted = (next(directory.glob(f"sub-00{n}/func/*")) for n in (3, 4))
    truncated.write_bytes(truncated.read_bytes()[:1000])
    content = bytearray(corrupted.read_bytes())
    content[len(content) // 2] ^= 1
    corrupted.write_bytes(content)
    call_bids(
        dataset, directory, "participant", "--participant-label", 5, "--set", "clean.scrub_fd=1"
    )
    read_subjects.clear()
    text = call_bids(dataset, directory, "group", *STUDY_OPTIONS)
    assert sorted(read_subjects) == [f"sub-{n:03d}" for n in (1, 2, 3, 4, 5, 12)]
    assert "changed after the participant level): sub-001, sub-002" in text
    assert "damaged): sub-003" in text
    assert f"{corrupted} is damaged" in text
    assert "clean.scrub_fd=1.0 instead of 0.0): sub-005" in text
    assert "not processed at the participant level): sub-012" in text
    assert_store_matches_prepare(dataset, directory)
    assert "Scans: 6 cleaned, 6 up to date" in call_bids(dataset, directory, "participant")


def test_entry_that_lacks_voxels_of_the_mask_is_not_used(dataset, tmp_path, call_bids):
    call_bids(dataset, tmp_path / "out", "participant")
    options = ["--set", "prepare.mask=none"]
    text = call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS, *options)
    assert "Processing 12 scans now (the cohort's mask differs" in text
    assert_store_matches_prepare(dataset, tmp_path / "out", {"prepare.mask": "none"})
    assert "12 cleaned" in call_bids(dataset, tmp_path / "out", "participant", *options)


def test_frame_that_is_blank_only_within_the_mask_is_censored(dataset, tmp_path, call_bids):
    image = nib.load(get_bold_path(dataset, "sub-005"))
    values = image.get_fdata()
    values[gv.prepare(gv.read_cohort(dataset), tmp_path / "store").space.mask, 40] = 0
    nib.save(nib.Nifti1Image(values, image.affine, image.header), image.get_filename())
    call_bids(dataset, tmp_path / "out", "participant")
    call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS)
    assert_store_matches_prepare(dataset, tmp_path / "out")


def test_scan_on_another_grid_is_cleaned_on_the_cohort_grid(
    dataset, tmp_path, call_bids, read_subjects
):
    path = get_bold_path(dataset, "sub-001")
    image = nib.load(path)
    affine = nib.affines.from_matvec(np.eye(3), [3, 0, 0]) @ image.affine
    nib.save(nib.Nifti1Image(image.get_fdata(), affine, image.header), path)
    call_bids(dataset, tmp_path / "out", "participant", "--participant-label", "001")
    read_subjects.clear()
    call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS)
    assert "sub-001" not in read_subjects
    assert_store_matches_prepare(dataset, tmp_path / "out")


def test_entries_from_a_copy_with_one_participant_are_reused(dataset, tmp_path, call_bids):
    shutil.copytree(dataset / "sub-001", tmp_path / "scratch/sub-001")
    assert "1 cleaned" in call_bids(tmp_path / "scratch", tmp_path / "scratch-out", "participant")
    directory = shutil.copytree(tmp_path / "scratch-out", tmp_path / "out")
    assert "Scans: 1 up to date, 11 cleaned" in call_bids(dataset, directory, "participant")


def test_change_that_preserves_size_and_mtime_is_detected(dataset, tmp_path, call_bids):
    call_bids(dataset, tmp_path / "out", "participant")
    path = next(dataset.glob("sub-001/func/*.tsv"))
    status = path.stat()
    path.write_text(path.read_text().replace("\t0.1\t", "\t0.2\t"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    get_bold_path(dataset, "sub-002").with_suffix("").with_suffix(".json").write_text(
        json.dumps({"RepetitionTime": 1.5})
    )
    assert "2 cleaned, 10 up to date" in call_bids(dataset, tmp_path / "out", "participant")


def test_unusable_scan_fails_only_its_own_job(dataset, tmp_path, call_bids):
    get_bold_path(dataset, "sub-002").write_text("not a scan")
    next(dataset.glob("sub-003/func/*.tsv")).unlink()
    truncated = get_bold_path(dataset, "sub-004")
    truncated.write_bytes(truncated.read_bytes()[:-5000])
    arguments = [dataset, tmp_path / "out", "participant", "--participant-label"]
    assert "Scans: 1 cleaned" in call_bids(*arguments, "001")
    for label in ("002", "003", "004"):
        text = call_bids(*arguments, label, "005", expected_status=2)
        assert f"sub-{label}_task-rest" in text
        assert "--skip-bad" in text
    assert "1 up to date" in call_bids(*arguments, "002", "003", "004", "005", "--skip-bad")
    call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS, expected_status=2)
    call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS, "--skip-bad")
    assert len(gv.Store(tmp_path / "out/group/store").scans) == PARTICIPANT_COUNT - 3


def test_excluded_label_succeeds_and_unknown_label_fails(dataset, tmp_path, call_bids):
    shutil.rmtree(dataset / "sub-002")
    (tmp_path / "excluded.txt").write_text("sub-003")
    arguments = [dataset, tmp_path / "out", "participant", "--exclude", tmp_path / "excluded.txt"]
    for label in ("099", ""):
        text = call_bids(*arguments, "--participant-label", "001", label, expected_status=2)
        assert f"--participant-label '{label}' matches no participant" in text
    assert not (tmp_path / "out").exists()
    text = call_bids(*arguments, "--participant-label", "002", "sub-003")
    assert "sub-002 is excluded: no scan" in text
    assert "sub-003 is excluded: excluded by id" in text
    assert not list((tmp_path / "out").glob("sub-*"))


def test_group_level_studies_only_the_given_labels(dataset, tmp_path, call_bids):
    get_bold_path(dataset, "sub-012").write_text("not a scan")
    (tmp_path / "excluded.txt").write_text("sub-001")
    options = ["--exclude", tmp_path / "excluded.txt", "--participant-label", *range(1, 11)]
    call_bids(dataset, tmp_path / "out", "group", *STUDY_OPTIONS, *options)
    participant_ids = [scan.person for scan in gv.Store(tmp_path / "out/group/store").scans]
    assert participant_ids == [f"sub-{n:03d}" for n in range(2, 11)]
    assert (tmp_path / "out/dataset_description.json").is_file()


@pytest.mark.parametrize("level", ["participant", "group"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fmriprep", "overlaps BIDS_DIR"),
        ("fmriprep/sub-001/out", "overlaps BIDS_DIR"),
        ("link/out", "overlaps BIDS_DIR"),
        (".", "overlaps BIDS_DIR"),
        ("other", "holds dataset_description.json"),
    ],
)
def test_unsafe_output_directory_is_refused(dataset, tmp_path, call_bids, level, name, message):
    (tmp_path / "link").symlink_to(dataset)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/dataset_description.json").write_text("{}")
    before = read_directory_contents(tmp_path)
    assert message in call_bids(dataset, tmp_path / name, level, expected_status=2)
    assert read_directory_contents(tmp_path) == before


def test_job_waits_for_a_locked_participant(dataset, tmp_path, call_bids, monkeypatch):
    directory = tmp_path / "out"
    output.write_dataset_files(directory)
    is_locked, is_waiting = threading.Event(), threading.Event()

    def hold_lock():
        with output.lock_participant_directories([directory / "sub-001"]):
            is_locked.set()
            assert is_waiting.wait(60)
            assert not list(directory.glob("sub-001/func/*"))

    monkeypatch.setattr(output.log, "info", lambda *_: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(hold_lock)
        assert is_locked.wait(60)
        assert "1 cleaned" in call_bids(dataset, directory, "participant", "--participant-label", 1)
        holder.result()


def test_jobs_that_start_together_create_one_valid_output_directory(dataset, tmp_path):
    def start_job(directory):
        output.validate_directories(dataset, directory)
        output.write_dataset_files(directory)

    for attempt in range(10):
        directory = tmp_path / f"out-{attempt}"
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(start_job, [directory] * 16))
        names = {path.name for path in directory.iterdir()}
        assert names == {".bidsignore", "dataset_description.json", "gpuvae.json"}


def test_both_levels_run_under_torchrun(dataset, tmp_path):
    arguments = ["-m", "gpuvae.cli.bids", dataset, tmp_path / "out", "participant"]
    process = run_python(*TORCHRUN, *arguments, env=LOOPBACK_ENVIRONMENT, timeout=200)
    assert process.stdout.count("Scans: 12 cleaned") == 1, process.stderr
    arguments[-1:] = ["group", *STUDY_OPTIONS]
    process = run_python(*TORCHRUN, *arguments, env=LOOPBACK_ENVIRONMENT, timeout=200)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Reusing the participant level's output for 12 scans") == 1
    assert_store_matches_prepare(dataset, tmp_path / "out")


def test_aligned_3d_scans_are_left_to_the_group_level(tmp_path, call_bids):
    dataset = gv.simulate_brains(tmp_path / "brains", people=4)
    assert "4 left to the group level" in call_bids(dataset, tmp_path / "out", "participant")


def test_raw_heads_are_registered_once_and_score_as_in_run(tmp_path, call_bids, monkeypatch):
    dataset = gv.simulate_brains(tmp_path / "heads", people=8, heads=True)
    directory, options = dataset / "derivatives/gpuvae", build_set_options(COARSE)
    run_concurrent_jobs(dataset, directory, [["001"], range(2, 9)], *options)
    image_name = "sub-001_space-MNI152NLin2009aSym_desc-preproc_T1w.nii.gz"
    assert nib.load(directory / "sub-001/anat" / image_name).header.get_zooms() == (4, 4, 4)
    with monkeypatch.context() as patch:
        patch.setattr("gpuvae.store.registered_scans.get_registrar", None)
        assert "Scans: 8 up to date" in call_bids(dataset, directory, "participant", *options)
        call_bids(dataset, directory, "group", *STUDY_OPTIONS, *options)
    assert_scores_match_run(dataset, directory, COARSE)


def test_changed_head_is_registered_again_and_its_failure_is_reported(tmp_path, call_bids):
    dataset = gv.simulate_brains(tmp_path / "heads", people=3, heads=True)
    options = build_set_options(COARSE | {"prepare.register": "affine"})
    arguments = [dataset, tmp_path / "out", "participant", *options, "--participant-label", "001"]
    assert "Scans: 1 registered" in call_bids(*arguments)
    path = next(dataset.glob("sub-001/anat/*"))
    path.write_bytes(path.read_bytes())
    assert "Scans: 1 up to date" in call_bids(*arguments)
    image = nib.load(path)
    noise = np.random.default_rng(0).uniform(0, 100, image.shape).astype(np.float32)
    nib.save(nib.Nifti1Image(noise, image.affine), path)
    assert "registration failed" in call_bids(*arguments, expected_status=2)
    assert not list((tmp_path / "out").glob("sub-001/anat/sub-*"))
