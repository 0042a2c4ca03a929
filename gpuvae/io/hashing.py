"""Hash values, arrays, files and gpuvae's source code, to detect stale results."""

import ast
import functools
import hashlib
import json
import platform
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
from isal import isal_zlib

import gpuvae

_LIBRARIES = ("torch", "numpy", "scipy", "pandas", "scikit-learn", "nibabel", "nilearn")
_PACKAGE_DIRECTORY = Path(gpuvae.__file__).parent
_DEFORMATION_SOURCES = (
    *(f"registration/{name}.py" for name in ("nonlinear", "template", "volumes")),
    "store/deformations.py",
)
_MODEL_SOURCES = (
    *_DEFORMATION_SOURCES,  # a store's fingerprint does not cover its log Jacobians
    "config/components.py",
    "indexing.py",
    "runtime/backend.py",
    "loaders",
    "views",
    "pca.py",
    "networks",
    "training",
)
# The source that determines each stage's results. Earlier stages enter through their fingerprints.
_STAGE_SOURCES = {
    "registration": (
        *(f"registration/{name}.py" for name in ("affine", "bias", "extraction", "icbm152")),
        *(f"registration/{name}.py" for name in ("pipeline", "template_grid", "volumes")),
        "store/registered_scans.py",
    ),
    "store": ("cohort", "runtime/linalg.py", "store", *_DEFORMATION_SOURCES),
    "model": _MODEL_SOURCES,
    "latents": (*_MODEL_SOURCES, "latents"),
    "scores": (
        "cohort",
        "indexing.py",
        "label_encoding.py",
        "metrics.py",
        "residuals.py",
        "runtime/linalg.py",
        "feature_extractors",
        "latents",
        "probes",
        "predictor",
        "evaluation",
    ),
}


def compute_fingerprint(*parts: object) -> str:
    """Return a 20-character hex digest of `parts`. Values that are not JSON are hashed as `str`."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def get_file_state(path: Path) -> tuple[int, int, int]:
    """Return the size, mtime and ctime. The ctime reveals a copy that preserved the other two."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_array_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a digest of the names and bytes of C-contiguous `arrays`."""
    return compute_fingerprint(
        {name: isal_zlib.crc32(array.data) for name, array in arrays.items()}
    )


def make_safe_filename(text: str) -> str:
    """Return `text` as a portable file name, with a hash suffix if any character was changed."""
    sanitized = re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60]
    return (
        sanitized
        if sanitized == text
        else f"{sanitized}-{compute_fingerprint(text)[:6]}".lstrip("-")
    )


def _normalize_source(source: bytes) -> str:
    """Return Python `source` without its comments, docstrings and formatting."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.unparse(tree)


@functools.cache
def _hash_source(relative_path: str) -> str:
    """Hash the code of a module or subpackage, ignoring comments and docstrings."""
    paths = sorted((_PACKAGE_DIRECTORY / relative_path).rglob("*.py")) or [
        _PACKAGE_DIRECTORY / relative_path
    ]
    return compute_fingerprint([_normalize_source(path.read_bytes()) for path in paths])


def compute_code_version(stage: str) -> str:
    """Return a digest of gpuvae's version and the source code that `stage` depends on."""
    return compute_fingerprint(
        gpuvae.__version__, [_hash_source(relative_path) for relative_path in _STAGE_SOURCES[stage]]
    )


def get_package_versions() -> dict[str, str]:
    """Return the versions of gpuvae, Python and the libraries that results depend on."""
    versions = {"gpuvae": gpuvae.__version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in _LIBRARIES}
