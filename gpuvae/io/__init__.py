"""File input and output: atomic writes, locks, manifests, hashes, arrays and tables."""

from gpuvae.io.arrays import (
    create_scratch_array,
    extract_group,
    flatten_groups,
    load_arrays,
    save_arrays,
)
from gpuvae.io.atomic_write import (
    build_corruption_error,
    require_disk_space,
    translate_write_errors,
    write_atomically,
    write_text,
)
from gpuvae.io.hashing import (
    compute_array_checksum,
    compute_code_version,
    compute_fingerprint,
    get_file_state,
    get_package_versions,
    make_safe_filename,
)
from gpuvae.io.manifest import (
    LOCK_FILE,
    MANIFEST_FILE,
    REGISTRATION_ARTIFACT_TYPE,
    SIMULATION_ARTIFACT_TYPE,
    Manifest,
    PathLike,
    lock_directory,
    lock_output,
    read_artifact_type,
    read_manifest,
    read_manifest_if_finished,
)
from gpuvae.io.staging import OutputManifest, get_published_path, get_relative_path, remove_files
from gpuvae.io.temporary import create_temporary_directory
from gpuvae.io.tsv import format_tsv, read_tsv, write_table

__all__ = [
    "LOCK_FILE",
    "MANIFEST_FILE",
    "REGISTRATION_ARTIFACT_TYPE",
    "SIMULATION_ARTIFACT_TYPE",
    "Manifest",
    "OutputManifest",
    "PathLike",
    "build_corruption_error",
    "compute_array_checksum",
    "compute_code_version",
    "compute_fingerprint",
    "create_scratch_array",
    "create_temporary_directory",
    "extract_group",
    "flatten_groups",
    "format_tsv",
    "get_file_state",
    "get_package_versions",
    "get_published_path",
    "get_relative_path",
    "load_arrays",
    "lock_directory",
    "lock_output",
    "make_safe_filename",
    "read_artifact_type",
    "read_manifest",
    "read_manifest_if_finished",
    "read_tsv",
    "remove_files",
    "require_disk_space",
    "save_arrays",
    "translate_write_errors",
    "write_atomically",
    "write_table",
    "write_text",
]
