"""Encode labels as regression columns, and decode probes' outputs as predictions.

Predictions are (n, 1) values for regression, and (n, n_classes) scores for more than two classes.
For two classes they are (n, 1) scores, positive where class 1 is more likely given equal priors.
"""

from gpuvae.runtime.arrays import Array, get_array_module


def encode_labels(values: Array, n_classes: int) -> Array:
    """Encode `values` (n, ...) as float64 columns (n, ..., k): one-hot if `n_classes` > 2."""
    xp = get_array_module(values)
    return (values[..., None] == xp.arange(n_classes) if n_classes > 2 else values[..., None]) * 1.0


def decode_predictions(centred: Array, training_mean: Array, n_classes: int) -> Array:
    """Convert regression outputs that are centred on `training_mean` (k,) to predictions."""
    if n_classes > 2:
        return centred / get_array_module(centred).maximum(training_mean, 1e-12)
    return centred if n_classes else centred + training_mean
