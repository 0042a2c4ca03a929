"""Decode latents to images in the format of the scans."""

import logging

import numpy as np
import torch

from gpuvae import io
from gpuvae.errors import CohortError, RecipeError, format_truncated_list
from gpuvae.latents.encode import encode_validated_store
from gpuvae.latents.encoder import Encoder
from gpuvae.latents.latents import Latents
from gpuvae.runtime.arrays import Array
from gpuvae.runtime.backend import select_backend
from gpuvae.store.contract import validate_inputs
from gpuvae.store.space import Image
from gpuvae.store.store import Store
from gpuvae.training.model import Model, load_model
from gpuvae.views import VIEWS

log = logging.getLogger(__name__)

_MAX_ROUNDING_ERROR = 0.05  # relative, between devices and precisions


def _to_array(latents: object) -> Array:
    """Return `latents` unchanged if it is on a device or a tensor, and otherwise as NumPy."""
    if hasattr(latents, "__dlpack__") and not isinstance(latents, np.ndarray):
        return latents
    try:
        array = np.array(latents, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise CohortError(f"latents must be `Latents` or an array of numbers: {error}.") from error
    if not np.isfinite(array).all():
        raise CohortError("latents must be finite, and these hold NaN or infinity.")
    return array


@torch.no_grad()
def _decode_rows(model: Model, view: str, latents: Array, device: str) -> np.ndarray:
    """Decode `latents`, (latent_dim,) or (n, latent_dim), to denormalised rows (n, n_voxels)."""
    backend = select_backend(device)
    network = model.networks[view]
    tensor = latents if isinstance(latents, torch.Tensor) else backend.to_tensor(latents)
    if tensor.ndim not in (1, 2) or tensor.shape[-1] != network.latent_dim:
        raise CohortError(
            f"Expected rows of the {view} view's {network.latent_dim:,} latents, got the shape "
            f"{tuple(tensor.shape)}. Name their view with view=."
        )
    encoder = Encoder.from_view_vae(network, backend, "float32")
    return encoder.decode_images(torch.atleast_2d(tensor).float()).cpu().numpy()


def _is_encoded_by(model: Model, latents: Latents, view: str, store: Store) -> bool:
    """Return whether `model` produced the view's `latents` from `store`."""
    if latents.model_fingerprint:
        return latents.model_fingerprint == model.fingerprint
    # The latents do not name their model, so the store is encoded again.
    expected = encode_validated_store(store, model, latents.backend).arrays[view]
    actual = latents.arrays.get(view, expected[:0])
    return actual.shape == expected.shape and bool(
        ((actual - expected) ** 2).sum() <= _MAX_ROUNDING_ERROR**2 * (expected**2).sum()
    )


def _decode_scan(model: Model, latents: Latents, view: str, scan: int, device: str) -> Image:
    """Decode one scan's latents to an image in that scan's native units."""
    store = Store(latents.store[0])
    if store.fingerprint != latents.store[1]:
        raise CohortError(f"The store {store.path} has changed since these latents were encoded.")
    validate_inputs(model.contract, store, checks=())
    if not _is_encoded_by(model, latents, view, store):
        raise CohortError("These latents are another model's, or were reduced. Encode them again.")
    scan_count = len(store.scans)
    if not isinstance(scan, int | np.integer) or not -scan_count <= scan < scan_count:
        raise CohortError(f"scan must be an index from 0 to {scan_count - 1}; got {scan!r}.")
    spec = VIEWS[view]
    modality = store.get_modality(spec.modality_index)
    start, length = latents.get_view_latents(view).spans[scan].tolist()
    decoded = _decode_rows(model, view, latents[view][start : start + length], device)
    columns = model.networks[view].space.column_indices[modality.space.mask]
    rows = spec.to_scan_units(decoded[:, columns] * (columns >= 0), modality, scan)
    if length == 1:
        return modality.space.to_image(rows[0])
    return modality.space.to_image(rows, modality.scans[scan].tr or 0)


def decode(
    model: Model | io.PathLike,
    latents: Latents | Array,
    view: str | None = None,
    *,
    scan: int = 0,
    device: str = "auto",
) -> Image:
    """Decode latents to an image: 3D for one row, and 4D for several.

    From `Latents`, the image is one scan's, in that scan's native units. From an array, a mean
    image has the training scans' median scale, and frames are in their view's units: z scores for
    fluctuations. The deformation view always gives log Jacobians, in template space.

    A surface's image is in its scans' format: a `Cifti2Image`, or for GIFTI and MGH files a dict
    with an image for `left` and for `right`.

    Args:
        model: The result of `train` or `Run.model`, or a model directory.
        latents: The result of `encode`, or an array (latent_dim,) or (n, latent_dim).
        view: By default, the first view that can be decoded. The texture view cannot.
        scan: With `Latents`, the scan's index in the store.
        device: `auto`, `cpu` or `cuda`.

    Raises:
        CohortError: If the latents are another model's or have another shape, or `scan` is out of
            range.
    """
    model = model if isinstance(model, Model) else load_model(model, device)
    views = [name for name, network in model.networks.items() if network.vae.decoder]
    view = view or next(iter(views), "")
    if view not in views:
        raise RecipeError(
            f"This model cannot decode '{view}'. "
            f"Decodable views: {format_truncated_list(views) or 'none'}."
        )
    if isinstance(latents, Latents):
        return _decode_scan(model, latents, view, scan, device)
    latents = _to_array(latents)
    rows = _decode_rows(model, view, latents, device)
    spec = VIEWS[view]
    is_globally_scaled = not spec.has_time and not spec.unit
    if model.levels and is_globally_scaled:
        rows *= model.levels[spec.modality_index]
    elif is_globally_scaled:
        log.warning("This model did not record its scans' scale, so the image's mean is about 1.")
    return model.networks[view].space.to_image(rows if latents.ndim == 2 else rows[0])
