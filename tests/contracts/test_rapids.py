"""Check gpuvae's assumptions about cuML, cuDF and CuPy on the real packages, without a GPU."""

import ast
import inspect
import operator
import re
from pathlib import Path

import pytest

from gpuvae.runtime.backend import ESTIMATORS, build_estimator

cuml, cudf, cupy = (pytest.importorskip(name) for name in ("cuml", "cudf", "cupy"))

SOURCE_TREES = [
    ast.parse(path.read_text()) for path in (Path(__file__).parents[2] / "gpuvae").rglob("*.py")
]
CALLS = [node for tree in SOURCE_TREES for node in ast.walk(tree) if isinstance(node, ast.Call)]
# For each estimator: example arguments, and the methods and attributes that gpuvae requires.
# test_stand_in.py checks the arguments and attributes that commands actually use against cuML.
REQUIRED_API = {
    "SVC": ({"C": 1.0, "kernel": "linear"}, ["fit", "decision_function", "coef_"]),
    "SVR": ({"C": 1.0, "kernel": "rbf"}, ["fit", "predict", "coef_"]),
    "KNeighborsRegressor": ({"n_neighbors": 5}, ["fit", "predict"]),
    "IncrementalPCA": (
        {"n_components": 4},
        ["partial_fit", "mean_", "components_", "explained_variance_"],
    ),
    "TSNE": (
        {"perplexity": 5.0, "max_iter": 500, "angle": 0.8, "random_state": 0},
        ["fit_transform"],
    ),
}


def test_versions_match_environment_yml():
    assert cuml.__version__.startswith("26.10")
    assert cudf.__version__.startswith("26.10")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_cuml_estimator_has_required_arguments_and_attributes(name):
    arguments, attributes = REQUIRED_API[name]
    estimator = build_estimator("cuml", name, **arguments)
    assert (
        ESTIMATORS[name][1] | arguments | {"output_type": "cupy"}
    ).items() <= estimator.get_params().items()
    for attribute in attributes:
        if attribute == "coef_":
            assert isinstance(getattr(type(estimator), attribute), property)
        elif attribute.endswith("_"):  # set by fitting, which needs a GPU
            assert re.search(rf"self\.{attribute} = ", inspect.getsource(type(estimator)))
        else:
            assert callable(getattr(estimator, attribute))
    if name.startswith("SV"):
        assert list(inspect.signature(estimator.fit).parameters)[:3] == ["X", "y", "sample_weight"]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_cuml_estimator_rejects_unknown_argument(name):
    arguments = {f"{key}s": value for key, value in REQUIRED_API[name][0].items()}
    with pytest.raises(TypeError, match="unexpected keyword"):
        build_estimator("cuml", name, **arguments)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_cuml_parameters_that_affect_results_match_scikit_learn(name):
    cuml_parameters, sklearn_parameters = (
        build_estimator(library, name, **REQUIRED_API[name][0]).get_params()
        for library in ("cuml", "sklearn")
    )
    differing = {
        key
        for key in cuml_parameters.keys() & sklearn_parameters.keys()
        if cuml_parameters[key] != sklearn_parameters[key]
    }
    # decision_function_shape only affects multiclass SVC, and each library's t-SNE selects its
    # learning_rate and method.
    assert differing <= {"decision_function_shape", "learning_rate", "method"}
    assert cuml_parameters.get("method") != "barnes_hut"


def test_cupy_has_every_function_called_on_the_array_module():
    function_names = {
        match[1]
        for call in CALLS
        if (
            match := re.search(
                r"(?:\bxp|get_array_module\(\w+\))\.([\w.]+)$", ast.unparse(call.func)
            )
        )
    }
    assert {"linalg.eigh", "add.at", "from_dlpack"} <= function_names
    assert all(callable(operator.attrgetter(name)(cupy)) for name in function_names)


def test_cudf_dataframe_has_required_methods():
    assert next(iter(inspect.signature(cudf.DataFrame).parameters)) == "data"
    for method in ("to_pandas", "merge", "groupby", "head", "query"):
        assert callable(getattr(cudf.DataFrame, method))
