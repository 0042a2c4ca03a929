"""Register a store's scans non-linearly, and cache their log Jacobians in the store's directory."""

import copy
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpuvae import io
from gpuvae.config.components import DEFORMATION
from gpuvae.display import create_progress_bar
from gpuvae.errors import CohortError, RecipeError
from gpuvae.indexing import find_twice_midline, sample_evenly, split_into_batches
from gpuvae.registration.nonlinear import compute_log_jacobian, register_nonlinear
from gpuvae.registration.template import build_template
from gpuvae.runtime import distributed
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.backend import Backend, explain_out_of_memory
from gpuvae.runtime.threads import map_in_threads
from gpuvae.store.store import DEFORMATION_DIRECTORY, Store

log = logging.getLogger(__name__)

MIN_TEMPLATE_PARTICIPANTS = 10  # the template is shared with a predictor, and must show nobody
MAX_TEMPLATE_PARTICIPANTS = 200
_MAX_TEMPLATE_VALUES = 2**28  # of the volumes that are held in memory to build the template
_MAX_MISSING_TEMPLATE_FRACTION = 0.02  # of its summed intensity, outside a store's voxels
_MIN_AXIS_VOXELS = 4
_CHUNK_SIZE = 64  # scans that are saved together, from which an interrupted call resumes
_WORKING_VALUES_PER_VOXEL = 16
_RESULT_FILE = "log-jacobians.safetensors"
_TEMPLATE_FILE = "template.safetensors"

type _Box = tuple[slice, ...]


def select_template_scans(store: Store) -> np.ndarray:
    """Return the indices of the scans that a store's template averages: one per participant."""
    first_indices = np.unique([scan.person for scan in store.scans], return_index=True)[1]
    max_count = np.clip(
        _MAX_TEMPLATE_VALUES // store.space.mask.size,
        MIN_TEMPLATE_PARTICIPANTS,
        MAX_TEMPLATE_PARTICIPANTS,
    )
    return sample_evenly(first_indices, int(max_count))


def _find_bounding_box(mask: np.ndarray) -> _Box:
    """Return the bounding box of the 3D `mask`, with one more voxel on each side."""
    voxels = np.argwhere(mask)
    return tuple(map(slice, np.maximum(voxels.min(axis=0) - 1, 0), voxels.max(axis=0) + 2))


def _get_stored_mask(store: Store) -> np.ndarray:
    """Return the voxels that `store` has values for: its mask, and any margin around it."""
    return store.space.mask if store.margins is None else store.space.mask | store.margin_mask


def _read_volumes(store: Store, scan_indices: np.ndarray, box: _Box, backend: Backend) -> Tensor:
    """Return the mean images (n_scans, x, y, z) with their margins, cropped to `box`."""
    volumes = np.zeros((len(scan_indices), *store.space.mask.shape), np.float32)
    for volume, index in zip(volumes, scan_indices, strict=True):
        volume[store.space.mask] = store.means[store.scans[index].row]
        if store.margins is not None:
            volume[store.margin_mask] = store.margins[store.scans[index].row]
    return torch.from_numpy(volumes[:, *box]).contiguous().to(backend.device)


def _choose_batch_size(store: Store, backend: Backend) -> int:
    """Return the number of scans to register together. A CPU gives each core one scan."""
    values_per_scan = _WORKING_VALUES_PER_VOXEL * store.space.mask.size
    return max(1, backend.max_values_per_pass // values_per_scan) if backend.on_gpu else 1


def _require_template_inputs(store: Store) -> None:
    """Raise `RecipeError` if no template can be built from the scans of `store`."""
    participant_count = len(store.roster.people)
    shape = np.ptp(np.argwhere(store.space.mask), axis=0) + 1
    if store.recipe.prepare.values == "sparse":
        requirement = "images of the whole brain, and these are sparse maps"
    elif participant_count < MIN_TEMPLATE_PARTICIPANTS:
        requirement = (
            f"at least {MIN_TEMPLATE_PARTICIPANTS} participants for its template, and the store "
            f"has {participant_count}"
        )
    elif shape.min() < _MIN_AXIS_VOXELS:
        requirement = (
            f"a mask of at least {_MIN_AXIS_VOXELS} voxels along each axis, and the store's spans "
            f"{' x '.join(map(str, shape))}"
        )
    else:
        return
    raise RecipeError(f"The deformation view needs {requirement}. Leave it out of model.views.")


def _require_template_coverage(store: Store, template: np.ndarray) -> None:
    """Raise `CohortError` if `store` lacks the grid of `template`, or much of its brain."""
    magnitudes = np.abs(template)
    if template.shape != store.space.mask.shape or (
        magnitudes[~_get_stored_mask(store)].sum()
        > _MAX_MISSING_TEMPLATE_FRACTION * magnitudes.sum()
    ):
        raise CohortError(
            f"The store {store.path} does not cover the model's deformation template. Prepare it "
            "as the model's was: gpuvae prepare DATA --out STORE --like MODEL."
        )


def _load_or_build_template(store: Store, path: Path, backend: Backend) -> np.ndarray:
    """Return the cohort's template on the store's grid, building it unless `path` holds it."""
    if not path.exists():
        scan_indices = select_template_scans(store)
        log.info("Building the deformation template from %d participants.", len(scan_indices))
        box = _find_bounding_box(_get_stored_mask(store))
        cropped = build_template(
            _read_volumes(store, scan_indices, box, backend),
            # The view mirrors log Jacobians about the same plane.
            find_twice_midline(store.space.mask) - 2 * int(box[0].start),
            _choose_batch_size(store, backend),
            partial(map_in_threads, enabled=not backend.on_gpu),
        )
        template = np.zeros(store.space.mask.shape, np.float32)
        template[box] = cropped.cpu().numpy()
        io.save_arrays(path, {"template": template * _get_stored_mask(store)})
    return io.load_arrays(path)[0]["template"]


def _write_chunks(
    store: Store, template: np.ndarray, chunks: list[tuple[Path, np.ndarray]], backend: Backend
) -> None:
    """Register each chunk's scan indices to `template`, and save the log Jacobians at its path."""
    box = _find_bounding_box(template != 0)
    fixed = backend.to_tensor(template[box])

    def register_batch(scan_indices: np.ndarray) -> np.ndarray:
        # A store may have more voxels than the template's had, and those must not move the field.
        moving = _read_volumes(store, scan_indices, box, backend) * (fixed != 0)
        volumes = np.zeros((len(scan_indices), *template.shape), np.float32)
        volumes[:, *box] = compute_log_jacobian(register_nonlinear(moving, fixed)).cpu().numpy()
        return volumes[:, store.space.mask]

    scan_count = sum(len(scan_indices) for _, scan_indices in chunks)
    with create_progress_bar(DEFORMATION, scan_count, unit="scans") as progress_bar:
        for path, scan_indices in chunks:
            batches = split_into_batches(scan_indices, _choose_batch_size(store, backend))
            rows = []
            for batch_rows in map_in_threads(register_batch, batches, not backend.on_gpu):
                rows.append(batch_rows)
                progress_bar.update(len(batch_rows))
            io.save_arrays(path, {"rows": np.concatenate(rows)})


def _register_store(
    store: Store, template: np.ndarray | None, directory: Path, backend: Backend
) -> None:
    """Write the result file of `directory`, resuming from any template and chunks in it."""
    chunks = [
        (directory / f"chunk-{scan_indices[0]}.safetensors", scan_indices)
        for scan_indices in split_into_batches(np.arange(len(store.scans)), _CHUNK_SIZE)
    ]
    with (
        distributed.SharedLockedDirectory(directory, DEFORMATION) as output,
        explain_out_of_memory("Raise prepare.voxel_mm, or leave deformation out of model.views."),
        retain_freed_memory(not backend.on_gpu),
    ):
        output.mark_unfinished(store.fingerprint, "*.safetensors")
        if template is None:
            template = distributed.run_on_rank_zero(
                lambda: _load_or_build_template(store, directory / _TEMPLATE_FILE, backend)
            )
        pending = distributed.run_on_rank_zero(lambda: [c for c in chunks if not c[0].exists()])
        local_chunks = list(distributed.get_shard(pending))
        distributed.run_on_all_ranks(lambda: _write_chunks(store, template, local_chunks, backend))

        def merge_chunks() -> None:
            shape = (len(store.scans), store.space.n_voxels)
            rows = io.create_scratch_array(directory, shape, "the log Jacobians")
            for path, scan_indices in chunks:
                rows[scan_indices] = io.load_arrays(path)[0]["rows"]
            arrays = {"template": template, "rows": rows}
            io.save_arrays(directory / _RESULT_FILE, arrays, store_fingerprint=store.fingerprint)
            io.remove_files(directory, [_TEMPLATE_FILE, *(path.name for path, _ in chunks)])

        distributed.run_on_rank_zero(merge_chunks)
        output.mark_finished(io.Manifest())


def _load_result(store: Store, template: np.ndarray | None, directory: Path) -> Store | None:
    """Return `store` with the result in `directory`, unless that is missing or of other inputs."""
    if not (directory / _RESULT_FILE).exists():
        return None
    arrays, metadata = io.load_arrays(directory / _RESULT_FILE, memory_map=True)
    has_template = template is None or np.array_equal(template, arrays["template"])
    if metadata["store_fingerprint"] != store.fingerprint or not has_template:
        return None
    registered = copy.copy(store)
    registered.space = replace(store.space, deformation_template=arrays["template"].copy())
    registered.log_jacobians = arrays["rows"]
    return registered


def attach_deformations(
    store: Store, views: Collection[str], backend: Backend, template: np.ndarray | None = None
) -> Store:
    """Return `store` with `log_jacobians` and `space.deformation_template`, if `views` need them.

    The first call for a template registers the scans, and saves the result in a subdirectory of the
    store. Every rank must call this. `store` itself is not modified.

    Args:
        views: The names of the views that will be read.
        template: A model's, on the store's grid. By default, one is built from the store's scans.

    Raises:
        RecipeError: If the scans are sparse maps, or too few or too thin for a template.
        CohortError: If the store does not cover `template`.
    """
    attached = store.space.deformation_template
    is_attached = attached is not None and (template is None or np.array_equal(template, attached))
    if DEFORMATION not in views or is_attached:
        return store
    directory = store.path / DEFORMATION_DIRECTORY
    if template is None:
        _require_template_inputs(store)
    elif registered := _load_result(store, template, directory):
        return registered
    else:
        _require_template_coverage(store, template)
        digest = io.compute_fingerprint(io.compute_array_checksum({"template": template}))
        directory = store.path / f"{DEFORMATION_DIRECTORY}-{digest[:8]}"
    if not (registered := _load_result(store, template, directory)):
        store.require_valid_checksums()
        _register_store(store, template, directory, backend)
        registered = _load_result(store, template, directory)
        assert registered is not None
    return registered
