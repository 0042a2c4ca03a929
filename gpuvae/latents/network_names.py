"""Name spatial networks by their peaks, or by their regions in an atlas or a parcellation."""

from pathlib import Path

import numpy as np
import pandas as pd

from gpuvae.latents.atlas import get_region_names
from gpuvae.store.space import Space

_MEMBER_FRACTION = 0.3  # of a map's peak, from which an element belongs to the network
_NAMING_REGION_COUNT = 2
_LISTED_REGION_COUNT = 8
_MIN_REGION_FRACTION = 0.2  # of the weight of a network's main region


def threshold_maps(maps: np.ndarray) -> np.ndarray:
    """Return `maps` (n_networks, n_voxels), with zero outside each network."""
    return maps * (np.abs(maps) >= _MEMBER_FRACTION * maps.max(axis=1, keepdims=True))


def _rank_regions(thresholded_map: np.ndarray, region_names: np.ndarray) -> list[str]:
    """Return the regions that hold most of a network's positive weight, the largest first."""
    weights = pd.Series(np.square(thresholded_map.clip(0))).groupby(region_names).sum()
    weights = weights[weights > _MIN_REGION_FRACTION * weights.max()]
    names = weights.nlargest(_LISTED_REGION_COUNT).index
    return [f"region {name}" if name.isdecimal() else name for name in names]


def _format_peak(peak: pd.Series) -> str:
    """Return a row of `Space.locate_columns` as text, such as `cortex left (-42, 18, 6)`."""
    peak = peak.dropna()
    words = [peak["structure"].replace("_", " ")] if "structure" in peak else []
    if "x" in peak:
        words.append(f"({', '.join(str(round(peak[axis])) for axis in 'xyz')})")
    elif "vertex" in peak:
        words.append(f"vertex {peak['vertex']}")
    return " ".join(words)


def build_network_table(maps: np.ndarray, space: Space, atlas: str) -> pd.DataFrame:
    """Return networks.tsv: the number, name, peak, size and regions of each of `maps`.

    Args:
        maps: (n_networks, n_voxels), with positive peaks.
        space: The space of their columns. Its parcels, if it has any, serve as regions.
        atlas: The path of a label image that names the regions, or "".
    """
    thresholded = threshold_maps(maps)
    peaks = space.locate_columns(maps.argmax(axis=1))
    region_names = None
    if atlas:
        region_names = get_region_names(Path(atlas), space)
    elif "parcel" in peaks:
        region_names = space.locate_columns(np.arange(space.n_voxels))["parcel"].to_numpy()
    regions = [
        [] if region_names is None else _rank_regions(row, region_names) for row in thresholded
    ]
    names = [
        " + ".join(ranked[:_NAMING_REGION_COUNT]) or _format_peak(peak)
        for ranked, (_, peak) in zip(regions, peaks.iterrows(), strict=True)
    ]
    identifiers = pd.DataFrame({"network": np.arange(1, len(maps) + 1), "name": names})
    return identifiers.join(peaks).assign(
        size=np.count_nonzero(thresholded, axis=1),
        variance=np.square(maps).mean(axis=1),
        regions=pd.Series(["; ".join(ranked) or None for ranked in regions]),
    )
