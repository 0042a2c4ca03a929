"""The texture view: a 3D scan without voxelwise standardisation, for a VAE of small patches."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gpuvae.config.components import VIEW_TRAITS
from gpuvae.feature_extractors.basic import IdentityExtractor
from gpuvae.feature_extractors.mirrored import MirrorExtractor
from gpuvae.loaders.batches import Batch
from gpuvae.networks.mixture import MixtureVAE
from gpuvae.store.space import Space
from gpuvae.views.base import ViewSpec
from gpuvae.views.mean import MEAN, MeanView


class TextureView(MeanView):
    """Mean images with one scale for all voxels, so that patterns are position-invariant."""

    def __init__(self, space: Space, intensity_type: str) -> None:
        super().__init__(space, intensity_type)
        self.n_variants = 0  # patches are sampled at every position, in both hemispheres

    def forward(self, batch: Batch, variant: Tensor | None = None) -> Tensor:
        return batch[0] * (self._compute_gains(batch[0]) / self.scale[0])

    def fit(self, batches: Iterable[Batch]) -> None:
        sum_of_squares, nonzero_count = torch.zeros(
            2, device=self.scale.device, dtype=torch.float64
        )
        for batch in batches:
            rows = batch[0] * self._compute_gains(batch[0])
            sum_of_squares += rows.square().sum()
            nonzero_count += rows.count_nonzero()
        self.scale.copy_(
            torch.where(sum_of_squares > 0, (sum_of_squares / nonzero_count).sqrt(), 1)
        )


TEXTURE: ViewSpec = ViewSpec(
    traits=VIEW_TRAITS["texture"],
    columns=("means",),
    build_view=lambda space, recipe, modality: TextureView(
        space, recipe.prepare.get_intensity_type(modality)
    ),
    feature_extractors={
        "summary": MirrorExtractor,
        "time_mean": IdentityExtractor,
        "steps": IdentityExtractor,
    },
    measures=(),
    unit="",
    to_scan_units=MEAN.to_scan_units,
    build_custom_vae=MixtureVAE,
)
