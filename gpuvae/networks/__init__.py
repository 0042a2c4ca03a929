"""VAE architectures, priors and losses.

Register a new architecture in `ARCHITECTURES`, and its name in `config.components`.
"""

from collections.abc import Callable

from torch import Generator, Tensor

from gpuvae.networks.base import Architecture
from gpuvae.networks.linear import LinearArchitecture
from gpuvae.networks.patch import PatchArchitecture
from gpuvae.networks.resnet import ResNetArchitecture

DEFAULT_LATENT_DIM = 128

# Each factory takes the mask, the voxel size in mm, the latent dimension and the generator of the
# initial weights. A latent dimension of None selects the architecture's default, for views with too
# few volumes to train a dense layer.
ARCHITECTURES: dict[str, Callable[[Tensor, Tensor, int | None, Generator], Architecture]] = {
    "linear": lambda mask, voxel_mm, latent_dim, generator: LinearArchitecture(
        mask, voxel_mm, latent_dim or DEFAULT_LATENT_DIM, generator
    ),
    "patch": PatchArchitecture,
    "resnet": lambda mask, voxel_mm, latent_dim, generator: ResNetArchitecture(
        mask, voxel_mm, latent_dim or DEFAULT_LATENT_DIM, generator
    ),
}
