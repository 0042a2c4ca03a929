"""Build a left-right symmetric template from a cohort's affinely aligned brains, without labels."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gpuvae.registration.nonlinear import (
    Stage,
    normalize_intensities,
    register_nonlinear,
    warp_volumes,
)

# A coarse registration sharpens the mean enough, at a fraction of the cost.
_TEMPLATE_STAGES = (Stage(2, 1.0, 0.5, 10), Stage(1, 0.7, 0.6, 2))
_MIN_MIRROR_CORRELATION = 0.8
# A voxel that is nonzero in fewer scans is set to 0, since it would show those individuals.
MIN_SCANS_PER_VOXEL = 5

type BatchMapper = Callable[[Callable[[Tensor], Tensor], Sequence[Tensor]], Iterable[Tensor]]


def _symmetrize_volume(volume: Tensor, twice_midline: int) -> Tensor:
    """Average `volume` (x, y, z) with its mirror image, unless the two are dissimilar.

    They are dissimilar if the volume is one hemisphere, or its midline is oblique.
    """
    indices = torch.arange(len(volume), device=volume.device)
    sources = twice_midline - indices
    mirrored = volume[torch.where((sources >= 0) & (sources < len(volume)), sources, indices)]
    correlation = torch.corrcoef(torch.stack([volume.flatten(), mirrored.flatten()]))[0, 1]
    return torch.where(correlation >= _MIN_MIRROR_CORRELATION, (volume + mirrored) / 2, volume)


@torch.no_grad()
def build_template(
    volumes: Tensor,
    twice_midline: int | None = None,
    batch_size: int = 1,
    map_batches: BatchMapper = map,
) -> Tensor:
    """Return the mean (x, y, z) of `volumes` after a coarse registration to their plain mean.

    Args:
        volumes: (n, x, y, z) float32, affinely aligned, with left to right along the first axis.
        twice_midline: Twice the index of the plane of symmetry. By default, the grid's centre.
        batch_size: The number of volumes that are registered together.
        map_batches: An ordered `map`, such as a thread pool's.
    """
    twice_midline = volumes.shape[1] - 1 if twice_midline is None else twice_midline
    batches = volumes.split(batch_size)
    support = torch.stack([batch.count_nonzero(dim=0) for batch in batches]).sum(dim=0) >= min(
        MIN_SCANS_PER_VOXEL, len(volumes)
    )

    def average_batches(transform: Callable[[Tensor], Tensor]) -> Tensor:
        total = torch.zeros_like(volumes[0])
        for batch in map_batches(transform, batches):
            total += batch.sum(dim=0)
        return _symmetrize_volume(total * support / len(volumes), twice_midline)

    mean = average_batches(lambda batch: normalize_intensities(batch, support.float()))

    def warp_batch(batch: Tensor) -> Tensor:
        displacement = register_nonlinear(batch, mean, _TEMPLATE_STAGES)
        return warp_volumes(normalize_intensities(batch, mean)[:, None], displacement)[:, 0]

    return average_batches(warp_batch)
