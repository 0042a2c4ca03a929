"""The linear probe: ridge regression, tuned by marginal likelihood."""

from collections.abc import Sequence

import numpy as np

from gpuvae import label_encoding
from gpuvae.config.recipe import Recipe
from gpuvae.feature_extractors.base import FeatureBlocks, average_rows_by_group
from gpuvae.probes.base import FittedLinearProbe, Labels, Probe, ProbeInputs, ProbeResult
from gpuvae.probes.ridge.fit import RidgeFit, fit_ridge
from gpuvae.runtime.arrays import Array, get_array_module
from gpuvae.runtime.backend import Backend


def _build_probe_result(
    fit: RidgeFit, labels: Labels, blocks: FeatureBlocks, train: np.ndarray
) -> ProbeResult:
    """Convert a `RidgeFit` to a `ProbeResult`. `blocks` have one row for each sample."""
    xp = get_array_module(labels.encoded)
    observed = labels.encoded[:, 0]
    mean = observed.mean(axis=0)

    def predict_held_out() -> tuple[np.ndarray, Array]:
        held_out_labels = observed[xp.asarray(fit.loo_indices)]
        loo_mean = (observed.sum(axis=0) - held_out_labels) / (len(observed) - 1)
        centred = held_out_labels - fit.loo_residuals - loo_mean
        return fit.loo_indices, label_encoding.decode_predictions(
            centred, loo_mean, labels.n_classes
        )

    def build_fitted_probe() -> FittedLinearProbe:
        intercept = label_encoding.decode_predictions(0 * mean, mean, labels.n_classes)
        gain = (
            label_encoding.decode_predictions(xp.ones_like(mean), mean, labels.n_classes)
            - intercept
        )
        weights = {}
        for name, factor in fit.block_factors.items():
            rows = blocks[name][xp.asarray(train)]
            centre = rows.mean(axis=0)
            rows -= centre
            weights[name] = rows.T @ fit.dual_coefficients.astype(rows.dtype) * (factor * gain)
            intercept = intercept - centre @ weights[name]
        return FittedLinearProbe(weights, intercept)

    predicted = label_encoding.decode_predictions(
        fit.centred_predictions, labels.encoded.mean(axis=0), labels.n_classes
    )
    return ProbeResult(predicted, predict_held_out, build_fitted_probe, fit.smoother)


def _fit_ridge_probe(
    inputs: ProbeInputs, targets: Sequence[Labels], recipe: Recipe, backend: Backend
) -> list[ProbeResult]:
    """Fit ridge regression for each target on the samples' mean features."""
    # For a linear model, the mean of the scans' predictions is the prediction of their mean.
    blocks = {
        name: average_rows_by_group(block, inputs.sample_indices)
        for name, block in inputs.blocks.items()
    }
    encoded = [labels.encoded for labels in targets]
    fits = fit_ridge(
        blocks,
        inputs.train,
        inputs.test,
        encoded,
        [labels.nuisance for labels in targets],
        inputs.block_combinations,
        inputs.smoother_indices,
    )
    pairs = zip(fits, targets, strict=True)
    return [_build_probe_result(fit, labels, blocks, inputs.train) for fit, labels in pairs]


RIDGE = Probe(
    description="ridge regression, tuned by marginal likelihood",
    feature_purpose="summary",
    fit=_fit_ridge_probe,
    load_fitted_probe=FittedLinearProbe.from_arrays,
    supports_refit=True,
)
