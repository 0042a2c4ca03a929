"""Linear cleaning in time: interpolation, detrending, Butterworth filtering and regression.

The steps and their order are those of nilearn's `signal.clean`. Each is a matrix product over many
voxels at once.
"""

from collections.abc import Callable

import numpy as np
import scipy  # imports each subpackage on first use

from gpuvae.config.recipe import CleanSettings
from gpuvae.runtime.linalg import compute_orthonormal_basis

# Maps (n_kept_frames, n_voxels) to the same shape, and may overwrite its argument.
type TemporalFilter = Callable[[np.ndarray], np.ndarray]

_BUTTERWORTH_ORDER = 5
_SEGMENT_FRAMES = 48  # that the recursive filter advances in one matrix product
_SPLINE_SUPPORT = 32  # frames; a cubic spline's weights beyond these are below float32's precision
_MAX_SPLINE_GAP = 10  # frames; across more, a cubic spline's overshoot would dominate the signal
_NOISE_SERIES_COUNT = 256


def _build_projection(design: np.ndarray) -> TemporalFilter:
    """Return a filter that projects out the columns of `design`, in its argument's precision."""
    basis = compute_orthonormal_basis(design / np.maximum(np.abs(design).max(axis=0), 1e-30))
    single_precision_basis = basis.astype(np.float32)

    def project(block: np.ndarray) -> np.ndarray:
        vectors = single_precision_basis if block.dtype == np.float32 else basis
        return np.subtract(block, vectors @ (vectors.T @ block), out=block)

    return project


def build_regression(
    kept_indices: np.ndarray, confounds: np.ndarray | None, detrend: bool
) -> TemporalFilter:
    """Return a filter that removes a linear trend and `confounds` by least squares.

    Args:
        kept_indices: Sorted indices of the frames that the filter receives.
        confounds: (n_frames, n_confounds), with rows for censored frames too.
        detrend: Whether to remove the trend.
    """
    columns = [np.arange(len(kept_indices), dtype=float)[:, None]] if detrend else []
    columns += [] if confounds is None else [confounds[kept_indices]]
    if not columns:
        return lambda block: block
    design = np.hstack(columns)
    # The mean is gone already, but with one column NumPy's product would be several times slower.
    design = np.c_[design - design.mean(axis=0), np.ones(len(design))]
    return _build_projection(design)


def _build_interpolation(
    kept_indices: np.ndarray, censored_indices: np.ndarray
) -> "scipy.sparse.csr_array":
    """Return the (n_censored, n_kept) matrix that interpolates the censored frames."""
    from scipy.interpolate import make_interp_spline  # slow to import

    # Impulses `support` frames apart do not interact, so one spline yields the weights of all.
    support = min(_SPLINE_SUPPORT, len(kept_indices))
    impulses = np.eye(support)[np.arange(len(kept_indices)) % support]
    linear, cubic = (
        make_interp_spline(kept_indices, impulses, k=min(degree, len(kept_indices) - 1))(
            censored_indices
        )
        for degree in (1, 3)
    )
    next_kept = np.searchsorted(kept_indices, censored_indices)
    gap_lengths = kept_indices[next_kept] - kept_indices[next_kept - 1] - 1
    responses = np.where(gap_lengths[:, None] > _MAX_SPLINE_GAP, linear, cubic)
    rows, offsets = np.indices((len(censored_indices), support))
    columns = (next_kept - support // 2).clip(0, len(kept_indices) - support)[:, None] + offsets
    entries = responses[rows, columns % support].ravel(), (rows.ravel(), columns.ravel())
    return scipy.sparse.csr_array(entries, shape=(len(censored_indices), len(kept_indices)))


class _Butterworth:
    """scipy's `sosfiltfilt` along axis 0, several times faster on many series."""

    def __init__(self, clean: CleanSettings, tr: float) -> None:
        from scipy import signal  # slow to import

        cutoffs = [cutoff for cutoff in (clean.high_pass, clean.low_pass) if cutoff]
        band_type = "band" if len(cutoffs) == 2 else "high" if clean.high_pass else "low"
        sections = signal.butter(
            _BUTTERWORTH_ORDER, np.squeeze(cutoffs), band_type, output="sos", fs=1 / tr
        )
        self._pad_length = 3 * (_BUTTERWORTH_ORDER * len(cutoffs) + 1)  # scipy's default
        state_count = 2 * len(sections)
        # The filter is linear, so one matrix maps [state, segment] to [output, next state].
        states, inputs = np.split(np.eye(state_count + _SEGMENT_FRAMES), [state_count])
        outputs, states = signal.sosfilt(sections, inputs, 0, states.reshape(len(sections), 2, -1))
        # At low cutoffs a section's two states nearly cancel, which float32 cannot resolve.
        # Their difference is stored instead of the second.
        to_stored = scipy.linalg.block_diag(
            *([[1, 0], [-section[4] / 2, 1]] for section in sections)
        )
        self._transition = np.vstack([outputs, to_stored @ states.reshape(state_count, -1)])
        self._transition[:, :state_count] @= np.linalg.inv(to_stored)
        self._steady_state = to_stored @ signal.sosfilt_zi(sections).reshape(-1, 1)

    def _filter_forward(self, *parts: np.ndarray) -> np.ndarray:
        """Filter the concatenation of `parts`, starting from the steady state of its first row."""
        first_row = parts[0][0]
        transition = self._transition.astype(first_row.dtype)
        padding = np.zeros((_SEGMENT_FRAMES, len(first_row)))
        buffer = np.vstack([self._steady_state * first_row, *parts, padding], dtype=first_row.dtype)
        frame_count = sum(map(len, parts))
        # Each product leaves the next state directly before the next segment.
        for start in range(0, frame_count, _SEGMENT_FRAMES):
            window = buffer[start : start + len(transition)]
            window[:] = transition @ window
        return buffer[:frame_count]

    def __call__(self, series: np.ndarray) -> np.ndarray:
        pad_length = min(self._pad_length, len(series) - 1)
        before = 2 * series[0] - series[pad_length:0:-1]
        after = 2 * series[-1] - series[-2 : -pad_length - 2 : -1]
        forward = self._filter_forward(before, series, after)
        return self._filter_forward(forward[::-1])[::-1][pad_length:-pad_length]


def build_band_pass(
    kept_indices: np.ndarray, confounds: np.ndarray | None, clean: CleanSettings, tr: float
) -> TemporalFilter:
    """Return a filter that applies `clean`'s band, and then regresses out the filtered confounds.

    Censored frames between kept ones are interpolated for the filter, and dropped again. Frames
    before the first kept one and after the last are not used.

    Args:
        kept_indices: Sorted indices of the frames that the filter receives; at least two.
        confounds: (n_frames, n_confounds), with rows for censored frames too.
        clean: Settings with `low_pass`, `high_pass` or both below the Nyquist frequency.
        tr: Seconds between frames.
    """
    positions = kept_indices - kept_indices[0]
    frame_count = int(positions[-1]) + 1
    censored_indices = np.setdiff1d(np.arange(frame_count), positions)
    interpolation = _build_interpolation(positions, censored_indices)
    detrend = build_regression(np.arange(frame_count), None, clean.detrend)
    butterworth = _Butterworth(clean, tr)

    def filter_series(block: np.ndarray) -> np.ndarray:
        series = np.empty((frame_count, block.shape[1]), block.dtype)
        series[positions] = block
        series[censored_indices] = interpolation.astype(block.dtype) @ block
        return butterworth(detrend(series))[positions]

    if confounds is None:
        return filter_series
    design = filter_series(confounds[kept_indices] - confounds[kept_indices].mean(axis=0))
    regress = _build_projection(design - design.mean(axis=0))
    return lambda block: regress(filter_series(block))


def count_degrees_of_freedom(
    frame_count: int, regressor_count: int, clean: CleanSettings, tr: float | None
) -> float:
    """Return the degrees of freedom: `frame_count` times the band's fraction, minus regressors.

    The mean and the trend count as regressors, unless a high-pass filter removes them anyway.
    """
    nyquist = 0.5 / (tr or 1)
    band_fraction = ((clean.low_pass or nyquist) - clean.high_pass) / nyquist
    drift_count = 0 if clean.high_pass else 1 + clean.detrend
    return max(0, frame_count * band_fraction - regressor_count - drift_count)


def estimate_degrees_of_freedom(temporal_filter: TemporalFilter, frame_count: int) -> float:
    """Estimate the effective degrees of freedom: 1 / E[r^2] between filtered white noise series.

    Unlike the count, this includes the filter's transients at the ends and at censored frames.
    """
    noise = np.random.default_rng(0).standard_normal((frame_count, _NOISE_SERIES_COUNT), np.float32)
    correlations = np.corrcoef(temporal_filter(noise), rowvar=False)
    return float(1 / np.square(correlations[np.triu_indices(_NOISE_SERIES_COUNT, 1)]).mean())
