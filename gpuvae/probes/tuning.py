"""Feature scaling and inner cross-validation for the probes that are fitted on individual scans."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpuvae.cohort.splits import assign_groups_to_folds
from gpuvae.feature_extractors.base import FeatureBlocks, average_rows_by_group
from gpuvae.io import extract_group, flatten_groups
from gpuvae.metrics import compute_metric, list_metrics
from gpuvae.probes.base import Labels, ProbeInputs, ProbeResult
from gpuvae.runtime.arrays import Array, get_array_module

_INNER_FOLD_COUNT = 3


@dataclass(frozen=True, eq=False)
class BlockScaler:
    """Centres feature blocks, and scales them to equal total variance."""

    centres: FeatureBlocks
    scales: FeatureBlocks  # scalars

    @classmethod
    def fit(cls, blocks: FeatureBlocks, scale_jointly: bool = True) -> "BlockScaler":
        """Fit a total variance of 1 over all blocks if `scale_jointly`, or else in each block."""
        block_count = len(blocks) if scale_jointly else 1
        centres = {name: block.mean(axis=0) for name, block in blocks.items()}
        scales = {n: (block.var(axis=0).sum() * block_count) ** 0.5 for n, block in blocks.items()}
        # A constant block gets a scale of 1.
        return cls(centres, {name: scale + (scale == 0) for name, scale in scales.items()})

    def scale_blocks(self, blocks: FeatureBlocks) -> FeatureBlocks:
        """Return the fitted blocks of `blocks`, each centred and scaled."""
        return {
            name: (blocks[name] - centre) / self.scales[name]
            for name, centre in self.centres.items()
        }

    def __call__(self, blocks: FeatureBlocks) -> Array:
        """Return the scaled blocks as float32, concatenated in the order of their names."""
        parts = [block for _, block in sorted(self.scale_blocks(blocks).items())]
        return get_array_module(parts[0]).concatenate(parts, axis=-1).astype("float32")

    def to_arrays(self) -> dict[str, Array]:
        # "sizes" is the saved name of the scales.
        return flatten_groups({"centres": self.centres, "sizes": self.scales})

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "BlockScaler":
        return cls(extract_group("centres", arrays), extract_group("sizes", arrays))


@dataclass(frozen=True, eq=False)
class ScanProblem:
    """Scaled features of training and test scans. Each training scan has its sample's label."""

    train: Array  # (n_train, ...), float32
    test: Array  # (n_test, ...)
    labels: np.ndarray  # (n_train,)
    weights: np.ndarray  # (n_train,): they sum to 1 over each sample's scans
    groups: np.ndarray  # (n_train,): inner folds never split a group
    n_classes: int

    def split_training_scans(self, is_held_out: np.ndarray) -> "ScanProblem":
        """Return the inner problem that tests on the training scans where `is_held_out` is true."""
        xp = get_array_module(self.train)
        return ScanProblem(
            train=self.train[xp.asarray(np.flatnonzero(~is_held_out))],
            test=self.train[xp.asarray(np.flatnonzero(is_held_out))],
            labels=self.labels[~is_held_out],
            weights=self.weights[~is_held_out],
            groups=self.groups[~is_held_out],
            n_classes=self.n_classes,
        )

    def assign_inner_folds(self, fold_count: int, seed: int) -> np.ndarray:
        """Return each training scan's inner fold index, grouped and stratified by class."""
        return assign_groups_to_folds(
            self.groups, fold_count, seed, self.labels if self.n_classes else None
        )

    def compute_balanced_weights(self, classes: np.ndarray) -> np.ndarray:
        """Return the scan weights, rescaled so that each class in `classes` has the same total."""
        _, index = np.unique(classes, return_inverse=True)
        totals = np.bincount(index, self.weights)
        return np.asarray(self.weights * totals.mean() / totals[index])


def select_hyperparameter(
    problem: ScanProblem,
    fit_predict: Callable[[ScanProblem, float], Array],
    candidates: tuple[float, ...],
    seed: int,
) -> tuple[float, Array]:
    """Select the candidate with the best primary metric in inner cross-validation.

    Args:
        problem: Only its training scans are used.
        fit_predict: Returns a problem's test predictions for one candidate.
        candidates: Hyperparameter values. The first wins a tie.
        seed: Seeds the inner folds.

    Returns:
        The best candidate, and its out-of-fold predictions (n_train, k).
    """
    xp = get_array_module(problem.train)
    fold_indices = problem.assign_inner_folds(_INNER_FOLD_COUNT, seed)
    folds = np.unique(fold_indices)
    if len(folds) < 2:
        return candidates[0], fit_predict(replace(problem, test=problem.train), candidates[0])
    metric = list_metrics(problem.n_classes)[0]
    original_order = xp.asarray(np.argsort(np.argsort(fold_indices, kind="stable")))
    held_out = {
        candidate: xp.concatenate(
            [
                fit_predict(problem.split_training_scans(fold_indices == fold), candidate)
                for fold in folds
            ]
        )[original_order]
        for candidate in candidates
    }

    def score_candidate(candidate: float) -> float:
        result = compute_metric(
            metric, xp.asarray(problem.labels[None]), held_out[candidate][None], fold_indices
        )
        return metric.sign * float(result.value[0])

    best = max(candidates, key=score_candidate)
    return best, held_out[best]


def fit_on_scans(
    inputs: ProbeInputs,
    labels: Labels,
    solve_problem: Callable[[ScanProblem, BlockScaler], ProbeResult],
    flatten: bool = True,
) -> ProbeResult:
    """Scale the features, call `solve_problem` on the scans, and average predictions by sample.

    `solve_problem` also gets the fitted scaler, and returns a result with a row for each scan.
    With `flatten`, each block is first reshaped to (n_scans, n_features).
    """
    xp = get_array_module(labels.encoded)
    blocks = {n: b.reshape(len(b), -1) if flatten else b for n, b in inputs.blocks.items()}
    train, test = (
        np.flatnonzero(np.isin(inputs.sample_indices, s)) for s in (inputs.train, inputs.test)
    )
    label_indices = np.searchsorted(inputs.train, inputs.sample_indices[train])
    training = {name: block[xp.asarray(train)] for name, block in blocks.items()}
    scaler = BlockScaler.fit(training)
    by_scan = solve_problem(
        ScanProblem(
            train=scaler(training),
            test=scaler({name: block[xp.asarray(test)] for name, block in blocks.items()}),
            labels=labels.values[label_indices],
            weights=1 / np.bincount(label_indices)[label_indices],
            groups=inputs.groups[label_indices],
            n_classes=labels.n_classes,
        ),
        scaler,
    )
    held_out_scans, held_out_predictions = by_scan.predict_held_out()
    held_out_samples, held_out_groups = np.unique(
        label_indices[held_out_scans], return_inverse=True
    )
    held_out = held_out_samples, average_rows_by_group(held_out_predictions, held_out_groups)
    predicted = average_rows_by_group(
        by_scan.predicted, np.searchsorted(inputs.test, inputs.sample_indices[test])
    )
    # Built now, so that the result keeps no reference to the scaled features.
    fitted_probe = by_scan.build_fitted_probe() if by_scan.build_fitted_probe else None
    return ProbeResult(
        predicted, lambda: held_out, (lambda: fitted_probe) if fitted_probe else None
    )
