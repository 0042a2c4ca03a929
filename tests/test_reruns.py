"""Rerunning a command loses no data, reuses no stale output and exposes no participant id."""

import shutil

import nibabel as nib
import numpy as np
import pytest

import gpuvae as gv
from gpuvae import io
from gpuvae.errors import CohortError, OutputError, RecipeError, TrainingError
from gpuvae.io import hashing, staging
from tests.support import (
    MINIMAL_SETTINGS,
    make_brain,
    make_cohort,
    read_directory_contents,
    save_scan,
)

SETTINGS = MINIMAL_SETTINGS | {"baselines.models": "chance"}
SCANS = [make_brain(seed=n) for n in range(14)]
COLUMNS = {"iq": np.arange(14) + 90.5, "hand": list("LR") * 7}


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    save_scan(directory / "scans/sub-stranger_T1w.nii", make_brain())
    make_cohort(directory, [*SCANS[:13], SCANS[0]], **COLUMNS)
    cohort = gv.read_cohort(directory / "scans", where="participant_id != 'sub-005'")
    run = gv.run(cohort, directory / "run", ["iq", "hand"], settings=SETTINGS)
    gv.contrast(run, "hand")
    return directory


@pytest.fixture
def directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "copy")


def rerun(directory, cohort=None, settings=(), **options):
    cohort = cohort or gv.read_cohort(directory / "scans", where="participant_id != 'sub-005'")
    return gv.run(cohort, directory / "run", "iq", settings=SETTINGS | dict(settings), **options)


def test_participant_ids_appear_in_tables_but_not_in_the_report(original_directory):
    page = (original_directory / "run/report.html").read_text()
    assert "sub-" not in page
    assert b"participant_id !=" not in b"".join(
        read_directory_contents(original_directory / "run/models").values()
    )
    assert str(original_directory) not in page
    assert "no row in the participants table" in page
    assert "sub-stranger" in (original_directory / "run/left_out.tsv").read_text()


def test_different_data_requires_overwrite(directory):
    before = read_directory_contents(directory / "run")
    other_cohort = make_cohort(
        directory / "other", [make_brain(seed=50 + n) for n in range(14)], **COLUMNS
    )
    with pytest.raises(OutputError, match=r"other data.*--overwrite"):
        rerun(directory, other_cohort)
    assert read_directory_contents(directory / "run") == before
    assert rerun(directory, other_cohort, overwrite=True).scan_metadata.root.endswith("other/scans")


def test_failed_rerun_preserves_the_finished_run(directory):
    before = read_directory_contents(directory / "run")
    with pytest.raises(TrainingError):
        rerun(directory, settings={"train.learning_rate": 1e20, "prepare.smooth_mm": 5})
    assert before.items() <= read_directory_contents(directory / "run").items()
    assert gv.Run(directory / "run").store.has_valid_checksums


@pytest.mark.draws
def test_rerun_replaces_outputs_and_preserves_user_files(directory, monkeypatch):
    user_files = [
        directory / "run" / name
        for name in ("notes.md", "maps/roi.nii.gz", "figures/a.png", "models/fold-1/x")
    ]
    for path in user_files:
        path.write_text("user content")
    with monkeypatch.context() as patch:  # simulate a crash while publishing staged files
        patch.setattr(staging, "remove_files", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rerun(directory, settings={"split.folds": 1})
    rerun(directory, settings={"split.folds": 1})
    assert [path.read_text() for path in user_files] == ["user content"] * 4
    assert list((directory / "run/models/fold-1").iterdir()) == user_files[-1:]
    assert not list((directory / "run").rglob("hand*"))
    assert not (directory / "run" / staging.STAGING_DIRECTORY).exists()


def test_source_change_invalidates_dependent_stages(directory, monkeypatch):
    names = ("store/means.npy", "models/fold-0/mean.safetensors", "outcomes/fold-0/vae.safetensors")
    source_directory = shutil.copytree(hashing._PACKAGE_DIRECTORY, directory / "source")
    monkeypatch.setattr(hashing, "_PACKAGE_DIRECTORY", source_directory)

    def detect_rewrites(path, addition):
        before = [(directory / "run" / name).stat().st_mtime_ns for name in names]
        (source_directory / path).write_text((source_directory / path).read_text() + addition)
        hashing._hash_source.cache_clear()
        rerun(directory)
        hashing._hash_source.cache_clear()
        return [
            (directory / "run" / name).stat().st_mtime_ns != mtime
            for name, mtime in zip(names, before, strict=True)
        ]

    rerun(directory)
    assert detect_rewrites("networks/patch.py", "# a comment\n") == [False, False, False]
    assert detect_rewrites("feature_extractors/mirrored.py", "X = 1\n") == [False, False, True]
    assert detect_rewrites("networks/patch.py", "X = 1\n") == [False, True, True]


def test_corrupt_store_is_rejected_and_rebuilt_by_prepare(tmp_path):
    cohort = make_cohort(tmp_path, [make_brain(frames=6, seed=n) for n in range(3)])
    expected = gv.prepare(cohort, tmp_path / "store").frames.copy()
    frames = np.load(tmp_path / "store/frames.npy", mmap_mode="r+")
    frames[14, 33] += 1
    frames.flush()
    with pytest.raises(OutputError, match="damaged"):
        gv.train(gv.Store(tmp_path / "store"), settings=MINIMAL_SETTINGS)
    np.testing.assert_array_equal(gv.prepare(cohort, tmp_path / "store").frames, expected)


def test_probe_uses_the_updated_participants_table(tmp_path):
    store = gv.prepare(make_cohort(tmp_path, SCANS, **COLUMNS), tmp_path / "store")
    latents = gv.encode(store, gv.train(store, people=store.roster.people[:8], settings=SETTINGS))
    before = gv.probe(latents, "iq")["value"][0]
    make_cohort(tmp_path, SCANS, iq=2 * COLUMNS["iq"])
    assert gv.probe(latents, "iq")["value"][0] == pytest.approx(2 * before)
    (tmp_path / "scans/participants.tsv").write_text("participant_id\tiq\nsub-001\t3\n")
    with pytest.raises(CohortError, match="table has changed"):
        gv.probe(latents, "iq")


def test_stage_rejects_changed_settings_of_earlier_stages(
    store, model, latents, finished_run, tmp_path
):
    for key, value, run_stage in [
        ("clean.detrend", False, lambda settings: gv.train(store, settings=settings)),
        ("model.kl_weight", 3, lambda settings: gv.encode(store, model, settings=settings)),
        ("train.epochs", 3, lambda settings: gv.probe(latents, "age", settings=settings)),
        (
            "prepare.smooth_mm",
            3,
            lambda settings: gv.contrast(finished_run, "sex", tmp_path, settings),
        ),
    ]:
        with pytest.raises(RecipeError, match=f"cannot change {key}"):
            run_stage({key: value})


@pytest.mark.parametrize("frame_count", [0, 8])
def test_training_participants_are_recognised_in_re_exported_scans(tmp_path, frame_count):
    scans = [make_brain(frames=frame_count, seed=n) for n in range(20)]
    store = gv.prepare(make_cohort(tmp_path / "a", scans[:14], **COLUMNS), tmp_path / "a/store")
    gv.train(store, tmp_path / "model", settings=MINIMAL_SETTINGS)
    row_hashes = [
        io.compute_fingerprint(*row) for row in store.roster.table.itertuples(index=False)
    ]
    saved_bytes = b"".join(read_directory_contents(tmp_path / "model").values())
    assert not any(row_hash.encode() in saved_bytes for row_hash in row_hashes)
    # Export the scans rescaled, rounded, with a flipped x axis and under different ids.
    for path in (
        scan.path
        for scan in make_cohort(
            tmp_path / "b", [(3 * volume).round() for volume in scans], 700
        ).scans
    ):
        flipped = nib.load(path, mmap=False).as_reoriented([[0, -1], [1, 1], [2, 1]])
        nib.save(flipped, path)
    exported_store = gv.prepare(gv.read_cohort(tmp_path / "b/scans"), tmp_path / "b/store")
    assert gv.encode(exported_store, tmp_path / "model").seen == tuple(
        exported_store.roster.people[:14]
    )
