"""Evaluate one fold: fit probes for the VAE and every baseline, and predict the test samples."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gpuvae.cohort.splits import Fold
from gpuvae.cohort.variables import Variable
from gpuvae.config.components import CHANCE, CONFOUNDS, LINEAR_PROBE
from gpuvae.evaluation.added_value import predict_from_scans_and_confounds
from gpuvae.evaluation.confounds import build_confound_matrix
from gpuvae.evaluation.fold_results import FoldResult
from gpuvae.evaluation.identification import compute_identification
from gpuvae.evaluation.out_of_fold import FoldPredictions, PredictionKey
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.table_baselines import predict_chance, predict_from_confounds
from gpuvae.feature_extractors.base import BlockCombinations, FeatureBlocks, average_rows_by_group
from gpuvae.latents.baselines import BASELINES
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.latents.latents import Latents
from gpuvae.predictor.head import FittedTarget, FoldPredictor, fit_age_bias
from gpuvae.probes import PROBES
from gpuvae.probes.base import Labels, ProbeInputs, ProbeResult
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.arrays import Array
from gpuvae.runtime.backend import Backend, explain_out_of_memory

ADJUSTED_SUFFIX = "_deconfounded"  # appended to a probe's name
MAX_REFIT_SAMPLES = 2000  # above this, predictions stay fixed while the labels are permuted


@dataclass(frozen=True, eq=False)
class NamedFeatures:
    """Per-scan feature blocks, with the model and feature names that the result tables show."""

    model: str
    features: str
    blocks: FeatureBlocks
    block_combinations: BlockCombinations


@dataclass(frozen=True, eq=False)
class FoldEvaluator:
    """Fits probes and baselines on one fold of a study."""

    study: Study
    fold: Fold
    backend: Backend

    def split_sample_ids(self, target: Variable) -> tuple[list[str], list[str]]:
        """Return the ids of the target's training samples and test samples in this fold."""
        return self.study.split_sample_ids(target, self.fold)

    @property
    def targets(self) -> list[Variable]:
        """The targets that have at least one test sample in this fold."""
        return [target for target in self.study.targets if self.split_sample_ids(target)[1]]

    def _build_labels(self, target: Variable, permute: bool, nuisance: Array | None) -> Labels:
        """Return the target's training labels: the observed ones, then any permutations."""
        train = self.split_sample_ids(target)[0]
        count = self.study.permutation_count if permute else 0
        labellings = self.study.get_permutation_scheme(target).draw_labellings(count)
        encoded = self.backend.xp.asarray(labellings[target.get_indices(train)])
        return Labels(target.get_values(train), len(target.classes), encoded, nuisance)

    def _find_tracked_indices(self, sample_ids: list[str]) -> np.ndarray:
        """Return the indices of the `sample_ids` that are in `Study.tracked_ids`.

        Only cross-validation's intervals use the smoother, so a single split tracks no samples.
        """
        if len(self.study.folds) == 1:
            return np.arange(0)
        return np.flatnonzero([sample_id in self.study.tracked_ids for sample_id in sample_ids])

    def _build_fold_predictions(
        self, key: PredictionKey, target: Variable, labels: Labels, result: ProbeResult
    ) -> FoldPredictions:
        """Collect a probe's test predictions, tracked smoother columns and age bias."""
        train, test = self.split_sample_ids(target)
        smoother = None
        tracked = []
        if result.smoother is not None:
            columns = self._find_tracked_indices(train)
            smoother = result.smoother[:, self.backend.xp.asarray(columns)]
            tracked = [train[index] for index in columns]
        bias = fit_age_bias(target, labels, result)
        return FoldPredictions(
            key, self.fold.index, test, result.predicted, smoother, tracked, bias
        )

    def _build_nuisance(self, target: Variable, train: np.ndarray) -> Array:
        """Return the target's confound matrix (n_samples, d), fitted on the `train` indices."""
        sample_ids = list(dict.fromkeys(self.study.get_scan_sample_ids(target)))
        columns = build_confound_matrix(self.study.get_confounds(target), sample_ids, train)
        return self.backend.xp.asarray(columns)

    def _build_probe_inputs(self, named_features: NamedFeatures, target: Variable) -> ProbeInputs:
        """Index the target's training and test samples."""
        scan_sample_ids = self.study.get_scan_sample_ids(target)
        index_by_id = {
            sample_id: index for index, sample_id in enumerate(dict.fromkeys(scan_sample_ids))
        }
        split_ids = self.split_sample_ids(target)
        train, test = (np.array([index_by_id[sample_id] for sample_id in ids]) for ids in split_ids)
        return ProbeInputs(
            blocks=named_features.blocks,
            block_combinations=named_features.block_combinations,
            sample_indices=np.array(
                [index_by_id[scan_sample_id] for scan_sample_id in scan_sample_ids]
            ),
            train=train,
            test=test,
            groups=self.study.get_groups(split_ids[0]),
            smoother_indices=self._find_tracked_indices(split_ids[1]),
        )

    def fit(
        self,
        probe: str,
        named_features: NamedFeatures,
        *,
        adjust: bool | tuple[bool, ...] = False,
        permute: bool = False,
        keep_probes: bool = False,
        combine: bool = False,
    ) -> tuple[list[FoldPredictions], dict[str, FittedTarget]]:
        """Fit the probe named `probe` for each target, and predict the test samples.

        Args:
            probe: A key of `PROBES`.
            named_features: The features of all scans.
            adjust: Regress out each target's confounds, and skip targets that have none. A tuple
                requests one fit for each value, and those fits share their kernels.
            permute: Also fit permuted labels, if the probe supports it and this fit gives the
                p-value: the adjusted fit if the target has confounds, otherwise the unadjusted.
            keep_probes: Also build and calibrate the unadjusted probes, for a predictor.
            combine: Also combine each unadjusted probe with its target's confounds, if it has any.

        Returns:
            Each target's predictions, and by target name the kept probes that can be saved.
        """
        adjustments = adjust if isinstance(adjust, tuple) else (adjust,)
        predictions = []
        combined = []
        fitted_targets = {}
        task_batches = defaultdict(list)  # fits with equal samples share their kernels
        for is_adjusted, target in itertools.product(adjustments, self.targets):
            if self.study.get_confounds(target) or not is_adjusted:
                task_batches[target.sample_ids].append((target, is_adjusted))
        for sample_ids, tasks in task_batches.items():
            can_refit = PROBES[probe].supports_refit and len(sample_ids) <= MAX_REFIT_SAMPLES
            inputs = self._build_probe_inputs(named_features, tasks[0][0])
            nuisances = {
                self.study.get_confounds(target): self._build_nuisance(target, inputs.train)
                for target, is_adjusted in tasks
                if is_adjusted
            }
            labels = []
            for target, is_adjusted in tasks:
                confounds = self.study.get_confounds(target)
                is_tested = permute and can_refit and is_adjusted == bool(confounds)
                nuisance = nuisances[confounds] if is_adjusted else None
                labels.append(self._build_labels(target, is_tested, nuisance))
            results = PROBES[probe].fit(inputs, labels, self.study.recipe, self.backend)
            for (target, is_adjusted), target_labels, result in zip(
                tasks, labels, results, strict=True
            ):
                name = probe + ADJUSTED_SUFFIX if is_adjusted else probe
                key = PredictionKey(
                    target.name, named_features.model, named_features.features, name
                )
                predictions.append(self._build_fold_predictions(key, target, target_labels, result))
                if combine and not is_adjusted and self.study.get_confounds(target):
                    combined.append(
                        predict_from_scans_and_confounds(
                            self.study,
                            self.fold,
                            target,
                            key,
                            result.predict_held_out(),
                            result.predicted[:, 0],
                        )
                    )
                is_kept = keep_probes and not is_adjusted
                if is_kept and (fitted := FittedTarget.from_result(target, target_labels, result)):
                    fitted_targets[target.name] = fitted
        return predictions + combined, fitted_targets


def _build_reconstruction_rows(latents: Latents, fold: Fold) -> Iterator[dict[str, Any]]:
    """Yield a row of scan_errors.tsv for each view and evaluated scan."""
    for view, statistics in latents.reconstruction.items():
        for index, error in zip(statistics["scans"], statistics["errors"], strict=True):
            scan = latents.roster.scans[index]
            yield {
                "participant_id": scan.person,
                "scan": scan.path.name,
                "model": latents.model,
                "view": view,
                "size": latents[view].shape[1],
                "fold": fold.index,
                "error": error,
                "variance": statistics["variance"],
            }


def _fit_features(
    evaluator: FoldEvaluator, latents: Latents, probe: str
) -> tuple[FeatureSet, NamedFeatures]:
    """Fit the probe's feature extractors on the training scans, and apply them to all scans."""
    settings = evaluator.study.recipe.probe
    features = FeatureSet.fit(
        latents, PROBES[probe].feature_purpose, evaluator.fold.train, settings
    )
    return features, NamedFeatures(
        latents.model, features.name, features(latents), features.block_combinations
    )


def fit_fold_predictor(evaluator: FoldEvaluator, latents: Latents, probe: str) -> FoldPredictor:
    """Fit a fold predictor with `probe`, or with the linear probe if `probe` cannot be saved."""
    features, named_features = _fit_features(evaluator, latents, probe)
    predictions, targets = evaluator.fit(probe, named_features, keep_probes=True)
    if len(targets) < len(predictions):
        return fit_fold_predictor(evaluator, latents, LINEAR_PROBE)
    return FoldPredictor(probe, features, targets)


def _add_antisymmetric_part(
    evaluator: FoldEvaluator,
    predictions: FoldPredictions,
    head: FoldPredictor,
    blocks: FeatureBlocks,
) -> FoldPredictions:
    """Return `predictions` with the component that changes sign under mirroring."""
    flipped_names = head.features.antisymmetric_blocks
    if head.probe != predictions.row.probe or not flipped_names:
        return predictions
    target = next(target for target in evaluator.targets if target.name == predictions.row.target)
    sample_index = pd.Index(predictions.people).get_indexer(
        pd.Index(evaluator.study.get_scan_sample_ids(target))
    )
    scans = np.flatnonzero(sample_index >= 0)
    test_blocks = {
        name: block[evaluator.backend.xp.asarray(scans)] for name, block in blocks.items()
    }
    fitted_probe = head.targets[target.name].fitted_probe
    mirrored_blocks = test_blocks | {name: -test_blocks[name] for name in flipped_names}
    by_scan = (fitted_probe(test_blocks) - fitted_probe(mirrored_blocks)) / 2
    return replace(predictions, antisymmetric=average_rows_by_group(by_scan, sample_index[scans]))


def _evaluate_vae(evaluator: FoldEvaluator, vae: Latents, result: FoldResult) -> None:
    """Fit each of the recipe's probes on the VAE's latents, and add the outputs to `result`."""
    for index, probe in enumerate(dict.fromkeys(evaluator.study.recipe.probe.probes)):
        features, named_features = _fit_features(evaluator, vae, probe)
        is_primary = index == 0
        adjustments = (False, True) if PROBES[probe].supports_refit else (False,)
        predictions, targets = evaluator.fit(
            probe,
            named_features,
            adjust=adjustments,
            permute=True,
            keep_probes=is_primary,
            combine=is_primary,
        )
        if is_primary:
            result.head = head = (
                FoldPredictor(probe, features, targets)
                if len(targets) == len(evaluator.targets)
                else fit_fold_predictor(evaluator, vae, LINEAR_PROBE)
            )
            predictions = [
                _add_antisymmetric_part(evaluator, target_predictions, head, named_features.blocks)
                for target_predictions in predictions
            ]
            result.identification += compute_identification(vae, features, evaluator.fold.test)
        result.outcomes += predictions
    result.reconstruction += _build_reconstruction_rows(vae, evaluator.fold)


def _evaluate_baseline(evaluator: FoldEvaluator, latents: Latents, result: FoldResult) -> None:
    """Fit one probe on a baseline's latents, and add the outputs to `result`."""
    baseline = BASELINES[latents.model]
    probe = baseline.probe or evaluator.study.recipe.probe.probes[0]
    features, named_features = _fit_features(evaluator, latents, probe)
    if named_features.blocks:
        result.outcomes += evaluator.fit(probe, named_features)[0]
    if baseline.supports_identification:
        result.identification += compute_identification(latents, features, evaluator.fold.test)
    result.reconstruction += _build_reconstruction_rows(latents, evaluator.fold)


@contextmanager
def _manage_probe_memory(study: Study, backend: Backend) -> Iterator[None]:
    """Reuse freed memory while probes are fitted, and explain running out of it."""
    # A large cohort allocates few matrices, so retaining freed memory would only raise the peak.
    is_small = len(study.scans) <= MAX_REFIT_SAMPLES
    with (
        explain_out_of_memory("Lower model.latent_dim or probe.permutations."),
        retain_freed_memory(is_small and not backend.on_gpu),
    ):
        yield


def evaluate_vae(study: Study, fold: Fold, latents: Latents) -> FoldResult:
    """Evaluate every probe of the recipe on the VAE's `latents`, in `fold`."""
    result = FoldResult()
    with _manage_probe_memory(study, latents.backend):
        _evaluate_vae(FoldEvaluator(study, fold, latents.backend), latents, result)
    return result


def evaluate_baselines(
    study: Study, fold: Fold, backend: Backend, baseline_latents: Iterable[Latents]
) -> FoldResult:
    """Evaluate `baseline_latents` and the recipe's baselines that read no scans, in `fold`."""
    result = FoldResult()
    evaluator = FoldEvaluator(study, fold, backend)
    with _manage_probe_memory(study, backend):
        for latents in baseline_latents:
            _evaluate_baseline(evaluator, latents, result)
    for target in evaluator.targets:
        if CONFOUNDS in study.recipe.baselines.models and study.get_confounds(target):
            result.outcomes.append(predict_from_confounds(study, fold, target, backend.xp))
        if CHANCE in study.recipe.baselines.models:
            result.outcomes.append(predict_chance(study, fold, target, backend.xp))
    return result
