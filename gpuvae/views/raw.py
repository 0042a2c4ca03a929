"""The thesis's view: each frame, with the scan rescaled to [0, 1] and low values set to zero."""

import numpy as np
import torch
from torch import Tensor

from gpuvae.config.components import VIEW_TRAITS
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.basic import TimeMeanExtractor, TimeStepsExtractor, average_over_time
from gpuvae.loaders.batches import Batch
from gpuvae.store.store import Store
from gpuvae.views.base import Decode, Measure, View, ViewSpec


class RawView(View):
    """Frames rescaled to [0, 1] by their scan's range, with values below `threshold` set to 0."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, batch: Batch, variant: Tensor | None = None) -> Tensor:
        frames, mean, std, ranges, _ = batch
        low, high = ranges.chunk(2, dim=1)
        rows = (mean - low + std * frames) / (high - low).clamp(min=1e-30)
        return rows * (rows >= self.threshold)


def _compute_mean_latents(latents: ViewLatents) -> Tensor:
    """Return each scan's latents averaged over time (n_scans, latent_dim)."""
    return torch.from_dlpack(average_over_time(latents.rows, latents.spans))


def _decode_mean_latents(latents: ViewLatents, decode: Decode) -> Tensor:
    return decode(_compute_mean_latents(latents))


def _to_scan_units(frames: np.ndarray, store: Store, scan_index: int) -> np.ndarray:
    """Convert `frames` from [0, 1] back to the scan's native intensities."""
    scan = store.scans[scan_index]
    return scan.low + frames * (scan.high - scan.low)


RAW = ViewSpec(
    traits=VIEW_TRAITS["raw"],
    columns=("frames", "means", "deviations", "ranges"),
    build_view=lambda space, recipe, modality: RawView(recipe.model.threshold),
    feature_extractors={
        "summary": TimeMeanExtractor,
        "time_mean": TimeMeanExtractor,
        "steps": TimeStepsExtractor,
        "series": TimeStepsExtractor,
    },
    measures=(Measure("raw", "rescaled intensity", _decode_mean_latents, _compute_mean_latents),),
    unit="rescaled intensity",
    to_scan_units=_to_scan_units,
)
