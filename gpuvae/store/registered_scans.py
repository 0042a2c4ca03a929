"""Register scan files in batches, and save each result with a record from which work resumes."""

import contextlib
import functools
import math
import shutil
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpuvae import io
from gpuvae.cohort.cohort import Scan
from gpuvae.cohort.paths import get_stem
from gpuvae.errors import FileProblem, ScanFileError
from gpuvae.registration.quality import RegistrationQuality
from gpuvae.store.nifti_reader import read_volume
from gpuvae.store.parallel import map_scans
from gpuvae.store.source_files import SourceFiles

if TYPE_CHECKING:
    import torch

    from gpuvae.registration.pipeline import Registrar, Registration
    from gpuvae.registration.volumes import Volume

TEMPLATE_SPACE = "MNI152NLin2009aSym"
IMAGE_SUFFIX = f"_space-{TEMPLATE_SPACE}_desc-preproc_T1w.nii.gz"
WHITE_MATTER_VALUE = 1000
_FAILED_PREFIX = ".failed-"  # hidden, so that no tool takes it for a registered scan
_GPU_BATCH_SIZE = 8
_BYTES_PER_OUTPUT_VOXEL = 200
_OUTPUT_VOLUME_MM3 = 5e6


class RegistrationRecord(BaseModel):
    """The JSON sidecar of a registered scan."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)

    is_skull_stripped: Literal[True] = Field(default=True, alias="SkullStripped")
    inputs_fingerprint: str = Field(alias="InputsFingerprint")  # of the voxel size and the code
    source_files: SourceFiles | None = Field(default=None, alias="SourceFiles")
    source_digest: str = Field(alias="SourceDigest")  # of the source's voxels
    checksum: int = Field(alias="Checksum")  # CRC-32 of the image file
    transform: list[list[float]] = Field(alias="TemplateToScan")  # (4, 4), in RAS mm
    quality: RegistrationQuality = Field(alias="Quality")


class RegistrationManifest(io.OutputManifest):
    """The manifest of the output of `register`."""

    artifact_type = io.REGISTRATION_ARTIFACT_TYPE

    simulated: bool


def has_simulated_scans(directory: Path) -> bool:
    """Return whether gpuvae simulated the scans in `directory`, or those they were made from."""
    artifact_type = io.read_artifact_type(directory)
    if artifact_type == io.REGISTRATION_ARTIFACT_TYPE:
        manifest = io.read_manifest_if_finished(directory, RegistrationManifest)
        return bool(manifest and manifest.simulated)
    return artifact_type == io.SIMULATION_ARTIFACT_TYPE


@dataclass(frozen=True)
class RegisteredScan:
    """A registered image file and its record. The registration may have failed."""

    path: Path
    record: RegistrationRecord


def find_problem(source: Scan, result: RegisteredScan | FileProblem) -> FileProblem | None:
    """Return the problem of `source` if it is unreadable or its registration failed."""
    if isinstance(result, FileProblem):
        return result
    failure = result.record.quality.describe_failure()
    return FileProblem(source.path, f"registration failed: {failure}.") if failure else None


def get_sidecar_path(image_path: Path) -> Path:
    return image_path.with_name(f"{get_stem(image_path)}.json")


def read_registered_scan(path: Path) -> RegisteredScan | None:
    """Return the scan at `path` if gpuvae registered it and it is unchanged, or else None."""
    try:
        record = RegistrationRecord.model_validate_json(get_sidecar_path(path).read_bytes())
        is_unchanged = isal_zlib.crc32(path.read_bytes()) == record.checksum
    except (OSError, ValidationError):
        return None
    return RegisteredScan(path, record) if is_unchanged else None


def write_image(path: Path, values: np.ndarray, affine: np.ndarray, space_code: str) -> int:
    """Write a .nii.gz file atomically, and return its CRC-32. `space_code` is its sform's."""
    image = nib.Nifti1Image(values, affine)
    image.header.set_xyzt_units("mm")
    image.set_sform(affine, space_code)
    content = igzip.compress(image.to_bytes(), mtime=0)
    with io.write_atomically(path) as partial_path:
        partial_path.write_bytes(content)
    return int(isal_zlib.crc32(content))


def load_volume(scan: Scan, device: "torch.device") -> tuple["Volume", str]:
    """Return the first frame of `scan` on `device`, and the digest of its voxels."""
    import torch

    from gpuvae.registration.volumes import Volume

    values, digest = read_volume(scan.volume_header)
    # Reversing the affine's columns keeps the file's (z, y, x) order, and saves a transpose.
    affine = scan.volume_header.affine[:, [2, 1, 0, 3]]
    return Volume(torch.from_numpy(values).to(device), affine), digest


@functools.lru_cache(maxsize=1)
def get_registrar(voxel_mm: float, device: "torch.device") -> "Registrar":
    """Return the cached registrar, which takes about a second to build."""
    from gpuvae.registration.pipeline import Registrar  # it imports torch

    return Registrar(voxel_mm, device)


def _get_failed_path(path: Path) -> Path:
    return path.with_name(_FAILED_PREFIX + path.name)


def _compute_inputs_fingerprint(voxel_mm: float) -> str:
    return io.compute_fingerprint(float(voxel_mm), io.compute_code_version("registration"))


def _save_registration(
    registration: "Registration",
    path: Path,
    voxel_mm: float,
    source_files: SourceFiles,
    source_digest: str,
) -> RegisteredScan:
    if registration.quality.describe_failure():
        path = _get_failed_path(path)
    values = (registration.image.values * WHITE_MATTER_VALUE).round().short().cpu().numpy()
    record = RegistrationRecord.model_validate(
        {
            "inputs_fingerprint": _compute_inputs_fingerprint(voxel_mm),
            "source_files": source_files,
            "source_digest": source_digest,
            "checksum": write_image(path, values, registration.image.affine, "mni"),
            "transform": registration.transform.tolist(),
            "quality": registration.quality,
        }
    )
    io.write_text(get_sidecar_path(path), record.model_dump_json(indent=1))
    return RegisteredScan(path, record)


def find_saved_registration(scan: Scan, path: Path, voxel_mm: float) -> RegisteredScan | None:
    """Return the result of `register_files` for `scan` at `path`, if it is up to date."""
    for saved in map(read_registered_scan, (path, _get_failed_path(path))):
        if (
            saved
            and saved.record.inputs_fingerprint == _compute_inputs_fingerprint(voxel_mm)
            and saved.record.source_files
            and saved.record.source_files.matches([scan.path, *scan.header.files])
        ):
            return saved
    return None


def remove_registration(path: Path) -> None:
    """Delete any result of `register_files` for the output `path`, including a failed one."""
    with io.translate_write_errors(path):
        for image_path in (path, _get_failed_path(path)):
            image_path.unlink(missing_ok=True)
            get_sidecar_path(image_path).unlink(missing_ok=True)


def copy_registration(source: RegisteredScan, path: Path) -> None:
    """Copy `source` to where `register_files` would save it for the output `path`."""
    if source.record.quality.describe_failure():
        path = _get_failed_path(path)
    with io.write_atomically(path) as partial_path:
        shutil.copyfile(source.path, partial_path)
    io.write_text(get_sidecar_path(path), source.record.model_dump_json(indent=1))


def register_files(
    output_paths: Mapping[Scan, Path], voxel_mm: float, device: str
) -> dict[Scan, RegisteredScan | FileProblem]:
    """Register each scan to its output path, unless an up-to-date result is there.

    Every rank must call this. The ranks share the work, and each receives all results.

    Args:
        output_paths: The .nii.gz path for each scan. A failed registration gets a hidden name.
        voxel_mm: The size of the output's voxels.
        device: `auto`, `cpu` or `cuda`.

    Returns:
        Each scan's result, or its problem if it is unreadable.
    """
    from gpuvae.runtime import allocator, backend, distributed  # they import torch

    saved = distributed.run_on_rank_zero(
        lambda: [find_saved_registration(*item, voxel_mm) for item in output_paths.items()]
    )
    results: dict[Scan, RegisteredScan | FileProblem] = {
        scan: result for scan, result in zip(output_paths, saved, strict=True) if result
    }
    pending = [scan for scan in output_paths if scan not in results]
    if not pending:
        return results
    torch_device = backend.select_backend(device).device
    is_gpu = torch_device.type == "cuda"
    registrar = get_registrar(voxel_mm, torch_device)
    # Threads read and write files, and take turns on a GPU.
    device_lock = threading.Lock() if is_gpu else contextlib.nullcontext()
    share = math.ceil(len(pending) / distributed.get_world_size())
    batch_size = min(_GPU_BATCH_SIZE, share) if is_gpu else 1
    batches = {pending[i]: pending[i : i + batch_size] for i in range(0, len(pending), batch_size)}

    def register_batch(first_scan: Scan) -> list[RegisteredScan | FileProblem]:
        outcomes: dict[Scan, RegisteredScan | FileProblem] = {}
        loaded, source_files = {}, {}
        for scan in batches[first_scan]:
            try:
                source_files[scan] = SourceFiles.from_paths([scan.path, *scan.header.files])
                loaded[scan] = load_volume(scan, torch_device)
            except ScanFileError as error:
                outcomes[scan] = error.problem
        volumes = [volume for volume, _ in loaded.values()]
        with device_lock, backend.explain_out_of_memory("Raise prepare.register_mm."):
            registrations = registrar.register_scans(volumes) if volumes else []
        for (scan, (_, digest)), registration in zip(loaded.items(), registrations, strict=True):
            outcomes[scan] = _save_registration(
                registration, output_paths[scan], voxel_mm, source_files[scan], digest
            )
        return [outcomes[scan] for scan in batches[first_scan]]

    scan_bytes = int(_BYTES_PER_OUTPUT_VOXEL * _OUTPUT_VOLUME_MM3 / voxel_mm**3)
    with allocator.retain_freed_memory(not is_gpu):
        batch_results = map_scans(
            list(batches), register_batch, "register", lambda scan: len(batches[scan]), scan_bytes
        )
    for first_scan, outcomes in batch_results.items():
        assert isinstance(outcomes, list)
        results.update(zip(batches[first_scan], outcomes, strict=True))
    return {scan: results[scan] for scan in output_paths}


def list_result_files(results: Sequence[RegisteredScan | FileProblem]) -> list[Path]:
    """Return the images and sidecars of `results`."""
    paths = [result.path for result in results if isinstance(result, RegisteredScan)]
    return [*paths, *map(get_sidecar_path, paths)]
