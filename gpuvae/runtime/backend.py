"""Select the device and its libraries: CuPy or NumPy, cuML or scikit-learn, cuDF or pandas."""

import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch

from gpuvae.errors import DeviceError
from gpuvae.runtime.arrays import Array, Table, get_array_module, to_host, to_pandas

log = logging.getLogger(__name__)

_SVM_ARGUMENTS = {"gamma": "scale", "tol": 1e-3, "cache_size": 1024.0, "max_iter": -1}
_KNN_ARGUMENTS = {"algorithm": "brute", "metric": "euclidean", "weights": "uniform"}
# For each estimator: its module in either library, and the arguments that make the two agree.
ESTIMATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "SVC": ("svm", _SVM_ARGUMENTS),
    "SVR": ("svm", _SVM_ARGUMENTS | {"epsilon": 0.1}),
    "KNeighborsRegressor": ("neighbors", _KNN_ARGUMENTS),
    # cuML's whitening depends on the number of rows transformed, so callers apply whitening.
    "IncrementalPCA": ("decomposition", {"whiten": False}),
    "TSNE": ("manifold", {"n_components": 2, "init": "pca"}),
}
# According to cuML's source, its barnes_hut method (scikit-learn's default) can hang.
_CUML_ARGUMENTS = {"TSNE": {"method": "fft"}}
_RMM_INITIAL_POOL_BYTES = 2**26


def is_installed(module: str) -> bool:
    """Return whether `module` is installed, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


def eigh(matrices: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of symmetric `matrices` (..., n, n).

    Only the lower triangles are read. On a CPU this uses torch, as NumPy would compute in float64.
    """
    if get_array_module(matrices) is not np:
        return tuple(get_array_module(matrices).linalg.eigh(matrices))
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrices))
    return values.numpy(), vectors.numpy()


def build_estimator(library: str, name: str, **arguments: Any) -> Any:
    """Build the estimator `name` from `cuml` or `sklearn`, configured so that the two agree."""
    module, defaults = ESTIMATORS[name]
    overrides = {"output_type": "cupy"} | _CUML_ARGUMENTS.get(name, {}) if library == "cuml" else {}
    estimator_class = getattr(importlib.import_module(f"{library}.{module}"), name)
    return estimator_class(**defaults | overrides | arguments)


@dataclass(frozen=True)
class Backend:
    """A device, and the array, estimator and table libraries that are used on it."""

    device: torch.device
    array_library: str
    estimator_library: str
    table_library: str
    library_failures: tuple[str, ...] = ()  # a message for each installed library that failed

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def xp(self) -> ModuleType:
        return importlib.import_module(self.array_library)

    @property
    def hardware(self) -> str:
        if self.on_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"CPU, {torch.get_num_threads()} threads"

    @property
    def has_bfloat16(self) -> bool:
        """Whether bfloat16 runs in hardware. Emulated, it is slower than float32."""
        if self.on_gpu:
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return bool(torch.cpu._is_avx512_bf16_supported())

    @property
    def max_values_per_pass(self) -> int:
        """The size limit of a forward pass's widest layer, to fit a CPU's cache or any GPU."""
        return 2**27 if self.on_gpu else 2**22

    def autocast(self, precision: str = "auto") -> torch.autocast:
        """Return an autocast context: bfloat16 if requested, or if `auto` and hardware has it."""
        use_bfloat16 = precision == "bfloat16" or (precision == "auto" and self.has_bfloat16)
        # Cached casts would outlive a CUDA graph's capture.
        return torch.autocast(self.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False)

    def to_array(self, tensor: torch.Tensor) -> Array:
        """Return `tensor` as a float32 array of the array library, sharing memory if possible."""
        tensor = tensor.detach().float()
        return self.xp.from_dlpack(tensor if self.array_library == "cupy" else tensor.cpu())

    def to_tensor(self, array: Array) -> torch.Tensor:
        """Return `array` as a tensor on the device, sharing memory if it is already there."""
        return torch.from_dlpack(get_array_module(array).ascontiguousarray(array)).to(self.device)

    def build_estimator(self, name: str, **arguments: Any) -> Any:
        """Build the estimator `name`, a key of `ESTIMATORS`, from cuML or scikit-learn."""
        return build_estimator(self.estimator_library, name, **arguments)

    def to_estimator_input(self, array: Array) -> Array:
        """Return `array` on the GPU for cuML estimators, or on the host for scikit-learn."""
        return self.xp.asarray(array) if self.estimator_library == "cuml" else to_host(array)

    def build_table(self, columns: Any) -> Table:
        """Build a cuDF or pandas DataFrame from a pandas DataFrame or a dict of columns.

        Only cuDF accepts CuPy columns.
        """
        return importlib.import_module(self.table_library).DataFrame(columns)

    def build_table_from_matrix(
        self, values: Array, names: list[str], **leading_columns: Any
    ) -> Table:
        """Build a DataFrame of `leading_columns`, followed by the columns `names` of `values`."""
        matrix = values if self.table_library == "cudf" else to_host(values)
        table = importlib.import_module(self.table_library).DataFrame(matrix, columns=names)
        for index, (name, column) in enumerate(leading_columns.items()):
            table.insert(index, name, column)
        return table

    def get_free_bytes(self) -> int:
        """Empty torch's cache, and return the free GPU memory in bytes."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def describe(self) -> str:
        """Return a summary of the hardware and of the libraries in use, for the log."""
        on_host = self.on_gpu and self.estimator_library == "sklearn"
        return (
            f"{self.hardware}. Latents, features and the linear probe: {self.array_library}. "
            f"SVM, kNN, IncrementalPCA and t-SNE: {self.estimator_library}"
            f"{' on the host, as cuML is unavailable' if on_host else ''}. "
            f"Tables: {self.table_library}."
        )


HOST = Backend(torch.device("cpu"), "numpy", "sklearn", "pandas")


def _enable_rmm_pool() -> None:
    """Give RMM a memory pool on the current GPU, unless the user has configured RMM.

    Importing cuML or cuDF replaces CuPy's pool with RMM's allocator, which by default calls
    cudaMalloc and a synchronising cudaFree for every array.
    """
    resources = importlib.import_module("rmm.mr")
    current = resources.get_current_device_resource()
    if type(current) is resources.CudaMemoryResource:
        # The pool grows on demand. Its default initial size would take memory that torch needs.
        pool = resources.PoolMemoryResource(current, initial_pool_size=_RMM_INITIAL_POOL_BYTES)
        resources.set_current_device_resource(pool)


def _test_cupy(backend: Backend) -> None:
    """Exercise DLPack, cuBLAS and a compiled kernel."""
    identity = backend.to_array(torch.eye(2, device=backend.device))
    np.testing.assert_array_equal(to_host(identity @ identity + 1), [[2, 1], [1, 2]])


def _test_cuml(backend: Backend) -> None:
    """Import every estimator, and fit one."""
    _enable_rmm_pool()
    for name in ESTIMATORS:
        backend.build_estimator(name)
    features = backend.xp.eye(2, dtype="float32")
    regressor = backend.build_estimator("KNeighborsRegressor", n_neighbors=1)
    regressor.fit(features, backend.xp.arange(2, dtype="float32"))
    np.testing.assert_array_equal(to_host(regressor.predict(features)), [0, 1])


def _test_cudf(backend: Backend) -> None:
    """Build a table from a device array and a string column."""
    _enable_rmm_pool()
    table = backend.build_table_from_matrix(
        backend.xp.eye(2), ["x", "y"], participant_id=["a", "b"]
    )
    np.testing.assert_array_equal(to_pandas(table)["y"], [0, 1])


def add_working_libraries(backend: Backend) -> Backend:
    """Return `backend` with each of CuPy, cuML and cuDF that is installed and passes a self-test.

    A library that fails is logged and recorded in `library_failures`, and its host equivalent
    stays in use. cuML and cuDF require CuPy.
    """
    for field, library, self_test in (
        ("array_library", "cupy", _test_cupy),
        ("estimator_library", "cuml", _test_cuml),
        ("table_library", "cudf", _test_cudf),
    ):
        change: dict[str, Any] = {field: library}
        candidate = replace(backend, **change)
        if candidate.array_library != "cupy" or not is_installed(library):
            continue
        try:
            self_test(candidate)
            backend = candidate
        except Exception as error:  # a broken CUDA library can raise any type
            message = (
                f"{library} is installed but failed its self-test ({error!r}), so its work runs on "
                "the host. Install the versions in environment.yml."
            )
            log.warning(message)
            backend = replace(backend, library_failures=(*backend.library_failures, message))
    return backend


def _get_gpu_index() -> int:
    """Return the GPU of this process: torchrun's `LOCAL_RANK`, or else torch's current device."""
    if "LOCAL_RANK" not in os.environ:
        return torch.cuda.current_device()
    index = int(os.environ["LOCAL_RANK"])
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        raise DeviceError(
            f"LOCAL_RANK is {index}, but the number of visible GPUs is {gpu_count}. Start one "
            "process per GPU with `torchrun --nproc-per-node gpu`, check CUDA_VISIBLE_DEVICES, or "
            "use --device cpu."
        )
    return index


@functools.cache
def select_backend(device: str = "auto") -> Backend:
    """Return the cached backend for `device`: `auto`, `cpu` or `cuda`.

    Raises:
        DeviceError: `device` is unknown, or is `cuda` and no GPU is available.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise DeviceError(f"Unknown device '{device}'. Choose auto, cpu or cuda.")
    if device == "auto":
        return select_backend("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cpu":
        backend = HOST
    elif not torch.cuda.is_available():
        raise DeviceError(
            f"The device cuda was requested, but torch {torch.__version__} sees no GPU. "
            "Use --device cpu, or run `gpuvae doctor` to see what is missing."
        )
    else:
        gpu = torch.device("cuda", _get_gpu_index())
        torch.cuda.set_device(gpu)  # CuPy and RMM follow the current device
        backend = add_working_libraries(Backend(gpu, "numpy", "sklearn", "pandas"))
    log.info("Device: %s", backend.describe())
    return backend


@contextmanager
def explain_out_of_memory(hint: str) -> Iterator[None]:
    """Convert an out-of-memory error inside this context to a DeviceError that ends in `hint`."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:  # CuPy and RMM raise MemoryErrors
        raise DeviceError(f"Out of memory. {hint}") from error
