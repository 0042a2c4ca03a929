"""Stand-ins for CuPy, cuML and cuDF that compute with NumPy, scikit-learn and pandas.

They reject what the real libraries reject: each array call must match CuPy's signature and take no
host array. Torch stays on the CPU, so its devices, streams and memory are not checked.
"""

import contextlib
import importlib
import inspect
import sys
from collections import Counter
from types import ModuleType, SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import pandas as pd
import rmm
import torch

from gpuvae.runtime import arrays, backend

host_copies = Counter()  # the number of values copied to the host, by calling module
host_copy_shapes = []
fitted_estimators = set()  # the names of the estimators that were fitted


def _unwrap(value, allow_host=False):
    """Return `value` with DeviceArrays replaced by NumPy arrays. Host arrays need `allow_host`."""
    if isinstance(value, DeviceArray):
        return value._values
    if isinstance(value, np.ndarray | torch.Tensor) and not allow_host:
        raise TypeError(f"CuPy was given a host {type(value).__name__}")
    if isinstance(value, list | tuple):
        return (
            [_unwrap(item, allow_host) for item in value]
            if isinstance(value, list)
            else tuple(_unwrap(item, allow_host) for item in value)
        )
    return value


def _wrap(value):
    """Return `value` with NumPy arrays and scalars as DeviceArrays. CuPy has no scalars."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf":
            raise TypeError(f"CuPy does not support dtype {value.dtype}")
        return DeviceArray(np.asarray(value))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_wrap, value))
    return value


def _wrap_function(function, reference=None):
    """Wrap a NumPy `function` to take and return DeviceArrays, with `reference`'s signature."""
    try:
        signature = inspect.signature(reference)
    except (TypeError, ValueError):  # compiled functions have no signature
        signature = None

    def call(*arguments, **kwargs):
        if signature:
            signature.bind(*arguments, **kwargs)
        kwargs = {name: _unwrap(value) for name, value in kwargs.items()}
        return _wrap(function(*_unwrap(arguments), **kwargs))

    return call


class DeviceArray:
    """A stand-in for `cupy.ndarray` that counts copies to the host in `host_copies`."""

    __hash__ = None

    def __init__(self, values):
        self._values = values

    def get(self):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in (arrays.__name__, backend.__name__):
            frame = frame.f_back
        host_copies[frame.f_globals["__name__"]] += self._values.size
        host_copy_shapes.append(self._values.shape)
        return self._values.copy()

    def __array__(self, *_, **__):
        raise TypeError("CuPy allows no implicit conversion to NumPy")

    def __array_ufunc__(self, ufunc, method, *arguments, **kwargs):
        return _wrap_function(getattr(ufunc, method))(*arguments, **kwargs)

    def __dlpack__(self, **kwargs):
        if min(self._values.strides, default=0) < 0:
            raise ValueError("torch does not support negative strides")
        return self._values.__dlpack__(**kwargs)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def __getitem__(self, index):
        return _wrap(self._values[_unwrap(index, allow_host=True)])

    def __setitem__(self, index, value):
        self._values[_unwrap(index, allow_host=True)] = _unwrap(value)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        cupy_attribute = getattr(cupy.ndarray, name)
        numpy_attribute = getattr(np.ndarray, name)
        if not callable(numpy_attribute):
            return _wrap(getattr(self._values, name))
        return lambda *arguments, **kwargs: _wrap_function(numpy_attribute, cupy_attribute)(
            self, *arguments, **kwargs
        )


def _build_operator(name):
    """Build the DeviceArray special method `name`, such as `__add__`."""

    def method(self, *operands):
        if any(isinstance(operand, list) for operand in operands):
            raise TypeError("CuPy does not support arithmetic with lists")
        return _wrap(getattr(self._values, name)(*_unwrap(operands)))

    return method


_BINARY_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
)
_OTHER_OPERATORS = (
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "neg",
    "abs",
    "invert",
    "len",
    "bool",
    "int",
    "float",
)
for _name in (
    *(prefix + name for name in _BINARY_OPERATORS for prefix in ("", "r", "i")),
    *_OTHER_OPERATORS,
):
    setattr(DeviceArray, f"__{_name}__", _build_operator(f"__{_name}__"))


def _asarray(values, **kwargs):
    if isinstance(values, DeviceArray):
        return DeviceArray(np.asarray(values._values, **kwargs))
    return _wrap(np.array(values, **kwargs))  # a copy, like a host-to-device transfer


class _DeviceModule(ModuleType):
    """A stand-in for a CuPy module, with the functions that both it and NumPy's module have."""

    def __init__(self, numpy_module, cupy_module):
        super().__init__(cupy_module.__name__)
        self._numpy_module = numpy_module
        self._cupy_module = cupy_module

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        numpy_attribute = getattr(self._numpy_module, name)
        cupy_attribute = getattr(self._cupy_module, name)
        if isinstance(numpy_attribute, ModuleType):
            return _DeviceModule(numpy_attribute, cupy_attribute)
        if name == "asarray":
            return _asarray
        if name == "from_dlpack":
            return lambda tensor: DeviceArray(np.from_dlpack(tensor))
        call = _wrap_function(numpy_attribute, cupy_attribute)
        if name == "add":
            call.at = _wrap_function(numpy_attribute.at)
        return call


def _has_attribute(estimator_class, attribute):
    """Return whether the class defines `attribute`, or assigns it in a method such as `fit`."""
    if attribute in dir(estimator_class):
        return True
    # Fitting requires a GPU, so fitted attributes are looked up in cuML's source.
    for base in estimator_class.__mro__:
        with contextlib.suppress(OSError, TypeError):  # compiled classes have no source
            if f"self.{attribute} = " in inspect.getsource(base):
                return True
    return False


def _build_estimator_class(module, name):
    """Build a stand-in for `cuml.<module>.<name>` that rejects what the real class lacks."""

    class Estimator:
        def __init__(self, output_type, method=None, **arguments):
            self._cuml_class = getattr(importlib.import_module(f"cuml.{module}"), name)
            cuml_arguments = {"output_type": output_type, **arguments}
            cuml_arguments |= {"method": method} if method else {}
            parameters = self._cuml_class(**cuml_arguments).get_params()
            if not cuml_arguments.items() <= parameters.items():
                raise TypeError(f"cuML's {name} stores {parameters}, given {cuml_arguments}")
            if name == "TSNE" and method not in ("fft", "exact"):
                raise ValueError("cuML's barnes_hut can hang")
            self._sklearn_estimator = getattr(importlib.import_module(f"sklearn.{module}"), name)(
                **arguments
            )

        def __getattr__(self, attribute):
            if not _has_attribute(self._cuml_class, attribute):
                raise AttributeError(f"cuML's {name} has no attribute '{attribute}'")
            if attribute in ("partial_fit", "fit_transform"):
                fitted_estimators.add(name)
            value = getattr(self._sklearn_estimator, attribute)
            return _wrap_function(value) if callable(value) else _wrap(value)

        def fit(self, features, *arguments):
            if module == "svm" and not features.var():
                raise ZeroDivisionError("cuML scales gamma by 1 / X.var()")
            fitted_estimators.add(name)
            _wrap_function(self._sklearn_estimator.fit, self._cuml_class().fit)(
                features, *arguments
            )

    return Estimator


class DeviceTable:
    """A stand-in for `cudf.DataFrame`, limited to construction, `insert`, `len` and `to_pandas`."""

    def __init__(self, data, columns=None):
        if isinstance(data, dict):
            data = {name: _unwrap(column, allow_host=True) for name, column in data.items()}
        self._table = pd.DataFrame(_unwrap(data, allow_host=True), columns=columns)
        for name, column in self._table.select_dtypes(object, exclude=str).items():
            if len(set(map(type, column.dropna()))) > 1:
                raise TypeError(f"cuDF does not support mixed types in column '{name}'")

    def insert(self, index, name, column):
        self._table.insert(index, name, column)

    def to_pandas(self):
        return self._table

    def __len__(self):
        return len(self._table)


def _build_rmm_resources():
    """Build mocks with the signatures of `rmm.mr`, whose real objects require a driver."""
    resources = mock.create_autospec(rmm.mr)
    resources.CudaMemoryResource = type("CudaMemoryResource", (), {})
    current = resources.get_current_device_resource
    current.return_value = resources.CudaMemoryResource()
    resources.set_current_device_resource.side_effect = lambda new: setattr(
        current, "return_value", new
    )
    return resources


def install(monkeypatch):
    """Make the `cpu` backend use the stand-ins until `monkeypatch` is undone, and return them."""
    modules = {"cupy": _DeviceModule(np, cupy), "cudf": SimpleNamespace(DataFrame=DeviceTable)}
    modules["rmm.mr"] = _build_rmm_resources()
    for name, (module, _) in backend.ESTIMATORS.items():
        estimators = modules.setdefault(f"cuml.{module}", SimpleNamespace())
        setattr(estimators, name, _build_estimator_class(module, name))

    def import_module(name):
        return modules.get(name) or importlib.import_module(name)

    patched = SimpleNamespace(util=importlib.util, import_module=import_module)
    for runtime_module in (arrays, backend):
        monkeypatch.setattr(runtime_module, "importlib", patched)
    monkeypatch.setattr(
        backend, "HOST", backend.Backend(torch.device("cpu"), "cupy", "cuml", "cudf")
    )
    backend.select_backend.cache_clear()
    return modules
