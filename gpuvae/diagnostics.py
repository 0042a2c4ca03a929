"""`gpuvae doctor`: which library runs each stage on this machine, and whether it works."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from gpuvae.cohort.cohort import read_cohort
from gpuvae.display import SummaryMixin
from gpuvae.errors import DeviceError, raise_if_problems
from gpuvae.latents.encode import encode
from gpuvae.loaders.batches import load_batches
from gpuvae.loaders.samplers import ShuffledBatchSampler
from gpuvae.pca import fit_incremental_pca
from gpuvae.probes.knn import predict_knn
from gpuvae.probes.svm import predict_svm
from gpuvae.probes.tuning import ScanProblem
from gpuvae.runtime.arrays import to_host
from gpuvae.runtime.backend import Backend, is_installed, select_backend
from gpuvae.simulation import simulate
from gpuvae.store.prepare import prepare
from gpuvae.store.store import Store
from gpuvae.training.model import Model
from gpuvae.training.train import train
from gpuvae.views import build_view_dataset
from gpuvae.workflow.run import run

_LIBRARIES = ("torch", "cupy", "cuml", "cudf", "numpy", "sklearn", "pandas", "nibabel", "nilearn")
_RAPIDS_FIX = "Install the versions in environment.yml, or uninstall cuML to use scikit-learn."


class CheckSkipped(Exception):  # noqa: N818
    """A check needs something that this machine lacks."""


@contextmanager
def record_host_copies() -> Iterator[list[tuple[int, ...]]]:
    """Yield a list that records the shape of each non-scalar array copied from GPU to host."""
    import cupy

    shapes: list[tuple[int, ...]] = []

    def wrap_copy(copy: Any) -> Any:
        def copy_and_record(array: Any, *arguments: Any, **options: Any) -> Any:
            result = copy(array, *arguments, **options)
            is_host_copy = getattr(array, "is_cuda", True) and not getattr(result, "is_cuda", False)
            shapes.extend([tuple(array.shape)] if is_host_copy and np.prod(array.shape) > 1 else [])
            return result

        return copy_and_record

    with ExitStack() as stack:
        for array_type, name in (
            (cupy.ndarray, "get"),
            (torch.Tensor, "cpu"),
            (torch.Tensor, "to"),
        ):
            stack.enter_context(
                mock.patch.object(array_type, name, wrap_copy(getattr(array_type, name)))
            )
        yield shapes


def _assert_close(actual: Any, expected: Any, tolerance: float) -> None:
    """Assert that the maximum error, relative to max(abs(expected)), is within `tolerance`."""
    error = np.abs(to_host(actual) - to_host(expected)).max() / np.abs(to_host(expected)).max()
    if not error <= tolerance:
        raise AssertionError(f"the relative error is {error:.2g}; expected at most {tolerance}")


@dataclass
class Checks:
    """The checks of `doctor`. Each raises on failure, and `doctor` prints its docstring."""

    backend: Backend
    directory: Path

    @cached_property
    def store(self) -> Store:
        return prepare(
            read_cohort(simulate(self.directory / "scans", 12, 16, 12)), self.directory / "store"
        )

    @cached_property
    def model(self) -> Model:
        settings = {"train.max_steps": 100, "train.compile": False, "model.latent_dim": 8}
        return train(self.store, settings=settings, device=self.backend.device.type)

    def _require_gpu(self, needs_cupy: bool = True) -> None:
        """Raise CheckSkipped if there is no GPU, or if `needs_cupy` and CuPy is not in use."""
        if not self.backend.on_gpu:
            raise CheckSkipped("no GPU")
        if needs_cupy and self.backend.array_library != "cupy":
            raise CheckSkipped("no CuPy; pip install cupy-cuda13x keeps latents on the GPU")

    def check_training(self) -> None:
        """Training converges."""
        if self.model.warnings:
            raise AssertionError(self.model.warnings[0])

    def check_compiler(self) -> None:
        """torch.compile works."""
        self._require_gpu(needs_cupy=False)
        values = torch.arange(4.0, device=self.backend.device)
        _assert_close(
            torch.compile(lambda x: x * x + 1)(values).cpu().numpy(), np.array([1, 2, 5, 10]), 0
        )

    def check_dlpack(self) -> None:
        """DLPack converts between torch and CuPy without copying."""
        self._require_gpu()
        tensor = torch.ones(4, 3, device=self.backend.device)
        array = self.backend.to_array(tensor)
        if not tensor.data_ptr() == array.data.ptr == self.backend.to_tensor(array).data_ptr():
            raise AssertionError("the array was copied")

    def check_encoding(self) -> None:
        """CUDA and CPU latents match."""
        self._require_gpu(needs_cupy=False)
        on_cpu, on_gpu = (
            encode(self.store, self.model, device=device) for device in ("cpu", "cuda")
        )
        for view in on_cpu:
            _assert_close(on_gpu[view], on_cpu[view], 0.03)

    def check_no_host_copies(self) -> None:
        """A run copies no latents to the host between the encoder and the probe."""
        self._require_gpu()
        latent_dim = 11  # no other array has an axis of this length
        settings: dict[str, Any] = {
            "train.max_steps": 4,
            "model.latent_dim": latent_dim,
            "split.folds": 2,
        }
        if self.backend.estimator_library == "cuml":  # scikit-learn needs its features on the host
            settings |= {"probe.probes": "ridge,msvm,mknn"}
        cohort = read_cohort(self.store.roster.root)
        with record_host_copies() as shapes:
            run(
                cohort,
                self.directory / "run",
                "age",
                settings=settings,
                device="cuda",
                scores_only=True,
            )
        row_counts = (len(cohort.scans), sum(scan.frames for scan in self.store.scans))
        if copies := [shape for shape in shapes if shape in [(n, latent_dim) for n in row_counts]]:
            raise AssertionError(f"latents of shapes {copies} were copied")

    def check_probes(self) -> None:
        """SVM, kNN and IncrementalPCA agree with scikit-learn, weighted and multiclass too."""
        self._require_gpu()
        rng = np.random.default_rng(0)
        cpu = select_backend("cpu")
        xp = self.backend.xp
        rows = (rng.normal(size=(120, 6)) * np.linspace(1, 0.2, 6)).astype(np.float32)
        fits: list[Callable[[ScanProblem, Backend], Any]] = [
            lambda problem, backend: predict_svm(problem, 1, backend, "linear"),
            lambda problem, backend: predict_svm(problem, 1, backend, "rbf"),
            lambda problem, backend: predict_knn(problem, 5, backend),
        ]
        for n_classes, edges in ((0, []), (2, [0.5]), (3, [-0.5, 0.5])):
            signal = rows[:90, 0] + rng.normal(0, 0.5, 90)
            labels = np.digitize(signal, edges) * 1.0 if n_classes else signal
            on_cpu = ScanProblem(
                rows[:90], rows[90:], labels, rng.uniform(0.3, 1, 90), np.arange(90), n_classes
            )
            on_gpu = replace(on_cpu, train=xp.asarray(rows[:90]), test=xp.asarray(rows[90:]))
            for fit in fits:
                _assert_close(fit(on_gpu, self.backend), fit(on_cpu, cpu), 0.02)

        def compute_pca_scores(backend: Backend) -> np.ndarray:
            data = backend.to_tensor(rows)
            pca = fit_incremental_pca(lambda *_: iter(data.split(40)), np.arange(120), 3, backend)
            return pca.encode(data[:1]).abs().cpu().numpy()

        _assert_close(compute_pca_scores(self.backend), compute_pca_scores(cpu), 0.01)

    def check_dali(self) -> None:
        """DALI gives the same batches as the resident feed."""
        if not is_installed("nvidia.dali"):
            raise CheckSkipped("no DALI; pip install nvidia-dali-cuda130 on Linux")
        dataset = build_view_dataset(self.store, "raw")
        sampler = ShuffledBatchSampler(np.arange(len(dataset.scan_indices)), 50, range(8), seed=0)
        batches = (
            list(load_batches(dataset, sampler, self.backend, feed))
            for feed in ("dali", "resident")
        )
        torch.testing.assert_close(*batches, rtol=0, atol=0)


# The fix for a failure of each method of `Checks`.
FIXES = {
    "check_training": "Try --set train.precision=float32, and install environment.yml's torch.",
    "check_compiler": "Install a C compiler, which Triton needs, or use --set train.compile=false.",
    "check_dlpack": "Install the CuPy build for torch's CUDA version, such as cupy-cuda13x.",
    "check_encoding": "Try --set train.precision=float32, and update the NVIDIA driver.",
    "check_no_host_copies": "Install the CuPy and torch versions of environment.yml.",
    "check_probes": _RAPIDS_FIX,
    "check_dali": "Install DALI for your CUDA version, or use --set train.feed=resident.",
}


@dataclass(frozen=True, repr=False)
class DiagnosticReport(SummaryMixin):
    """The result of `doctor`: its summary lines, and a message for each failure."""

    summary: dict[str, object]
    failures: list[str]

    def build_summary(self) -> dict[str, object]:
        return self.summary

    def insist(self) -> None:
        """Raise DeviceError if any check failed."""
        raise_if_problems(self.failures, DeviceError)


def _get_library_versions() -> dict[str, object]:
    packages = dict(packages_distributions())
    packages["dali"] = [name for name in packages.get("nvidia", []) if "dali" in name]
    versions = {
        name: version(packages[name][0]) if packages.get(name) else "not installed"
        for name in (*_LIBRARIES, "dali")
    }
    return {"python": platform.python_version(), **versions}


def doctor(*, device: str = "auto") -> DiagnosticReport:
    """Check the installation on `device`: `auto`, `cpu` or `cuda`.

    Returns:
        Library versions, the library of each stage, and each check's result, with a fix for each
        failure. Failures raise DeviceError only when its `insist` is called.
    """
    backend = select_backend(device)
    failures = list(backend.library_failures)
    precision = "bfloat16" if backend.has_bfloat16 else "float32"
    streaming_feed = "dali" if is_installed("nvidia.dali") else "pinned host batches"
    summary = _get_library_versions() | {
        "train, encode": f"torch on {backend.hardware}, {precision}",
        "feed": f"resident, or {streaming_feed} if the store does not fit"
        if backend.on_gpu
        else "resident",
        "features, linear probe": backend.array_library,
        "SVM, kNN, IncrementalPCA, t-SNE": backend.estimator_library,
        "tables": backend.table_library,
    }
    if not backend.on_gpu and not torch.version.cuda:
        summary["GPU"] = "this torch is a CPU build; environment.yml sets up a CUDA machine"
    with tempfile.TemporaryDirectory() as directory:
        checks = Checks(backend, Path(directory))
        for name, fix in FIXES.items():
            check = getattr(checks, name)
            try:
                check()
                status = "ok"
            except CheckSkipped as reason:
                status = f"skipped ({reason})"
            except Exception as error:  # a broken library may raise anything
                status = "FAILED"
                failures.append(f"Failed: {check.__doc__} Cause: {error!r}. Fix: {fix}")
            summary[name.replace("check_", "check ")] = f"{status}: {check.__doc__}"
    return DiagnosticReport(summary, failures)
