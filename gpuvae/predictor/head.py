"""The feature extractors and per-target probes that one fold fitted on its encoder's latents."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from gpuvae.cohort.numeric_parsing import is_age_header
from gpuvae.cohort.variables import Variable
from gpuvae.io import extract_group, flatten_groups
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.probes import PROBES
from gpuvae.probes.base import FittedProbe, Labels, ProbeResult
from gpuvae.runtime.arrays import Array, to_host
from gpuvae.runtime.backend import Backend

_CALIBRATION_ALPHA = 0.2  # keeps probabilities away from 0 and 1 if the classes are separable


def fit_age_bias(
    target: Variable, labels: Labels, result: ProbeResult
) -> tuple[float, float] | None:
    """Return the slope and intercept of held-out training age gaps regressed on age.

    Returns None unless `target` is a numeric age.
    """
    if target.classes or not is_age_header(target.name):
        return None
    indices, predicted = result.predict_held_out()
    ages = labels.values[indices]
    gaps = to_host(predicted)[:, 0] - ages
    slope = float(np.mean((ages - ages.mean()) * gaps) / max(ages.var(), 1e-30))
    return slope, float(np.mean(gaps - slope * ages))


def fit_calibration(labels: Labels, result: ProbeResult) -> np.ndarray:
    """Fit Platt scaling on held-out training predictions, or fall back to the class priors.

    Returns:
        (k + 1, n_classes) coefficients of each class's logit. The last row is the intercept.
    """
    from sklearn.linear_model import LogisticRegression  # slow to import

    indices, predicted = result.predict_held_out()
    scores = to_host(predicted)
    classes = labels.values[indices].astype(int)
    coefficients = np.zeros((scores.shape[1] + 1, labels.n_classes))
    coefficients[-1] = np.log(
        np.bincount(labels.values.astype(int), minlength=labels.n_classes) + 0.5
    )
    std = scores.std(axis=0)
    if len(set(classes)) < labels.n_classes or not std.all():
        return coefficients
    centre = scores.mean(axis=0)
    logistic = LogisticRegression(alpha=_CALIBRATION_ALPHA).fit((scores - centre) / std, classes)
    slopes = logistic.coef_.T / std[:, None]
    # Without signal, held-out scores are anticorrelated with the labels, but new scores are not.
    if np.trace(slopes) > 0:
        coefficients[:] = 0
        coefficients[:, -slopes.shape[1] :] = np.vstack(
            [slopes, logistic.intercept_ - centre @ slopes]
        )
    return coefficients


def compute_probabilities(predicted: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """Return class probabilities (n, n_classes) for `predicted` (n, k), by `fit_calibration`."""
    return np.asarray(softmax(predicted @ calibration[:-1] + calibration[-1], axis=1))


@dataclass(frozen=True, eq=False)
class FittedTarget:
    """One target's fitted probe, with its probability calibration or age bias."""

    fitted_probe: FittedProbe
    calibration: np.ndarray | None  # from `fit_calibration`, for classes
    age_bias: tuple[float, float] | None

    @classmethod
    def from_result(
        cls, target: Variable, labels: Labels, result: ProbeResult
    ) -> "FittedTarget | None":
        """Build the fitted target, or return None if the probe requires its training data."""
        if result.build_fitted_probe is None:
            return None
        calibration = fit_calibration(labels, result) if target.classes else None
        return cls(result.build_fitted_probe(), calibration, fit_age_bias(target, labels, result))


@dataclass(frozen=True, eq=False)
class FoldPredictor:
    """One fold's feature extractors, and a fitted probe for each target."""

    probe: str
    features: FeatureSet
    targets: dict[str, FittedTarget]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted arrays, on the host."""
        # In the saved keys, "rule" is the fitted probe and "logits" is its calibration.
        parts = {"features": self.features.to_arrays()}
        for index, fitted in enumerate(self.targets.values()):
            parts[f"rule {index}"] = fitted.fitted_probe.to_arrays()
            parts[f"target {index}"] = (
                {} if fitted.calibration is None else {"logits": fitted.calibration}
            )
        return {name: to_host(array) for name, array in flatten_groups(parts).items()}

    def to_metadata(self) -> dict[str, Any]:
        """Return the JSON-serialisable values that `from_saved` needs besides the arrays."""
        biases = [[name, fitted.age_bias] for name, fitted in self.targets.items()]
        return {
            "probe": self.probe,
            "features": list(self.features.extractor_names.items()),
            "targets": biases,
        }

    @classmethod
    def from_saved(
        cls, metadata: dict[str, Any], arrays: Mapping[str, np.ndarray], backend: Backend
    ) -> "FoldPredictor":
        """Rebuild a fold predictor on `backend` from `to_metadata` and `to_arrays` output."""

        def extract_to_device(group: str) -> dict[str, Array]:
            return {
                name: backend.xp.asarray(array)
                for name, array in extract_group(group, arrays).items()
            }

        load_probe = PROBES[metadata["probe"]].load_fitted_probe
        assert load_probe is not None
        targets = {
            name: FittedTarget(
                fitted_probe=load_probe(extract_to_device(f"rule {index}"), backend),
                calibration=arrays.get(f"target {index}/logits"),
                age_bias=bias,
            )
            for index, (name, bias) in enumerate(metadata["targets"])
        }
        features = FeatureSet.load(dict(metadata["features"]), extract_to_device("features"))
        return cls(metadata["probe"], features, targets)
