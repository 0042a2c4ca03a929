"""Maps are drawn at the right position, on the right side, and over the right background."""

import re
from dataclasses import replace
from io import BytesIO

import nibabel as nib
import numpy as np
import pytest
from matplotlib.figure import Figure
from nibabel import cifti2
from nibabel.processing import resample_from_to
from nilearn import datasets, plotting
from PIL import Image
from scipy.spatial.transform import Rotation

from gpuvae.cohort.surface_grid import SurfaceGrid, build_cortex_axis
from gpuvae.errors import CohortError
from gpuvae.reporting.anatomy import find_mni_evidence, load_template
from gpuvae.reporting.brain_renderer import BrainRenderer, MapPanel
from gpuvae.reporting.map_viewer import build_viewer
from gpuvae.reporting.mosaics import MOSAIC_WIDTH
from gpuvae.reporting.style import create_panels, render_png, use_report_style
from gpuvae.store.grid import Grid
from gpuvae.store.space import SurfaceSpace, VolumeSpace
from gpuvae.store.space.meshes import load_fsaverage_mesh

SPM_GRID = Grid((53, 63, 52), nib.affines.from_matvec(3 * np.eye(3), (-78, -112, -70)))
PLAIN_NAMES = ["sub-01_T1w.nii.gz"]


@pytest.fixture(scope="module")
def template():
    return datasets.load_mni152_template(resolution=1)


@pytest.fixture(scope="module")
def brain(template):
    """Return the template's space on SPM's grid, and its row."""
    values = resample_from_to(template, (SPM_GRID.shape, SPM_GRID.affine), order=1).get_fdata()
    return VolumeSpace(SPM_GRID, values > 0), values[values > 0]


def shift_space(space, shift_mm):
    affine = nib.affines.from_matvec(np.eye(3), shift_mm) @ space.grid.affine
    return replace(space, grid=Grid(space.grid.shape, affine))


def find_red_pixels(pixels):
    return pixels[..., 0].astype(int) - pixels[..., 2] > 40


def get_panel_contents(figure):
    """Return the pixels of a figure's first panel, and the x of each of its captions."""
    axes = figure.axes[0]
    captions = {" ".join(text.get_text().split()): text.get_position()[0] for text in axes.texts}
    return np.asarray(axes.images[0].get_array()), captions


@pytest.mark.parametrize("degrees", [0, 20])
def test_template_is_sampled_as_nibabel_resamples_it(template, degrees):
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    affine = nib.affines.from_matvec(rotation * [-7.3, 6.1, 8], (110.2, -140.4, -66.7))
    expected = resample_from_to(template, ((30, 40, 20), affine), order=1).get_fdata()
    actual = load_template().sample([np.arange(size) for size in expected.shape], affine)
    np.testing.assert_allclose(actual, expected / template.get_fdata().max(), atol=1e-5)


def test_template_is_used_only_where_the_anatomy_or_the_metadata_supports_it(brain):
    space, row = brain
    noise = np.random.default_rng(0).normal(100, 5, len(row))
    mni_names = ["sub-01_space-MNI152NLin6Asym_bold.nii.gz"]
    assert "matches" in find_mni_evidence(space, row, PLAIN_NAMES, True)
    assert not find_mni_evidence(shift_space(space, (0, 9, 0)), row, PLAIN_NAMES, True)
    assert not find_mni_evidence(space, noise, PLAIN_NAMES, True)
    assert "standard MNI grid" in find_mni_evidence(space, noise, PLAIN_NAMES, False)
    assert not find_mni_evidence(shift_space(space, (0, 9, 0)), noise, PLAIN_NAMES, False)
    assert "file names" in find_mni_evidence(space, noise, mni_names, True)
    assert not find_mni_evidence(shift_space(space, (0, 0, 40)), noise, mni_names, True)
    assert not find_mni_evidence(space, noise, ["sub-01_space-MNIInfant_bold.nii.gz"], True)


@pytest.mark.parametrize("mni_evidence", ["", "it is known"])
def test_slices_pass_through_the_peak_with_left_on_the_left(brain, mni_evidence):
    space, row = brain
    distances = np.linalg.norm(space.coordinates_mm - (-42, 20, 11), axis=1)
    renderer = BrainRenderer(space, row, mni_evidence)
    assert ("ICBM152" in renderer.description) == bool(mni_evidence)
    pixels, captions = get_panel_contents(renderer.plot([MapPanel((7 - distances).clip(0))]))
    red_x = np.flatnonzero(find_red_pixels(pixels).any(axis=0))
    pixel_mm = (180 + 5 * 145) / MOSAIC_WIDTH
    # The brain's centre is at x = 0 and y = -17.
    for caption, offset_mm in (
        ("P x = -42 mm A", 37),
        ("L y = 20 mm R", -42),
        ("L z = 11 mm R", -42),
    ):
        offsets = red_x - captions[caption]
        actual_mm = offsets[np.abs(offsets) < 80].mean() * pixel_mm
        assert actual_mm == pytest.approx(offset_mm, abs=4)


def test_panels_tolerate_blank_constant_and_missing_values(brain):
    space, row = brain
    rows = (0 * row, 0 * row + 1, np.where(row > 0.5, np.nan, row), row * np.nan)
    panels = [MapPanel(values, style=style) for values in rows for style in ("signed", "grey")]
    assert render_png(BrainRenderer(space, 0 * row).plot(panels))


@pytest.mark.parametrize(
    ("hemisphere", "view", "centre_mm"),
    [
        ("left", "lateral", (-45, 30, 20)),
        ("left", "medial", (-5, -60, 35)),
        ("right", "lateral", (55, -45, -10)),
        ("right", "medial", (5, 40, 20)),
    ],
)
def test_surface_views_match_nilearn(hemisphere, view, centre_mm):
    def locate_red_patch(pixels):
        brain_pixels = np.argwhere(pixels[..., :3].min(axis=2) < 250)
        centre = np.argwhere(find_red_pixels(pixels)).mean(axis=0)
        return (centre - brain_pixels.min(axis=0)) / np.ptp(brain_pixels, axis=0)

    grid = SurfaceGrid(build_cortex_axis(2562), ".mgh", "fsaverage")
    space = SurfaceSpace(grid, np.ones(grid.shape, bool))
    values = 1.0 * (np.linalg.norm(space.coordinates_mm - centre_mm, axis=1) < 12)
    mesh = space.display_meshes[hemisphere]
    figure = Figure(figsize=(4, 4))
    plotting.plot_surf(
        (mesh.coordinates, mesh.faces),
        values[space.vertex_columns[hemisphere]],
        hemi=hemisphere,
        view=view,
        threshold=0.5,
        cmap="Reds",
        vmin=0,
        vmax=1.5,
        colorbar=False,
        axes=figure.add_subplot(projection="3d", proj_type="ortho"),
    )
    expected = locate_red_patch(np.asarray(Image.open(BytesIO(render_png(figure)))))
    pixels, captions = get_panel_contents(BrainRenderer(space).plot([MapPanel(values)]))
    left = max(round(captions[f"{hemisphere} {view}"]) - MOSAIC_WIDTH // 8, 0)
    actual = locate_red_patch(pixels[:, left : left + MOSAIC_WIDTH // 4 - 1])
    np.testing.assert_allclose(actual, expected, atol=0.03)


def test_cifti_needs_a_mesh_and_has_its_subcortex_in_slices():
    affine = nib.affines.from_matvec(np.diag([-2, 2, 2]), (90, -126, -72))  # LAS, as in HCP's files
    is_subcortical = np.zeros((91, 109, 91), bool)
    is_subcortical[30:60, 50:60, 35:45] = True
    voxels = cifti2.BrainModelAxis.from_mask(is_subcortical, "thalamus_left", affine)
    grid = SurfaceGrid(build_cortex_axis(642) + voxels, template="fsLR")
    space = SurfaceSpace(grid, np.ones(grid.shape, bool))
    panel = MapPanel(1.0 * (space.coordinates_mm == (-20, -16, 8)).all(axis=1))
    assert not BrainRenderer(space).can_draw
    with pytest.raises(CohortError, match=r"prepare\.mesh"):
        BrainRenderer(space).plot([panel])
    meshes = {name: load_fsaverage_mesh(name, 642) for name in ("left", "right")}
    renderer = BrainRenderer(replace(space, custom_meshes=meshes))
    pixels, captions = get_panel_contents(renderer.plot([panel]))
    assert "right medial" in captions
    offsets = np.flatnonzero(find_red_pixels(pixels).any(axis=0)) - captions["L y = -16 mm R"]
    assert -30 < offsets[np.abs(offsets) < 80].mean() < -15


def test_pdf_embeds_truetype_text_in_any_alphabet():
    with use_report_style():
        figure, (axes,) = create_panels(1, 2)
        axes.set(title="Возраст ≤ 5", xlabel="age")
        axes.set_ylabel("bold", fontweight="bold")
    buffer = BytesIO()
    figure.savefig(buffer, format="pdf")  # a missing glyph would warn
    fonts = set(re.findall(rb"/BaseFont /\w+\+([\w-]+)", buffer.getvalue()))
    assert fonts == {b"DejaVuSans", b"DejaVuSans-Bold"}
    assert b"/FontFile2" in buffer.getvalue()


@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 8, 1), (1, 30, 3), (300, 4, 4), (6, 7, 40)])
@pytest.mark.parametrize("voxel_mm", [(0.1, 0.1, 0.1), (1, 1, 7), (25, 25, 25)])
def test_unusual_grids_are_drawn(shape, voxel_mm):
    rotation = Rotation.from_euler("x", 15, degrees=True).as_matrix()
    grid = Grid(shape, nib.affines.from_matvec(rotation * voxel_mm))
    space = VolumeSpace(grid, np.ones(shape, bool))
    row = np.random.default_rng(0).uniform(1, 2, space.n_voxels)
    renderer = BrainRenderer(space, row, find_mni_evidence(space, row, PLAIN_NAMES, False))
    assert "mean image" in renderer.description
    assert (renderer.build_mosaic(row).columns >= 0).any()
    assert build_viewer(renderer, [MapPanel(row)])


def test_viewer_omits_maps_beyond_its_size_limit(brain, monkeypatch):
    monkeypatch.setattr("gpuvae.reporting.map_viewer._MAX_MAP_BYTES", 1)
    space, row = brain
    viewer = build_viewer(BrainRenderer(space), [MapPanel(row)] * 3)
    assert (len(viewer["data"]["maps"]), viewer["omitted_count"]) == (1, 2)
