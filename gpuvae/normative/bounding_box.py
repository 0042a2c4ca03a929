"""Convert masked voxel rows to flattened volumes, for smoothing and neighbourhood lookups."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from gpuvae.indexing import mirror_voxel_coordinates

_MIN_MASK_WEIGHT = 0.05  # lower bound on the fraction of a kernel's weight inside the mask


class BoundingBox:
    """A mask's bounding box, with a margin of one voxel.

    Rows are (n, n_voxels), and volumes are flattened to (n, n_box_voxels).
    """

    amplitude_range = (0.3, 3.0)  # of training perturbations, in standard deviations
    context_descriptions = ("its neighbours", "its surroundings at four scales", "its mirror image")

    def __init__(self, mask: np.ndarray, device: torch.device) -> None:
        voxels = np.argwhere(mask)
        cropped_mask = np.pad(mask[tuple(map(slice, voxels.min(0), voxels.max(0) + 1))], 1)
        voxels = np.argwhere(cropped_mask)
        mirrored = mirror_voxel_coordinates(cropped_mask)
        mirror_indices = np.asarray(np.ravel_multi_index(mirrored.T, cropped_mask.shape, "clip"))
        steps = np.indices((3, 3, 3)).reshape(3, -1).T - 1
        offsets = np.dot(steps, cropped_mask.strides)
        centred = voxels / cropped_mask.shape - 0.5
        centred[:, 0] = np.abs(centred[:, 0])

        def to_device(array: np.ndarray) -> Tensor:
            return torch.tensor(array, device=device)

        self.shape = cropped_mask.shape
        self.device = device
        self.flat_mask = to_device(cropped_mask.reshape(1, -1)).float()
        self.voxel_indices = to_device(np.flatnonzero(cropped_mask))  # flat, of each mask voxel
        self.mirror_indices = to_device(mirror_indices)
        self.neighbour_offsets = to_device(offsets)  # 3 x 3 x 3, including the centre
        self.coordinates = to_device(centred).float()  # symmetric about the midline
        self._get_blur_matrices = functools.cache(self._build_blur_matrices)
        self._get_mask_weights = functools.cache(lambda sigma: self.blur(self.flat_mask, sigma))

    def _build_blur_matrices(self, sigma: float) -> list[Tensor]:
        """Return the 1D Gaussian filter of each axis as a matrix."""
        matrices = (
            gaussian_filter1d(np.eye(n), sigma, axis=0, mode="constant") for n in self.shape
        )
        return [
            torch.tensor(matrix, dtype=torch.float32, device=self.device) for matrix in matrices
        ]

    def to_volumes(self, rows: Tensor) -> Tensor:
        """Scatter masked `rows` into flattened volumes that are zero outside the mask."""
        return rows.new_zeros(len(rows), self.flat_mask.numel()).index_copy_(
            1, self.voxel_indices, rows
        )

    def blur(self, volumes: Tensor, sigma: float) -> Tensor:
        """Apply a Gaussian filter to flattened `volumes`. `sigma` is in voxels."""
        x_matrix, y_matrix, z_matrix = self._get_blur_matrices(sigma)
        x, y, z = self.shape
        blurred = x_matrix @ volumes.view(-1, x, y * z)
        blurred = y_matrix @ blurred.view(-1, y, z)
        return (blurred.view(-1, z) @ z_matrix).view(len(volumes), -1)

    def blur_within_mask(self, volumes: Tensor, sigma: float) -> Tensor:
        """Blur `volumes`, normalising by the kernel's weight inside the mask."""
        return self.blur(volumes, sigma) / self._get_mask_weights(sigma).clamp(min=_MIN_MASK_WEIGHT)

    def smooth_rows(self, rows: Tensor, sigma: float) -> Tensor:
        """Smooth `rows` (n, n_voxels) within the mask, with a Gaussian of `sigma` voxels."""
        return self.blur_within_mask(self.to_volumes(rows), sigma).index_select(
            1, self.voxel_indices
        )

    def draw_smooth_noise(self, sigma: float, generator: torch.Generator) -> Tensor:
        """Return Gaussian noise (n_voxels,) with unit variance that is smoothed by `sigma`."""
        noise = torch.empty_like(self.flat_mask).normal_(generator=generator)
        field = self.blur(noise, sigma)[0, self.voxel_indices]
        return field / field.square().mean().sqrt()

    def smooth_perturbations(
        self, rows: Tensor, plain_z: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """Return `rows` unchanged: a lesion in a volume can have a sharp edge."""
        return rows

    def compute_position_features(self) -> Tensor:
        """Return (4, n_voxels): each voxel's depth inside the mask, and its coordinates."""
        depth = self.blur(self.flat_mask, 1.5).index_select(1, self.voxel_indices)
        return torch.cat([depth, self.coordinates.T])

    def extract_features(
        self, images: Tensor, z: Tensor, weighted: Tensor, columns: Tensor, sigmas: Sequence[float]
    ) -> list[Tensor]:
        """Return features (n_images, n_columns) of the voxels `columns`.

        Args:
            images: (n_images, n_voxels). Each voxel's 3 x 3 x 3 patch gives five features.
            z: Their standardised residuals, which are read at each voxel and its mirror image.
            weighted: Their weighted residuals, which are smoothed and then read likewise.
            columns: (n_columns,).
            sigmas: Of each smoothing.
        """
        voxel_indices = self.voxel_indices[columns]
        bilateral_indices = (voxel_indices, self.mirror_indices[columns])
        volumes = self.to_volumes(weighted)
        fields = [self.to_volumes(z), *(self.blur_within_mask(volumes, sigma) for sigma in sigmas)]
        features = [
            field.index_select(1, indices) for field in fields for indices in bilateral_indices
        ]
        neighbour_indices = (self.neighbour_offsets[:, None] + voxel_indices).flatten()
        patches = (
            self.to_volumes(images)
            .index_select(1, neighbour_indices)
            .view(len(images), -1, len(voxel_indices))
        )
        patch_mean = patches.mean(dim=1)
        patches -= patch_mean[:, None]
        centre_value = patches[:, len(self.neighbour_offsets) // 2]
        patch_std = patches.square().mean(dim=1).sqrt()
        extremes = patches.amax(dim=1), patches.amin(dim=1)
        return [*features, patch_mean, centre_value, *extremes, patch_std]
