"""Smoothing and neighbourhood features on a surface space, by heat diffusion on its graph.

The graph joins the vertices of a mesh's edges and the voxels that share a face. Parcels, and
vertices without a mesh, have no neighbours: they diffuse towards their common mean. Nothing here is
estimated from scans, since principal components of the residuals could reveal a participant's map.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.special import ive
from torch import Tensor
from torch.nn import functional as F

from gpuvae.store.space import SurfaceSpace

UNIT_MM = 3.0  # the unit of every sigma, which is a typical voxel's size
_POOLING_SIGMA = 4  # at which an element without neighbours keeps 1/e of its distance from the mean
_SERIES_TOLERANCE = 1e-4
_MIN_EDGE_CORRELATION = 1e-3


def _compute_heat_coefficients(times: np.ndarray) -> np.ndarray:
    """Return (n_terms, n_times): the Chebyshev series of exp(t (x - 1)) for each t of `times`."""
    orders = np.arange(10 + math.ceil(6 * math.sqrt(times.max())))[:, None]
    coefficients = ive(orders, times) * np.where(orders, 2, 1)
    coefficients = coefficients[coefficients.max(axis=1) > _SERIES_TOLERANCE]
    return np.asarray(coefficients / coefficients.sum(axis=0))  # so that constants are preserved


class SurfaceGraph:
    """The elements of a surface space and their neighbours. Rows are (n, n_voxels)."""

    # Of training perturbations, in standard deviations, before smoothing lowers their peaks.
    amplitude_range = (1.0, 5.0)

    def __init__(self, space: SurfaceSpace, device: torch.device) -> None:
        shape = (space.n_voxels,) * 2
        adjacency = csr_array(shape, dtype=bool) if space.grid.is_parcellated else space.adjacency
        is_isolated = np.diff(adjacency.indptr) == 0
        self._edge_length = 1.0
        if adjacency.nnz:
            starts, ends = (space.coordinates_mm[columns] for columns in adjacency.nonzero())
            self._edge_length = float(np.linalg.norm(starts - ends, axis=1).mean()) / UNIT_MM
        # A self-loop makes diffusion leave an isolated element unchanged.
        graph = csr_array(adjacency + diags_array(is_isolated, dtype=bool))
        self.device = device
        self._neighbours = torch.tensor(graph.indices, dtype=torch.long, device=device)
        self._offsets = torch.tensor(graph.indptr[:-1], dtype=torch.long, device=device)
        self._isolated_columns = torch.tensor(np.flatnonzero(is_isolated), device=device)
        self._connected_columns = torch.tensor(np.flatnonzero(~is_isolated), device=device)
        mirror_columns = space.mirror_columns
        self._mirror_columns = (
            None if mirror_columns is None else torch.tensor(mirror_columns, device=device)
        )

    @property
    def context_descriptions(self) -> tuple[str, ...]:
        """What `extract_features` reads besides an element's residual, for the methods text."""
        connected_count = len(self._connected_columns)
        is_mostly_connected = connected_count > len(self._isolated_columns)
        is_used = {
            "its value": True,
            "its surroundings at four scales of heat diffusion": is_mostly_connected,
            "a subcortical voxel's surroundings": connected_count and not is_mostly_connected,
            "its mirror image": self._mirror_columns is not None,
            "the mean residual of the whole map": True,
        }
        return tuple(filter(is_used.get, is_used))

    def _average_neighbours(self, values: Tensor) -> Tensor:
        """Return the mean over each element's neighbours of contiguous `values` (n_voxels, n)."""
        return F.embedding_bag(self._neighbours, values, self._offsets, mode="mean")

    def _diffuse(self, rows: Tensor, sigmas: Sequence[float]) -> list[Tensor]:
        """Smooth `rows` with the heat kernel that approximates a Gaussian of each of `sigmas`."""
        # On a surface, a step of a random walk adds half a squared edge length to each variance.
        times = 2 * np.square(np.divide(sigmas, self._edge_length))
        if not len(self._connected_columns):
            times *= 0
        first, *others = _compute_heat_coefficients(times).tolist()
        previous, term = None, rows.T.contiguous()
        sums = [term * coefficient for coefficient in first]
        for coefficients in others:
            averaged = self._average_neighbours(term)
            previous, term = term, averaged if previous is None else averaged.mul_(2).sub_(previous)
            for total, coefficient in zip(sums, coefficients, strict=True):
                if coefficient > _SERIES_TOLERANCE**2:
                    total.add_(term, alpha=coefficient)
        isolated = rows.T[self._isolated_columns]
        for total, sigma in zip(sums, sigmas, strict=True):
            weight = -math.expm1(-((sigma / _POOLING_SIGMA) ** 2))
            total[self._isolated_columns] = isolated.lerp(isolated.mean(dim=0), weight)
        return [total.T.contiguous() for total in sums]

    def smooth_rows(self, rows: Tensor, sigma: float) -> Tensor:
        """Smooth `rows` along the surface, with a Gaussian of `sigma` times `UNIT_MM`."""
        return self._diffuse(rows, [sigma])[0]

    def draw_smooth_noise(self, sigma: float, generator: torch.Generator) -> Tensor:
        """Return Gaussian noise (n_voxels,) that is smoothed by `sigma` where it has neighbours."""
        noise = torch.empty(1, len(self._offsets), device=self.device).normal_(generator=generator)
        field = self.smooth_rows(noise, sigma)[0]
        field /= field[self._connected_columns].square().mean().sqrt()
        field[self._isolated_columns] = noise[0, self._isolated_columns]
        return field

    def smooth_perturbations(
        self, rows: Tensor, plain_z: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """Smooth each of `rows` by a random sigma, up to the smoothness of `plain_z`.

        Surface maps are usually smoothed heavily, and a real change is smoothed with them. A
        denoiser that has seen only sharp edges would miss it.
        """
        if not len(self._connected_columns):
            return rows
        z = (plain_z - plain_z.mean(dim=1, keepdim=True)).T.contiguous()
        products = (z * self._average_neighbours(z))[self._connected_columns].sum()
        correlation = float(products / z[self._connected_columns].square().sum())
        # White noise that is smoothed by sigma has the autocorrelation exp(-d^2 / (4 sigma^2)).
        decay = -math.log(min(max(correlation, _MIN_EDGE_CORRELATION), 1 - _MIN_EDGE_CORRELATION))
        sigmas = rng.uniform(0, self._edge_length / (2 * math.sqrt(decay)), len(rows))
        smoothed = torch.cat(list(map(self.smooth_rows, rows.split(1), sigmas.tolist())))
        return smoothed.index_copy_(1, self._isolated_columns, rows[:, self._isolated_columns])

    def compute_position_features(self) -> Tensor:
        """Return (1, n_voxels): whether each element has neighbours."""
        ones = torch.ones(1, len(self._offsets), device=self.device)
        return ones.index_fill_(1, self._isolated_columns, 0)

    def extract_features(
        self, images: Tensor, z: Tensor, weighted: Tensor, columns: Tensor, sigmas: Sequence[float]
    ) -> list[Tensor]:
        """Return features (n_images, n_columns), as `BoundingBox.extract_features` does.

        They are `z` and its smoothed versions, also at the mirror image where vertices correspond,
        the mean of `z`, and the image's value. `weighted` is unused, since a surface has no tissue
        boundaries at which the variance would rise steeply.
        """
        fields = [z, *self._diffuse(z, sigmas)]
        sides = [columns] + (
            [] if self._mirror_columns is None else [self._mirror_columns[columns]]
        )
        features = [field.index_select(1, indices) for field in fields for indices in sides]
        mean = z.mean(dim=1, keepdim=True).expand(-1, len(columns))
        return [*features, mean, images.index_select(1, columns)]
