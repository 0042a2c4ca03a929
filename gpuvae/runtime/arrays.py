"""Helpers for arrays and tables that may be on the host or on the GPU."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

type Array = Any  # numpy.ndarray or cupy.ndarray
type Table = Any  # pandas.DataFrame or cudf.DataFrame


def get_array_module(array: Array) -> ModuleType:
    """Return the module that `array` belongs to: NumPy or CuPy."""
    return np if isinstance(array, np.ndarray | np.generic) else importlib.import_module("cupy")


def to_host(array: Array) -> np.ndarray:
    """Return a NumPy or CuPy `array` as a NumPy array, copying it from the GPU if necessary."""
    return np.asarray(array) if get_array_module(array) is np else array.get()


def to_pandas(table: Table) -> pd.DataFrame:
    """Return a pandas or cuDF `table` as a pandas DataFrame."""
    dataframe: pd.DataFrame = table if isinstance(table, pd.DataFrame) else table.to_pandas()
    return dataframe
