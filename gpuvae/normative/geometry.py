"""The spatial operations that a normative model needs from a space of either form."""

import torch

from gpuvae.normative.bounding_box import BoundingBox
from gpuvae.normative.surface_graph import SurfaceGraph
from gpuvae.store.space import Space, SurfaceSpace

# Both have the same methods. Their unit of length is a voxel, or `surface_graph.UNIT_MM`.
type Geometry = BoundingBox | SurfaceGraph


def build_geometry(space: Space, device: torch.device) -> Geometry:
    """Return the geometry of `space`, with its index tensors on `device`."""
    if isinstance(space, SurfaceSpace):
        return SurfaceGraph(space, device)
    return BoundingBox(space.mask, device)
