"""A VAE of local texture: each 3 x 3 x 3 patch is one of a few learned patterns, plus noise.

The latent at each position is categorical, with a uniform prior. The posterior is therefore exact:
a convolution followed by a softmax. Pattern frequencies are strongly nonlinear in voxel values.
"""

import functools
import math

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from gpuvae.indexing import sample_evenly
from gpuvae.loaders.dataset import RowStream
from gpuvae.networks.base import VAE, LossTerms, build_column_index

PATTERN_COUNT = 32
_PATCH_VOXELS = 27
_STRIDE = 2  # voxels between patches
_POOL_STRIDE = 2  # patches between the centres of the regions that posteriors are averaged over
_NEIGHBOUR_WEIGHT = 0.135  # of an adjacent region, as in a Gaussian of half a region
_PATCHES_PER_STEP = 256  # per volume; all positions share the patterns, so a sample suffices
_INITIAL_VOLUME_COUNT = 64
_MIN_MASK_FRACTION = 0.25  # of a region inside the mask, for the region to be kept
_MIN_VARIANCE = 1e-4
# Noise is larger in a patch's mean intensity, which coils and bias fields shift, than in its shape.
_LEVEL_WEIGHT = 0.5


def _whiten_patches(patches: Tensor) -> Tensor:
    """Downweight the mean of each patch (..., 27), so that its noise is isotropic."""
    return patches - (1 - _LEVEL_WEIGHT) * patches.mean(dim=-1, keepdim=True)


def _build_pooling_matrix(size: int) -> Tensor:
    """Return the matrix (n_regions, size) that averages over overlapping triangular windows."""
    centres = torch.arange(-(-size // _POOL_STRIDE)) * _POOL_STRIDE + (_POOL_STRIDE - 1) / 2
    weights = (1 - (torch.arange(size) - centres[:, None]).abs() / _POOL_STRIDE).clamp(min=0)
    return weights / weights.sum(dim=1, keepdim=True)


def _build_blending_matrix(size: int, neighbour_weight: Tensor) -> Tensor:
    """Return the matrix (size, size) that mixes each region with its two neighbours."""
    index = torch.arange(size, device=neighbour_weight.device)
    distances = (index[:, None] - index).abs()
    weights = (distances == 0) + neighbour_weight * (distances == 1)
    return weights / weights.sum(dim=1, keepdim=True)


def _multiply_along_axes(values: Tensor, matrices: list[Tensor]) -> Tensor:
    """Apply one matrix along each spatial axis of `values` (batch, x, y, z, channels)."""
    shape = list(values.shape)
    for axis, matrix in enumerate(matrices, start=1):
        values = matrix @ values.reshape(math.prod(shape[:axis]), shape[axis], -1)
        shape[axis] = len(matrix)
    return values.view(shape)


class MixtureVAE(VAE):
    """A Gaussian mixture of patches. Rows must have values of about 1, and 0 for background."""

    box: Tensor  # row columns over the mask's padded bounding box
    centres: Tensor
    offsets: Tensor
    regions: Tensor
    patch_columns: Tensor  # columns of `box` (n_patches, 27) for the patches that `encode` reads
    # The sparse matrix (n_regions, n_patches) that pools those patches, in CSR format.
    pooling_offsets: Tensor
    pooling_indices: Tensor
    pooling_weights: Tensor
    neighbour: Tensor  # blending weight of adjacent regions; the name is a saved weight key
    is_local = True
    default_step_count = 60
    learning_rate_scale = 15

    def __init__(self, mask: Tensor, generator: torch.Generator | None = None) -> None:
        super().__init__()
        voxels = mask.nonzero()
        cropped_mask = mask[tuple(map(slice, voxels.amin(0), voxels.amax(0) + 1))]
        # Columns are 1-based here, so that column 0 can be the background.
        box = F.pad(build_column_index(cropped_mask) + 1, [1] * 6)
        strides = torch.tensor(box.stride())
        self.register_buffer("box", box, persistent=False)
        self.register_buffer("centres", (box > 0).flatten().nonzero()[:, 0], persistent=False)
        offsets = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3) @ strides
        self.register_buffer("offsets", offsets, persistent=False)
        lattice = cropped_mask[::_STRIDE, ::_STRIDE, ::_STRIDE]
        for axis, size in enumerate(lattice.shape):
            self.register_buffer(f"pooling_{axis}", _build_pooling_matrix(size), persistent=False)
        self.register_buffer("neighbour", torch.tensor(_NEIGHBOUR_WEIGHT))
        mask_fractions = self._pool_regions(lattice[None, ..., None].float()).flatten()
        regions = (
            mask_fractions >= min(_MIN_MASK_FRACTION, float(mask_fractions.max()))
        ).nonzero()[:, 0]
        self.register_buffer("regions", regions, persistent=False)
        self._register_patch_tables()
        mean_intensities = 1.5 * torch.rand(PATTERN_COUNT, 1, generator=generator)
        shapes = 0.2 * torch.randn(PATTERN_COUNT, _PATCH_VOXELS, generator=generator)
        self.patterns = nn.Parameter(_whiten_patches(mean_intensities + shapes))
        self.log_variance = nn.Parameter(torch.tensor(math.log(0.2)))
        self.latent_dim = len(regions) * PATTERN_COUNT
        self.noise_dim = _PATCHES_PER_STEP
        self.values_per_frame = lattice.numel() * PATTERN_COUNT
        self.training_values_per_frame = max(len(voxels), _PATCHES_PER_STEP * PATTERN_COUNT)

    def _register_patch_tables(self) -> None:
        """Register the columns of the lattice's patches, and the sparse matrix that pools them.

        Patches outside the mask are always blank, so patch 0 represents all of them.
        """
        windows = self.box
        for axis in range(3):
            windows = windows.unfold(axis, 3, _STRIDE)
        columns = windows.reshape(-1, _PATCH_VOXELS)
        is_inside = columns.any(dim=1)
        patch_columns = F.pad(columns[is_inside], (0, 0, 1, 0))
        self.register_buffer("patch_columns", patch_columns, persistent=False)
        factors = [sparse.coo_array(matrix.numpy()) for matrix in self._pooling_matrices]
        entries = functools.reduce(functools.partial(sparse.kron, format="coo"), factors)
        patch_indices = (is_inside.cumsum(0) * is_inside).numpy()
        pooling = sparse.csr_array((entries.data, (entries.row, patch_indices[entries.col])))
        for name, tensor in (
            ("offsets", torch.tensor(pooling.indptr[:-1]).long()),
            ("indices", torch.tensor(pooling.indices).long()),
            ("weights", torch.tensor(pooling.data)),
        ):
            self.register_buffer(f"pooling_{name}", tensor, persistent=False)

    @property
    def _pooling_matrices(self) -> list[Tensor]:
        return [self.get_buffer(f"pooling_{axis}") for axis in range(3)]

    def _pool_regions(self, values: Tensor) -> Tensor:
        """Average `values` (batch, x, y, z, channels) over each region."""
        return _multiply_along_axes(values, self._pooling_matrices)

    @property
    def _variance(self) -> Tensor:
        return self.log_variance.exp() + _MIN_VARIANCE

    def _extract_patches(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Return whitened patches (batch, n, 27) centred on the columns `positions` (batch, n)."""
        indices = self.centres[positions][..., None] + self.offsets
        columns = self.box.flatten().index_select(0, indices.flatten()).view(len(rows), -1)
        values = rows.gather(1, (columns - 1).clamp(min=0)) * (columns > 0)
        return _whiten_patches(values.view_as(indices))

    def _compute_logits(self, patches: Tensor, kernels: Tensor) -> Tensor:
        """Return the posterior logits (..., n_patterns) of `patches` (..., 27).

        `kernels` holds the patterns, whitened again if `patches` are not whitened.
        """
        bias = -self.patterns.square().sum(dim=1) / (2 * self._variance)
        logits = (patches @ (kernels / self._variance).T).add_(bias)
        # Clamping the logits keeps slow subnormal numbers out of the probabilities.
        return logits.clamp_(min=logits.detach().amax(dim=-1, keepdim=True) - 30)

    @torch.no_grad()
    def initialize_weights(self, load_rows: RowStream, volume_indices: np.ndarray) -> None:
        """Initialise the patterns to randomly sampled patches of the training volumes."""
        generator = torch.Generator().manual_seed(int(self.patterns[0, 0] * 2**20) % 2**31)
        patch_batches = []
        for rows in load_rows(
            sample_evenly(volume_indices, _INITIAL_VOLUME_COUNT), _INITIAL_VOLUME_COUNT
        ):
            positions = torch.randint(
                rows.shape[1], (len(rows), _PATCHES_PER_STEP), generator=generator
            )
            patches = self._extract_patches(rows, positions.to(rows.device)).flatten(0, 1)
            patch_batches.append(patches[patches.any(dim=1)])
        patches = torch.cat(patch_batches)
        permutation = torch.randperm(len(patches), generator=generator)
        selected = permutation[:PATTERN_COUNT].to(patches.device)
        self.patterns[: len(selected)] = patches[selected]
        if len(patches):
            error = torch.cdist(patches, self.patterns).amin(dim=1).square().mean() / _PATCH_VOXELS
            self.log_variance.copy_((error + _MIN_VARIANCE).log())

    def encode(self, rows: Tensor) -> Tensor:
        """Return the square root of each pattern's frequency in each region (batch, latent_dim).

        The square root stabilises the variance.
        """
        with torch.autocast(rows.device.type, enabled=False):  # the logits nearly cancel
            patches = F.pad(rows, (1, 0)).index_select(1, self.patch_columns.flatten())
            patches = patches.view(-1, _PATCH_VOXELS)
            # Most of a lesion mask is blank. All blank patches share the posterior of the first.
            is_computed = torch.linalg.vector_norm(patches, 1, dim=1) != 0
            sources = (is_computed.cumsum(0) * is_computed).view(len(rows), -1)
            is_computed[0] = True
            patches = patches.index_select(0, is_computed.nonzero()[:, 0])
            posteriors = self._compute_logits(patches, _whiten_patches(self.patterns)).softmax(1)
            frequencies = F.embedding_bag(
                self.pooling_indices,
                posteriors.index_select(0, sources.T.flatten()).view(sources.shape[1], -1),
                self.pooling_offsets,
                mode="sum",
                per_sample_weights=self.pooling_weights,
            )
            sizes = [len(matrix) for matrix in self._pooling_matrices]
            blending = [_build_blending_matrix(size, self.neighbour) for size in sizes]
            roots = _multiply_along_axes(frequencies.sqrt().view(1, *sizes, -1), blending)
            roots = roots.view(-1, len(rows), PATTERN_COUNT).index_select(0, self.regions)
            return roots.transpose(0, 1).flatten(1)

    def get_latent_positions(self, voxels: Tensor) -> Tensor:
        sizes = [matrix.shape[1] for matrix in self._pooling_matrices]
        lattice = torch.cartesian_prod(*map(torch.arange, sizes)) * _STRIDE + voxels.amin(dim=0)
        centres = self._pool_regions(lattice.view(1, *sizes, 3).to(self.box.device))
        return centres.view(-1, 3)[self.regions]

    def compute_loss_terms(self, rows: Tensor, steps: Tensor, noise: Tensor) -> LossTerms:
        """Return the loss terms at positions sampled by `noise`, ignoring background patches."""
        with torch.autocast(rows.device.type, enabled=False):
            positions = (
                (torch.special.ndtr(noise) * rows.shape[1]).long().clamp(max=rows.shape[1] - 1)
            )
            patches = self._extract_patches(rows, positions)
            # The posterior is exact, so the bound's gradient with respect to it is zero.
            with torch.no_grad():
                log_posterior = self._compute_logits(patches, self.patterns).log_softmax(dim=2)
                squared_norms = patches.square().sum(dim=2, keepdim=True)
                weights = log_posterior.exp().mul_(squared_norms.sign())
                counts = weights.sum(dim=1)
                patch_counts = counts.sum(dim=1)
                kl = log_posterior.mul_(weights).sum(dim=(1, 2))
            squared_errors = (
                squared_norms.sum(dim=(1, 2))
                - 2 * (weights.mT @ patches * self.patterns).sum(dim=(1, 2))
                + counts @ self.patterns.square().sum(dim=1)
            )
            log_normalizer = _PATCH_VOXELS / 2 * (2 * math.pi * self._variance).log() - math.log(
                _LEVEL_WEIGHT
            )
            return LossTerms(
                squared_errors / (2 * self._variance) + patch_counts * log_normalizer,
                kl + patch_counts * math.log(PATTERN_COUNT),
            )
