"""The report's map section: its offline viewer in a browser, its peaks, and surface runs."""

import re
import shutil
from io import BytesIO

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image

import gpuvae as gv
from gpuvae.errors import CohortError
from gpuvae.reporting.map_section import build_map_section
from gpuvae.reporting.templates import render_template
from gpuvae.store.space.meshes import load_fsaverage_mesh
from tests.support import FAST_SETTINGS, assert_valid_in_browser, open_offline_page
from tests.surface_support import EFFECT_MM, VERTEX_COUNT, simulate_surface_cohort


@pytest.fixture
def page(finished_run):
    """Return the run's report in an offline browser, which must log no error."""
    with open_offline_page() as page:
        page.goto(finished_run.report.as_uri())
        page.wait_for_selector(".map-viewer output:has-text('mm')")
        yield page


def read_viewer(page, run):
    """Return the displayed position and value, after checking the value against the map's file."""
    text = page.locator(".map-viewer output").first.inner_text()
    *position, reading = re.fullmatch(r"x = (.+), y = (.+), z = (.+) mm: (.+)", text).groups()
    position_mm = np.array(position, float)
    stem = page.locator(".map-viewer select").first.input_value().partition(":")[0]
    image = nib.load(run.path / "maps" / f"{stem}_significant.nii.gz")
    voxel = nib.affines.apply_affine(np.linalg.inv(image.affine), position_mm)
    np.testing.assert_allclose(voxel, voxel.round(), atol=0.02)
    values = image.get_fdata()
    if expected := values[tuple(voxel.round().astype(int))]:
        assert float(reading) == pytest.approx(expected, abs=np.abs(values).max() / 199)
    else:
        assert reading in ("not significant", "outside the mask")
    return position_mm, expected


@pytest.mark.parametrize("width", [1280, 380])
def test_viewer_moves_through_each_map_offline(page, finished_run, width):
    page.set_viewport_size({"width": width, "height": 800})
    select = page.locator(".map-viewer select").first
    peaks = finished_run.table("peaks")
    titles = select.locator("option").all_inner_texts()
    assert len(titles) > 1
    for index, title in reversed(list(enumerate(titles))):
        select.select_option(index=index)
        peak = peaks[peaks["map"] == title.partition(":")[0]].iloc[0]
        peak_mm, peak_value = read_viewer(page, finished_run)
        np.testing.assert_allclose(peak_mm, peak[["x", "y", "z"]].to_numpy(float))
        assert peak_value == pytest.approx(peak["value"], rel=1e-4)
    canvas = page.locator(".map-viewer .slices canvas").first
    for axis, slider in enumerate(page.locator(".map-viewer input.position").all()):
        before = canvas.screenshot()
        slider.press("ArrowRight")
        position_mm, value = read_viewer(page, finished_run)
        np.testing.assert_allclose(position_mm - peak_mm, 12 * np.eye(3)[axis], atol=0.1)
        assert value != peak_value
        assert canvas.screenshot() != before
        slider.press("ArrowLeft")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_clicking_a_coloured_voxel_shows_its_side_and_sign(page, finished_run):
    canvas = page.locator(".map-viewer .slices canvas").first
    pixels = np.asarray(Image.open(BytesIO(canvas.screenshot())), int)
    height, width = pixels.shape[:2]
    red, green, blue = np.moveaxis(pixels[..., :3], 2, 0)
    signs = (red - blue > 40) * 1 - ((blue - red > 40) & (blue >= green))
    axial_left = round(0.72 * width)
    windows = np.lib.stride_tricks.sliding_window_view(signs[:, axial_left:], (9, 9))
    targets = np.argwhere(np.abs(windows.sum(axis=(2, 3))) == 81) + np.array([4, axial_left + 4])
    for y, x in targets[np.linspace(0, len(targets) - 1, 5).astype(int)].tolist():
        canvas.click(position={"x": x, "y": y})
        assert np.sign(read_viewer(page, finished_run)[1]) == signs[y, x]
    canvas.click(position={"x": 0.76 * width, "y": 0.3 * height})
    x, y, _ = read_viewer(page, finished_run)[0]
    assert x < -25
    assert y > 0
    page.emulate_media(media="print")
    assert not canvas.is_visible()


def test_report_gives_corrected_p_values_and_each_files_threshold(finished_run):
    peaks = finished_run.table("peaks")
    assert peaks["p_corrected"].between(0, 0.05 + 1e-9, inclusive="right").all()
    page = BeautifulSoup(finished_run.report.read_text(), "html.parser")
    cells = {cell.text for cell in page.select("td")}
    assert any(cell.startswith("≤ 0.0") for cell in cells)
    listed = {code.text for code in page.select_one("#map-files").find_next("ul").select("code")}
    records = [*finished_run.manifest.maps, *finished_run.manifest.patterns]
    expected = {
        name.replace("TARGET", record.target).replace("MEASURE", record.measure) + ".nii.gz"
        for name in listed
        for record in records
    }
    assert {path.name for path in (finished_run.path / "maps").glob("age_*.nii.gz")} <= expected


def write_meshes(directory):
    for hemisphere in ("left", "right"):
        mesh = load_fsaverage_mesh(hemisphere, VERTEX_COUNT)
        nib.freesurfer.write_geometry(
            directory / f"{hemisphere[0]}h.mid", mesh.coordinates, mesh.faces
        )
    return str(directory / "lh.mid")


@pytest.mark.draws
@pytest.mark.parametrize(
    ("file_format", "has_mesh", "suffixes"),
    [
        ("shape.gii", False, ["_hemi-L.shape.gii", "_hemi-R.shape.gii"]),
        ("dscalar", False, [".dscalar.nii"]),
        ("pscalar", True, [".pscalar.nii"]),
    ],
)
def test_surface_maps_are_written_and_drawn_where_a_mesh_is_known(
    tmp_path, file_format, has_mesh, suffixes
):
    cohort = simulate_surface_cohort(tmp_path / "data", file_format, participant_count=40)
    settings = FAST_SETTINGS | ({"prepare.mesh": write_meshes(tmp_path)} if has_mesh else {})
    run = gv.run(cohort, tmp_path / "run", "age", settings=settings, device="cpu")
    is_drawn = file_format != "dscalar"
    peak = run.table("peaks").query("map == 'age_mean'").iloc[0]
    assert peak["sign"] == "negative"
    if is_drawn:
        assert np.linalg.norm(peak[["x", "y", "z"]].to_numpy(float) - EFFECT_MM) < 35
        assert peak["size_mm2"] > 0
        assert gv.plot.along(run, "age").axes
    else:
        assert peak["structure"] == "cortex_left"
        assert pd.isna(peak["x"])
        with pytest.raises(CohortError, match=r"prepare\.mesh"):
            gv.plot.difference(run, "age")
    page = run.report.read_text()
    assert ("set prepare.mesh" in page) != is_drawn
    assert ('alt="The mask"' in page) == ("<img" in (run.path / "qc.html").read_text()) == is_drawn
    paths = gv.contrast(run, "age", tmp_path / "contrast", device="cpu")
    assert [path.name for path in paths] == [f"age_mean{suffix}" for suffix in suffixes]
    assert all(path.exists() for path in paths)
    assert (tmp_path / "contrast/age_mean.png").exists() == is_drawn
    assert_valid_in_browser(run.report)


def test_peaks_of_an_earlier_release_are_listed_without_p_values(finished_run, tmp_path):
    run = gv.Run(shutil.copytree(finished_run.path, tmp_path / "run"), "cpu")
    peaks = run.table("peaks").query("peak == 1")
    peaks = peaks.drop(columns=["peak", "p_corrected", "cluster_size"])
    peaks.to_csv(run.path / "peaks.tsv", sep="\t", index=False)
    section = build_map_section(run, lambda *arguments: "")
    assert section["maps"][0]["peaks"]["header"][:3] == ["cluster", "mm³", "x"]
    assert "p (FWE)" not in render_template("maps.html.jinja", map_section=section)
