"""Selection of CuPy, cuML and cuDF, and cuML's special cases, on the stand-in."""

from unittest import mock

import numpy as np
import pytest

from gpuvae.probes.svm import predict_svm
from gpuvae.probes.tuning import ScanProblem
from gpuvae.runtime import backend

pytest.importorskip("cupy")
import stand_in

HOST = backend.HOST


@pytest.fixture
def libraries(monkeypatch):
    yield stand_in.install(monkeypatch)
    backend.select_backend.cache_clear()


def get_library_names(selected):
    return selected.array_library, selected.estimator_library, selected.table_library


def test_working_libraries_are_selected_with_one_rmm_pool(libraries):
    selected = backend.add_working_libraries(HOST)
    assert get_library_names(selected) == ("cupy", "cuml", "cudf")
    assert not selected.library_failures
    resources = libraries["rmm.mr"]
    resources.PoolMemoryResource.assert_called_once()
    assert resources.get_current_device_resource() is resources.PoolMemoryResource.return_value


def test_user_configured_rmm_resource_is_kept(libraries):
    resources, configured = libraries["rmm.mr"], object()
    resources.set_current_device_resource(configured)
    backend.add_working_libraries(HOST)
    assert resources.get_current_device_resource() is configured


@pytest.mark.parametrize(
    ("module", "attribute", "expected"),
    [
        ("cupy", "from_dlpack", ("numpy", "sklearn", "pandas")),
        ("cuml.manifold", "TSNE", ("cupy", "sklearn", "cudf")),
        ("cudf", "DataFrame", ("cupy", "cuml", "pandas")),
    ],
)
def test_failing_library_falls_back_to_host(libraries, caplog, module, attribute, expected):
    setattr(libraries[module], attribute, mock.Mock(side_effect=RuntimeError("no kernel image")))
    selected = backend.add_working_libraries(HOST)
    assert get_library_names(selected) == expected
    (failure,) = selected.library_failures
    assert failure.startswith(module[:4])
    assert "no kernel image" in failure
    assert caplog.messages == [failure]


@pytest.mark.parametrize(("class_count", "expected"), [(0, 0.5), (2, 0)])
def test_svm_predicts_a_constant_from_constant_features(libraries, class_count, expected):
    selected = backend.select_backend("cpu")
    features = selected.xp.zeros((8, 3), dtype="float32")
    problem = ScanProblem(
        features, features[:2], np.arange(8) % 2.0, np.ones(8), np.arange(8), class_count
    )
    np.testing.assert_array_equal(
        predict_svm(problem, 1, selected, "linear").get(), [[expected]] * 2
    )
