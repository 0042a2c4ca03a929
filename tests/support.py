"""Shared test helpers and settings."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter

import gpuvae as gv
from gpuvae.runtime.backend import is_installed

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
FAST_SETTINGS = {
    "train.max_steps": 60,
    "train.compile": False,
    "split.folds": 2,
    "probe.permutations": 99,
    "maps.permutations": 59,
}
MINIMAL_SETTINGS = FAST_SETTINGS | {"train.max_steps": 6, "model.latent_dim": 4}
SPOT_MM = np.array([-14.0, 6, 2])  # in the left hemisphere
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
)
IDENTITY_SETTINGS = {"prepare.voxel_mm": 0, "clean.detrend": False}

needs_shared = pytest.mark.skipif(
    not (SHARED / "data").is_dir(), reason="the sample data is absent"
)
needs_dali = pytest.mark.skipif(not is_installed("nvidia.dali"), reason="DALI is not installed")


def build_set_options(settings):
    """Return `settings` as `--set key=value` command-line arguments."""

    def format_toml(value):
        return str(value).lower() if isinstance(value, bool) else value

    return [
        argument
        for key, value in settings.items()
        for argument in ("--set", f"{key}={format_toml(value)}")
    ]


def run_python(*arguments, **options):
    """Run the current interpreter in a subprocess, capturing its output as text."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def get_primary_row(scores, target, metric):
    """Return the single primary row of `scores` for `target` and `metric`."""
    rows = scores.query("primary and target == @target and metric == @metric")
    assert len(rows) == 1
    return rows.iloc[0]


def make_brain(shape=(10, 12, 9), frames=0, seed=0):
    """Return a noisy, asymmetric ellipsoid on a zero background: 3D, or 4D if `frames` > 0.

    The axis lengths differ, so that swapped axes are detected.
    """
    coordinates = (np.indices(shape).T + 0.5) / shape * 2 - 1
    intensity = (
        (np.linalg.norm(coordinates, axis=-1) < 0.9) * (1000 + coordinates @ [200, 100, 50])
    ).T
    noise = 1 + 0.02 * np.random.default_rng(seed).normal(size=(*shape, max(frames, 1)))
    return (intensity[..., None] * noise).astype(np.float32)[..., slice(None) if frames else 0]


def make_affine(voxel_mm=4.0, shift=(0, 0, 0)):
    return nib.affines.from_matvec(np.eye(3) * voxel_mm, np.add((-20, -24, -16), shift))


def save_scan(path, data, affine=None, tr=2.0, image_class=nib.Nifti1Image):
    """Save `data` as an image with repetition time `tr` (seconds), and return `path`."""
    image = image_class(data, make_affine() if affine is None else affine)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = tr
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def write_cohort(directory, participant_count=3, frame_count=0, name="sub-{:02d}_bold.nii.gz"):
    """Write one scan per participant, numbered from 1, and return the paths."""
    return [
        save_scan(directory / name.format(n), make_brain(frames=frame_count, seed=n))
        for n in range(1, participant_count + 1)
    ]


def read_directory_contents(directory):
    """Return the bytes of every file under `directory` by path, except lock files."""
    return {
        path: path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


def make_cohort(directory, scans, first=0, **columns):
    """Write one participant per scan to `directory/scans`, and return the cohort.

    Ids are numbered from `first`. `columns` go into the participants table.
    """
    participant_ids = [f"sub-{first + n:03d}" for n in range(len(scans))]
    for participant_id, scan in zip(participant_ids, scans, strict=True):
        save_scan(directory / "scans" / f"{participant_id}_T1w.nii", scan.astype(np.float32))
    table = pd.DataFrame({"participant_id": participant_ids, **columns})
    table.to_csv(directory / "scans/participants.tsv", sep="\t", index=False)
    return gv.read_cohort(directory / "scans")


def prepare_store(data, output_directory, settings=(), **selection):
    """Read the cohort at `data` with the `selection` options, and prepare its store."""
    return gv.prepare(gv.read_cohort(data, **selection), output_directory, settings=settings)


def assert_equal_in_world_space(image, original, mask):
    """Assert equality inside `mask`, to 0.1% of the original's range, in any orientation."""
    original_values = np.nan_to_num(original.get_fdata()).reshape(*original.shape[:3], -1)
    voxels = nib.affines.apply_affine(
        np.linalg.inv(original.affine) @ image.affine, np.argwhere(mask)
    )
    np.testing.assert_allclose(voxels, voxels.round(), atol=1e-3)
    actual = image.get_fdata()[mask].reshape(len(voxels), -1)
    expected = original_values[tuple(voxels.round().astype(int).T)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.ptp(original_values))


def make_las_cohort(directory, effects, right_effects=None, **columns):
    """Write 3D scans in LAS orientation, and return the cohort.

    Each of `effects` scales a Gaussian spot at `SPOT_MM`; `right_effects` scale its mirror image.
    """
    shape = (16, 14, 12)
    affine = nib.affines.from_matvec(np.diag([-4.0, 4, 4]), (30, -26, -22))
    coordinates = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    left_spot, right_spot = (
        np.exp(-np.square((coordinates - SPOT_MM * [side, 1, 1]) / 8).sum(axis=-1))
        for side in (1, -1)
    )
    participant_ids = [f"sub-{n:03d}" for n in range(len(effects))]
    anatomy = 1 + 0.15 * np.cos(np.linalg.norm(coordinates - SPOT_MM * [0, 1, 1], axis=-1) / 2.5)
    right_amplitudes = np.zeros(len(participant_ids)) if right_effects is None else right_effects
    for seed, (participant_id, effect, right_effect) in enumerate(
        zip(participant_ids, effects, right_amplitudes, strict=True)
    ):
        individual_noise = gaussian_filter(np.random.default_rng([1, seed]).normal(size=shape), 1)
        values = (
            anatomy
            * make_brain(shape, seed=seed)
            * (1 + 0.1 * individual_noise + effect * left_spot + right_effect * right_spot)
        )
        save_scan(directory / f"{participant_id}_T1w.nii", values.astype(np.float32), affine)
    table = pd.DataFrame({"participant_id": participant_ids, **columns})
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)
    return gv.read_cohort(directory)


def find_peak(path):
    """Return the coordinates (mm) and the value of the voxel with the largest absolute value."""
    image = nib.load(path)
    values = image.get_fdata()
    voxel = np.unravel_index(np.abs(values).argmax(), values.shape)
    return nib.affines.apply_affine(image.affine, voxel), values[voxel]


@contextmanager
def open_offline_page():
    """Yield a Chromium page without a network, which must log no error and request no URL."""
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_context(offline=True).new_page()
        errors = []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r.url))
        yield page
    assert not errors


def assert_valid_in_browser(*paths):
    """Assert that, offline, images load, anchors resolve and no viewport scrolls horizontally."""
    with open_offline_page() as page:
        for path in paths:
            page.goto(path.as_uri())
            widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert len(widths) == path.read_text().count("<img") > 0
            assert all(widths)
            assert page.evaluate("[...document.links].every(a => document.querySelector(a.hash))")
            for medium, width in (("screen", 1280), ("screen", 380), ("print", 720)):
                page.emulate_media(media=medium)
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
