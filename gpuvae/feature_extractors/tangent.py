"""Covariance of latent time series, and its tangent-space coordinates."""

import math
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from gpuvae.config.recipe import ProbeSettings
from gpuvae.feature_extractors.base import FeatureBlocks, FeatureExtractor, ViewLatents
from gpuvae.feature_extractors.matrix_logarithm import compute_log1p
from gpuvae.indexing import sample_evenly
from gpuvae.runtime.arrays import Array, get_array_module
from gpuvae.runtime.backend import eigh
from gpuvae.runtime.threads import map_in_threads

SHRINKAGE = 0.3  # towards the identity, as a scan has few frames for its covariance
WHITENING_FLOOR = 1.0  # multiple of the mean variance added before whitening, to limit its gain
_UNSEGMENTED_WHITENING_FLOOR = 0.3  # as in format 1, whose predictors are refitted on opening
_LEGACY_SEGMENT_OVERLAP = 3  # of saved features whose state has no `overlap`
_MIN_AUTOCORRELATION = 0.1  # at lag 1, from which adjacent frames are averaged
_MAX_AUTOCORRELATION_SCANS = 64
_MIN_SMOOTHED_FRAMES = 16
_MIN_SEGMENT_FRACTION = 0.75  # the shortest new scan that gives comparable features
_MAX_CHUNK_VALUES = 2**24
_CPU_CHUNK_DIVISOR = 48  # CPU chunks are smaller, to fit in a core's cache


def _chunk_spans(spans: np.ndarray, length: int, values_per_span: int) -> list[np.ndarray]:
    """Return the indices of the spans with `length` rows, split into memory-bounded chunks."""
    indices = np.flatnonzero(spans[:, 1] == length)
    chunk_size = max(1, _MAX_CHUNK_VALUES // values_per_span)
    return np.split(indices, range(chunk_size, len(indices), chunk_size))


def iterate_covariances(rows: Array, spans: np.ndarray) -> Iterator[tuple[np.ndarray, Array]]:
    """Yield chunks of span indices, with the covariances (n, latent_dim, latent_dim) of their rows.

    `spans` (n_spans, 2) holds each span's first row and length.
    """
    xp = get_array_module(rows)
    latent_dim = rows.shape[1]
    for length in np.unique(spans[:, 1]).tolist():
        for span_indices in _chunk_spans(spans, length, latent_dim * max(latent_dim, length)):
            series = rows[xp.asarray(spans[span_indices, :1] + np.arange(length))]
            series -= series.mean(axis=1, keepdims=True)
            yield span_indices, series.swapaxes(1, 2) @ series / length


def _map_eigenvalues(function: Callable[[Array], Array], matrices: Array) -> Array:
    """Return symmetric `matrices` with `function` applied to their eigenvalues."""
    values, vectors = eigh(matrices)
    return (vectors * function(values)[..., None, :]) @ vectors.swapaxes(-1, -2)


def _compute_mean_covariance(rows: Array, spans: np.ndarray) -> Array:
    return sum(
        covariances.sum(axis=0) for _, covariances in iterate_covariances(rows, spans)
    ) / len(spans)


def _compute_autocorrelation(rows: Array, spans: np.ndarray) -> float:
    """Return the variance-weighted lag-1 autocorrelation of the latents, in a sample of `spans`."""
    xp = get_array_module(rows)
    sums = xp.zeros(2)
    for start, length in spans[sample_evenly(np.arange(len(spans)), _MAX_AUTOCORRELATION_SCANS)]:
        series = rows[start : start + length] - rows[start : start + length].mean(axis=0)
        sums += xp.stack([xp.vdot(series[1:], series[:-1]), xp.vdot(series, series)])
    return float(sums[0] / (sums[1] + 1e-30))


def _compute_whitening_matrix(reference: Array, floor: float) -> Array:
    """Return `(reference + floor * mean_eigenvalue * identity) ** -0.5`, as a matrix power."""
    return _map_eigenvalues(
        lambda values: (values + floor * values.mean() + 1e-20) ** -0.5, reference
    )


def _vectorize_matrices(matrices: Array) -> Array:
    """Flatten symmetric matrices to their weighted lower triangles, in nilearn's order."""
    xp = get_array_module(matrices)
    latent_dim = matrices.shape[1]
    lower = np.tril_indices(latent_dim)
    flat_indices = xp.asarray(np.ravel_multi_index(lower, (latent_dim, latent_dim)))
    weights = xp.asarray(np.where(lower[0] == lower[1], 0.5**0.5, 1), dtype=matrices.dtype)
    return matrices.reshape(len(matrices), -1).take(flat_indices, axis=1) * weights


def _compute_logarithms(matrices: Array, shrinkage: float) -> Array:
    """Return the matrix logarithms of `matrices`, after shrinkage towards the identity."""
    xp = get_array_module(matrices)
    return _map_eigenvalues(lambda values: xp.log((1 - shrinkage) * values + shrinkage), matrices)


def compute_tangent_features(
    rows: Array, spans: np.ndarray, whitening: Array, shrinkage: float = SHRINKAGE
) -> Array:
    """Return the vectorised matrix logarithm of each span's whitened covariance.

    `rows` is (n_volumes, d), `spans` (n_spans, 2) holds first rows and lengths, and `whitening` is
    (d, d). The result is (n_spans, d * (d + 1) / 2).
    """
    xp = get_array_module(rows)
    latent_dim = rows.shape[1]
    features = xp.empty((len(spans), latent_dim * (latent_dim + 1) // 2), dtype=rows.dtype)
    for span_indices, covariances in iterate_covariances(rows, spans):
        features[xp.asarray(span_indices)] = _vectorize_matrices(
            _compute_logarithms(whitening @ covariances @ whitening, shrinkage)
        )
    return features


def _compute_mean_logarithms(segments: Array) -> Array:
    """Return each scan's mean matrix logarithm of its segments' covariances.

    `segments` (n_scans, n_segments, length, latent_dim) is scaled so that a segment's shrunk
    covariance is `SHRINKAGE * (identity + segment.T @ segment)`.
    """
    xp = get_array_module(segments)
    n, count, length, latent_dim = segments.shape
    flat = segments.reshape(n * count, length, latent_dim)
    if length >= latent_dim:
        logarithms = compute_log1p(flat.swapaxes(1, 2) @ flat)
        sums = logarithms.reshape(n, count, latent_dim, latent_dim).sum(axis=1)
    else:
        # For a short segment S, log(I + S'S) = S' (log(I + G) / G) S, with the smaller G = SS'.
        weighted = compute_log1p(flat @ flat.swapaxes(1, 2), divide=True) @ flat
        sums = flat.reshape(n, -1, latent_dim).swapaxes(1, 2) @ weighted.reshape(n, -1, latent_dim)
    return sums / count + math.log(SHRINKAGE) * xp.eye(latent_dim, dtype=sums.dtype)


def compute_segment_tangent_features(
    rows: Array,
    spans: np.ndarray,
    whitening: Array,
    length: int,
    total_variance: float,
    overlap: int = 1,
    is_smoothed: bool = False,
) -> Array:
    """Return tangent features averaged over evenly spaced segments of `length` frames.

    A fixed length keeps the features independent of scan length. The effects of detrending and
    z-scoring also depend on scan length, so each segment is detrended, and its whitened variance is
    scaled to `total_variance`. Shapes are as in `compute_tangent_features`.

    Segments start at most `length / overlap` frames apart. With `is_smoothed`, their adjacent
    frames are averaged, which attenuates white noise more than the slow BOLD signal.
    """
    xp = get_array_module(rows)
    latent_dim = rows.shape[1]
    features = xp.empty((len(spans), latent_dim * (latent_dim + 1) // 2), dtype=rows.dtype)

    def get_segment_offsets(frame_count: int) -> np.ndarray:
        """Return the frame offsets (n_segments, segment length) for a scan of this length."""
        segment_length = min(length, frame_count)
        count = 1 + math.ceil(overlap * (frame_count - segment_length) / segment_length)
        starts = np.linspace(0, frame_count - segment_length, count).round().astype(int)
        return starts[:, None] + np.arange(segment_length)

    def compute_chunk(span_indices: np.ndarray) -> None:
        """Write the features of the given spans, which have equal lengths, into `features`."""
        frame_count = spans[span_indices[0], 1]
        offsets = get_segment_offsets(frame_count)
        series = rows[xp.asarray(spans[span_indices, :1] + np.arange(frame_count))] @ whitening
        if is_smoothed and frame_count > 2:
            series, offsets = series[:, :-1] + series[:, 1:], offsets[:, :-1]
        segment_length = offsets.shape[1]
        basis = np.linalg.qr(
            np.vander(np.arange(segment_length) * 1.0, 2 if segment_length > 3 else 1)
        )[0]
        trend = xp.asarray(basis, dtype=rows.dtype)
        segments = series.take(xp.asarray(offsets), axis=1)
        segments -= trend @ (trend.T @ segments)
        variance = xp.square(segments).sum(axis=(2, 3), keepdims=True)
        segments *= xp.sqrt(total_variance * (1 / SHRINKAGE - 1) / xp.maximum(variance, 1e-30))
        features[xp.asarray(span_indices)] = _vectorize_matrices(_compute_mean_logarithms(segments))

    values_per_segment = (
        latent_dim * max(latent_dim, length) * (_CPU_CHUNK_DIVISOR if xp is np else 1)
    )
    lengths = np.unique(spans[:, 1]).tolist()
    chunks = [
        chunk
        for n in lengths
        for chunk in _chunk_spans(spans, n, len(get_segment_offsets(n)) * values_per_segment)
    ]
    list(map_in_threads(compute_chunk, chunks, xp is np))
    return features


class TangentExtractor(FeatureExtractor):
    """Project each scan's latent covariance to the tangent space at the training mean."""

    name = label = "tangent"
    methods_sentence = (
        "The latent time series of each scan were summarised by their covariance, projected into "
        "the tangent space at the training participants' mean (Varoquaux et al., 2010)."
    )

    @classmethod
    def fit(cls, training: ViewLatents, settings: ProbeSettings) -> Self:
        reference = _compute_mean_covariance(training.rows, training.spans)
        length = settings.segment_frames
        floor = WHITENING_FLOOR if length else _UNSEGMENTED_WHITENING_FLOOR
        whitening = _compute_whitening_matrix(reference, floor)
        if length == "auto":
            length = training.spans[:, 1].min()
        total_variance = get_array_module(whitening).trace(whitening @ reference @ whitening)
        is_smoothed = (
            length >= _MIN_SMOOTHED_FRAMES
            and _compute_autocorrelation(training.rows, training.spans) > _MIN_AUTOCORRELATION
        )
        return cls(
            {
                "whitening": whitening,
                "length": np.array(length),
                "total": np.array(float(total_variance)),
                "overlap": np.array(1),
                "smoothed": np.array(int(is_smoothed)),
            }
        )

    @property
    def min_frames(self) -> int:
        return int(_MIN_SEGMENT_FRACTION * int(self.state["length"]))

    def __call__(self, latents: ViewLatents) -> FeatureBlocks:
        whitening = self.state["whitening"]
        if length := int(self.state["length"]):
            features = compute_segment_tangent_features(
                latents.rows,
                latents.spans,
                whitening,
                length,
                float(self.state["total"]),
                int(self.state.get("overlap", _LEGACY_SEGMENT_OVERLAP)),
                bool(self.state.get("smoothed", False)),
            )
            return {"": features}
        return {"": compute_tangent_features(latents.rows, latents.spans, whitening)}
