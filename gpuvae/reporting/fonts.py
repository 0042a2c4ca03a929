"""A Latin subset of matplotlib's default font, which makes PDF figures much faster to save.

Matplotlib parses a whole TrueType font each time that it embeds a subset in a PDF. For DejaVu Sans,
that takes longer than drawing the figure.
"""

import atexit
import functools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from fontTools import subset
from matplotlib import font_manager, rcParams

_DEFAULT_FAMILY = "DejaVu Sans"
_SUBSET_FAMILY = "DejaVu Sans Latin"
_CODE_POINTS = (*range(0x20, 0x7F), *range(0xA0, 0x100), 0x2212, 0x2264, 0x2265)


@functools.cache
def _register_subset_font(font_path: str) -> None:
    """Write a subset of the font at `font_path` to a temporary file, as `_SUBSET_FAMILY`."""
    options = subset.Options(glyph_names=True, notdef_outline=True, name_IDs=["*"])
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    options.legacy_kern = True
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=_CODE_POINTS)
    directory = tempfile.mkdtemp(prefix="gpuvae-font-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    subset_path = str(Path(directory) / "subset.ttf")
    with subset.load_font(font_path, options) as font:
        subsetter.subset(font)
        font.save(subset_path)
    entries = font_manager.fontManager.ttflist
    entries += [  # the bold and oblique faces stay whole
        replace(
            entry,
            name=_SUBSET_FAMILY,
            fname=subset_path if Path(entry.fname).name == Path(font_path).name else entry.fname,
        )
        for entry in entries
        if entry.name == _DEFAULT_FAMILY
    ]


def get_font_families() -> list[str]:
    """Return `font.family` for figures: the subset and then the whole font, or the user's own."""
    families: list[str] = rcParams["font.family"]
    if families != ["sans-serif"] or rcParams["font.sans-serif"][0] != _DEFAULT_FAMILY:
        return families
    try:
        _register_subset_font(str(font_manager.findfont(_DEFAULT_FAMILY).path))
    except OSError:  # no temporary directory is writable
        return families
    return [_SUBSET_FAMILY, _DEFAULT_FAMILY]
