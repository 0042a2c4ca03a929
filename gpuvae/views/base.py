"""The base class and specification of views, and the voxelwise measures that they define."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Generator, Tensor, nn

from gpuvae.config.components import ViewTraits
from gpuvae.config.recipe import Recipe
from gpuvae.feature_extractors.base import FeatureExtractor, FeaturePurpose, ViewLatents
from gpuvae.feature_extractors.basic import IdentityExtractor, MagnitudeExtractor
from gpuvae.loaders.batches import Batch
from gpuvae.networks.base import VAE
from gpuvae.store.space import Space
from gpuvae.store.store import Store

Decode = Callable[[Tensor], Tensor]  # latents (n, latent_dim) to images (n, n_voxels)


class View(nn.Module):
    """Transform a batch into a VAE's input: float32 rows (batch, n_voxels)."""

    n_variants = 0  # number of augmentation variants
    is_mirrored = False  # whether each image's left-right mirror image is encoded too

    def fit(self, batches: Iterable[Batch]) -> None:
        """Fit the view's normalisation on the training participants' batches."""

    def forward(self, batch: Batch, variant: Tensor | None = None) -> Tensor:
        """Return the rows of `batch`. `variant` (batch,) selects each row's augmentation."""
        return batch[0].float()

    def get_input_transforms(self) -> list[Callable[[Batch], Tensor]]:
        """Return the batch-to-rows functions to encode: the view, then its mirror image if any."""
        return [self]

    def denormalize_rows(self, rows: Tensor) -> Tensor:
        """Undo the view's fitted normalisation of `rows` (batch, n_voxels)."""
        return rows


@dataclass(frozen=True)
class Measure:
    """A voxelwise quantity that is computed from latents and compared between participants."""

    name: str
    unit: str  # empty for the scans' native units
    compute_maps: Callable[[ViewLatents, Decode], Tensor]  # (n_scans, n_voxels)
    # If set, a group difference compares the decoded means of these latents, as in the thesis.
    compute_scan_latents: Callable[[ViewLatents], Tensor] | None = None
    is_mean_image: bool = False  # whether `compute_maps` reconstructs the store's mean images


@dataclass(frozen=True)
class ViewSpec:
    """The definition of a view: its store columns, transform, feature extractors and measures."""

    traits: ViewTraits
    columns: tuple[str, ...]  # the store's matrices, in batch order
    build_view: Callable[[Space, Recipe, int], View]  # (space, recipe, modality_index)
    feature_extractors: Mapping[FeaturePurpose, type[FeatureExtractor]]
    measures: tuple[Measure, ...]
    unit: str  # of decoded images; empty for the scans' native units
    to_scan_units: Callable[[np.ndarray, Store, int], np.ndarray]  # (rows, store, scan_index)
    is_signed: bool = False
    is_fitted: bool = True  # whether its `View.fit` depends on the training participants
    # Takes the mask and the generator of the initial weights, and overrides the recipe.
    build_custom_vae: Callable[[Tensor, Generator], VAE] | None = None

    @property
    def has_time(self) -> bool:
        return self.traits.has_time

    @property
    def modality_index(self) -> int:
        return self.traits.modality_index

    def get_feature_extractor(
        self, purpose: FeaturePurpose, is_mirrored: bool, is_local: bool = False
    ) -> type[FeatureExtractor] | None:
        """Return the extractor class for `purpose`, if any.

        Args:
            is_mirrored: Whether the mirror images were encoded too.
            is_local: Whether each latent describes one patch.
        """
        extractor = self.feature_extractors.get(purpose)
        if extractor and extractor.antisymmetric_blocks and not is_mirrored:
            return MagnitudeExtractor if is_local else IdentityExtractor
        return extractor
