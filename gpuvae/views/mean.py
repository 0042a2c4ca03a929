"""The mean view: a scan's mean image, or a 3D scan."""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from gpuvae.config.components import VIEW_TRAITS
from gpuvae.config.recipe import MAX_MODALITIES
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.basic import IdentityExtractor
from gpuvae.feature_extractors.mirrored import MirrorExtractor
from gpuvae.indexing import mirror_voxel_coordinates
from gpuvae.loaders.batches import Batch
from gpuvae.store.intensity_types import UNNORMALIZED_INTENSITY_TYPES
from gpuvae.store.space import Space, SurfaceSpace
from gpuvae.views.base import Decode, Measure, View, ViewSpec

_MIN_SCALE = 1e-30
_VOXEL_VARIANCE_WEIGHT = 0.8  # the rest is the mean over voxels, so low variances are not amplified


@functools.lru_cache(maxsize=MAX_MODALITIES)  # reused by every fold and baseline
def _build_augmentation_columns(space: Space, is_sparse: bool) -> np.ndarray:
    """Return the source column of each voxel (n_variants, n_voxels) for each flip and shift.

    Shifts are of one voxel. Variant 0 is the identity, and variant 1 is the left-right mirror image
    about the mask's centre. A voxel whose source is outside the mask keeps its value. A surface has
    no shifts, and no mirror image unless its hemispheres correspond.
    """
    if isinstance(space, SurfaceSpace):
        identity, mirror = np.arange(space.n_voxels), space.mirror_columns
        return np.array([identity] if mirror is None else [identity, mirror], np.int32)
    voxels = np.argwhere(space.mask)
    # Lesions are often unilateral, so the centre of their mask is not the midline.
    mirrored = mirror_voxel_coordinates(space.mask, about_grid_centre=is_sparse)
    tables = []
    for shift, coordinates in itertools.product(
        itertools.product((0, 1, -1), repeat=3), (voxels, mirrored)
    ):
        source = space.column_indices.take(
            np.ravel_multi_index((coordinates + shift).T, space.mask.shape, "clip")
        )
        tables.append(np.where(source < 0, np.arange(len(voxels)), source).astype(np.int32))
    return np.stack(tables)


def get_mirror_columns(space: Space, intensity_type: str) -> np.ndarray | None:
    """Return the column of each voxel's left-right mirror image (n_voxels,).

    It is None on a surface whose hemispheres do not correspond. `intensity_type` is the value of
    `prepare.values`.
    """
    variants = _build_augmentation_columns(space, intensity_type == "sparse")
    return np.asarray(variants[1]) if len(variants) > 1 else None


class MeanView(View):
    """Mean images, divided by any global scanner scale and then standardised voxelwise."""

    variants: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, space: Space, intensity_type: str) -> None:
        super().__init__()
        self._skips_global_scaling = intensity_type in UNNORMALIZED_INTENSITY_TYPES
        variants = torch.from_numpy(_build_augmentation_columns(space, intensity_type == "sparse"))
        self.register_buffer("variants", variants, persistent=False)
        self.register_buffer("centre", torch.zeros(space.n_voxels))
        self.register_buffer("scale", torch.ones(space.n_voxels))
        self.is_mirrored = len(variants) > 1
        self.n_variants = len(variants) if self.is_mirrored else 0

    def _compute_gains(self, means: Tensor) -> Tensor:
        """Return the factors (batch, 1) that make each row's mean absolute value 1.

        They are 1 if the intensity type is unnormalised.
        """
        if self._skips_global_scaling:
            return means.new_ones(len(means), 1)
        levels: Tensor = torch.linalg.vector_norm(means, 1, dim=1, keepdim=True) / means.shape[1]
        return 1 / levels.clamp(min=_MIN_SCALE)

    def fit(self, batches: Iterable[Batch]) -> None:
        total = torch.zeros_like(self.centre, dtype=torch.float64)
        sum_of_squares = torch.zeros_like(total)
        row_count = 0
        for batch in batches:
            rows = batch[0] * self._compute_gains(batch[0])
            # Deviations from the first batch's mean are small enough to be summed in float32.
            if not row_count:
                self.centre.copy_(rows.mean(dim=0))
            total += rows.sub_(self.centre).sum(0)
            sum_of_squares += rows.square_().sum(0)
            row_count += len(rows)
        variance = (sum_of_squares / row_count - (total / row_count).square()).clamp(min=0)
        self.centre += total / row_count
        mean_square = (variance + self.centre.double().square()).mean()
        variance = (
            _VOXEL_VARIANCE_WEIGHT * variance + (1 - _VOXEL_VARIANCE_WEIGHT) * variance.mean()
        )
        self.scale.copy_(torch.where(variance > 1e-12 * mean_square, variance.sqrt(), 1))

    def forward(self, batch: Batch, variant: Tensor | None = None) -> Tensor:
        rows = batch[0] if variant is None else batch[0].gather(1, self.variants[variant].long())
        return (rows * self._compute_gains(batch[0])).sub_(self.centre).div_(self.scale)

    def forward_mirrored(self, batch: Batch) -> Tensor:
        """Return the rows of the left-right mirror images of `batch`."""
        columns = self.variants[1].long().expand_as(batch[0])
        return self.forward([batch[0].gather(1, columns)])

    def get_input_transforms(self) -> list[Callable[[Batch], Tensor]]:
        return [self, self.forward_mirrored] if self.is_mirrored else [self]

    def denormalize_rows(self, rows: Tensor) -> Tensor:
        return rows * self.scale + self.centre


def _decode_mean_images(latents: ViewLatents, decode: Decode) -> Tensor:
    """Return each scan's decoded mean image (n_scans, n_voxels)."""
    return decode(torch.from_dlpack(IdentityExtractor({})(latents)[""]))


MEAN = ViewSpec(
    traits=VIEW_TRAITS["mean"],
    columns=("means",),
    build_view=lambda space, recipe, modality: MeanView(
        space, recipe.prepare.get_intensity_type(modality)
    ),
    feature_extractors={
        "summary": MirrorExtractor,
        "time_mean": IdentityExtractor,
        "steps": IdentityExtractor,
    },
    measures=(Measure("mean", "", _decode_mean_images, is_mean_image=True),),
    unit="",
    to_scan_units=lambda rows, store, scan_index: rows * store.compute_global_scales([scan_index]),
)
