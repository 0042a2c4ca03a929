"""Build an offline viewer of a volume's maps, for the macro `map_viewer` in `maps.html.jinja`.

The slices are drawn by brainsprite, the script of nilearn's `view_img`. That function embeds the
scripts and the background again for each map, and infers values from colours. Here one background
serves every map, and `map_viewer.js` reports the values themselves.
"""

import base64
import functools
import hashlib
import math
import zlib
from collections.abc import Sequence
from importlib.resources import files
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from gpuvae.reporting.brain_renderer import BrainRenderer, MapPanel
from gpuvae.store.space import VolumeSpace

_TARGET_PIXEL_COUNT = 110  # along the brain's longest axis
_MAX_PIXEL_COUNT = 256
_MAX_MAP_BYTES = 4_000_000  # of a page; only grids finer than 2 mm reach it
_MIN_VALUE_LEVELS = 100  # a map's largest absolute value has 3 significant digits


@functools.cache
def read_viewer_script() -> str:
    """Return nilearn's brainsprite, followed by the script that drives it."""
    paths = files("nilearn") / "_assets/js/brainsprite.min.js", files(__package__) / "map_viewer.js"
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def compute_script_hash() -> str:
    """Return the source that lets a Content-Security-Policy run the viewer's script alone."""
    digest = hashlib.sha256(read_viewer_script().encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"


def _compress_array(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), 3)).decode()


def _encode_sprite(background: np.ndarray) -> str:
    """Return the sagittal slices of `background` as a base64 JPEG, tiled as brainsprite expects."""
    x_count, y_count, z_count = background.shape
    column_count = math.ceil(math.sqrt(x_count))
    row_count = math.ceil(x_count / column_count)
    tiles = np.zeros((row_count * column_count, z_count, y_count), np.uint8)
    tiles[:x_count] = 255 * background.transpose(0, 2, 1)[:, ::-1]
    sprite = tiles.reshape(row_count, column_count, z_count, y_count).swapaxes(1, 2)
    buffer = BytesIO()
    Image.fromarray(sprite.reshape(row_count * z_count, -1)).save(buffer, "JPEG", quality=60)
    return base64.b64encode(buffer.getvalue()).decode()


def _encode_map(panel: MapPanel, columns: np.ndarray, peak_voxel: np.ndarray) -> dict[str, Any]:
    """Return what the script needs of `panel`, with its values at `columns` in that order.

    A value is an int16 times 10 ** `exponent`. Its lowest bit says whether it is painted.
    """
    is_shown = panel.is_shown[columns]
    values = np.where(is_shown, panel.values[columns], 0).astype(float)
    exponent = math.floor(math.log10((np.abs(values).max() or 1) / _MIN_VALUE_LEVELS))
    codes = (2 * np.rint(values / 10.0**exponent) + is_shown).astype("<i2")
    scale = panel.colour_scale
    colours = scale.cmap(np.arange(scale.cmap.N), bytes=True)
    return {
        "title": panel.title,
        "unit": panel.unit,
        "exponent": exponent,
        "codes": _compress_array(codes.view(np.uint8).reshape(-1, 2).T),  # low bytes, then high
        "limits": [float(limit) for limit in scale.get_clim()],
        "colours": _compress_array(colours),
        "peak": peak_voxel.tolist(),
    }


def build_viewer(
    renderer: BrainRenderer, panels: Sequence[MapPanel], zero_label: str = "below the threshold"
) -> dict[str, Any] | None:
    """Return one viewer of all `panels`, or None if there are none or the space is a surface.

    It shows `zero_label` in place of the value of a voxel that is not painted.
    The page's Content-Security-Policy must allow `script-src '{script_hash}'`.
    """
    slicer = renderer.slicer
    if not panels or slicer is None or not isinstance(renderer.space, VolumeSpace):
        return None
    voxel_mm, extent_mm = slicer.grid.voxel_mm.min(), slicer.extents_mm.max()
    pixel_mm = voxel_mm / max(1, round(_TARGET_PIXEL_COUNT * voxel_mm / extent_mm))
    positions = slicer.get_pixel_positions(max(pixel_mm, extent_mm / _MAX_PIXEL_COUNT))
    is_in_mask = slicer.columns >= 0
    columns = slicer.columns[is_in_mask]
    maps = [_encode_map(p, columns, slicer.find_peak_voxel(p.peak_map)) for p in panels]
    total_sizes = np.cumsum([len(encoded["codes"]) for encoded in maps])
    map_count = max(1, int((total_sizes <= _MAX_MAP_BYTES).sum()))
    data = {
        "shape": list(slicer.grid.shape),
        "affine": slicer.grid.affine.tolist(),
        "mask": _compress_array(is_in_mask),
        "pixelVoxels": [np.rint(axis).astype(int).tolist() for axis in positions],
        "background": _encode_sprite(slicer.sample(positions)[1]),
        "zeroLabel": zero_label,
        "maps": maps[:map_count],
    }
    return {
        "data": data,
        "omitted_count": len(maps) - map_count,
        "script": read_viewer_script(),
        "script_hash": compute_script_hash(),
    }
