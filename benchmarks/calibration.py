"""Measure gpuvae's false positive rates, power and 95% CI coverage on simulated studies."""

import argparse
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import torch

import gpuvae as gv
from benchmarks.designs import EFFECT_DESIGNS, HOLDOUT_COUNT, NULL_DESIGNS, SimulatedData
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.splits import Fold, make_folds
from gpuvae.cohort.variables import Variable
from gpuvae.errors import CohortError
from gpuvae.evaluation import cross_validation
from gpuvae.evaluation.cross_validation import FoldEvaluator, NamedFeatures
from gpuvae.evaluation.out_of_fold import FoldPredictions, OutOfFoldPredictions
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.table_baselines import predict_chance
from gpuvae.evaluation.voxelwise import Contrast, compute_corrected_p_values, compute_difference_map
from gpuvae.probes import PROBES
from gpuvae.runtime.backend import select_backend

PERMUTATION_COUNT = 99
Check = tuple[str, str, bool]  # column, metric, and whether the test rejected or the CI covered


class _HoldoutStudy(Study):
    """A Study that appends the holdout samples to each fold's test set."""

    def split_sample_ids(self, target: Variable, fold: Fold) -> tuple[list[str], list[str]]:
        train, test = super().split_sample_ids(target, fold)
        return train, test + self.get_scan_sample_ids(target)[len(target.sample_ids) :]


def build_holdout_evaluators(study: Study) -> list[FoldEvaluator]:
    """Return an evaluator for each fold of `study` that also predicts the holdout samples."""
    holdout_study = _HoldoutStudy(study.design, study.targets, study.folds, study.confounds)
    return [FoldEvaluator(holdout_study, fold, select_backend("cpu")) for fold in study.folds]


def build_study(data: SimulatedData, seed: int, holdout_count: int = HOLDOUT_COUNT) -> Study:
    """Build a Study with the target `y`. The last `holdout_count` samples are in no fold."""
    sample_ids = tuple(f"p{index:05d}" for index in range(len(data.labels)))
    study_ids = sample_ids[: len(sample_ids) - holdout_count]
    settings = {
        "seed": seed,
        "probe.permutations": PERMUTATION_COUNT,
        "probe.targets": "y",
    } | data.settings
    recipe = gv.load_recipe(settings=settings)
    target = Variable(
        "y", study_ids, data.labels[: len(study_ids)], tuple("abc"[: data.n_classes]), 0
    )
    table = pd.DataFrame({"participant_id": sample_ids, "y": data.labels} | data.columns).astype(
        "string"
    )
    scans = (
        build_scan_table([{}])
        .reindex(range(len(sample_ids)))
        .assign(person=sample_ids, **data.scan_columns)
    )
    design = StudyDesign(table, scans, recipe)
    folds = make_folds(table[: len(study_ids)], design.group_ids, recipe)
    return Study.from_design(design, [target]).with_folds(folds)


def score_predictions(
    study: Study, data: SimulatedData, fold_predictions: list[FoldPredictions]
) -> tuple[OutOfFoldPredictions, dict[str, float]]:
    """Return the study's out-of-fold predictions, and each metric's value on the holdout set."""
    test_predictions = [
        replace(
            fold_result,
            people=fold_result.people[:-HOLDOUT_COUNT],
            predicted=fold_result.predicted[:-HOLDOUT_COUNT],
        )
        for fold_result in fold_predictions
    ]
    predictions = OutOfFoldPredictions(study, study.targets[0], test_predictions)
    holdout_predictions = np.stack(
        [fold_result.predicted[-HOLDOUT_COUNT:, 0] for fold_result in fold_predictions]
    )
    observed = np.tile(data.labels[-HOLDOUT_COUNT:], (len(holdout_predictions), 1))
    return predictions, {
        metric.name: metric.compute(observed, holdout_predictions).value.mean()
        for metric in predictions.metrics
    }


def _check_coverage(
    column: str, rows: Iterator[dict], true_scores: dict[str, float]
) -> Iterator[Check]:
    """Yield whether each row's 95% CI contains the true value of its metric."""
    for row in rows:
        yield (
            column,
            row["metric"],
            row["ci_low"] - 1e-9 <= true_scores[row["metric"]] <= row["ci_high"] + 1e-9,
        )


def run_all_checks(data: SimulatedData, seed: int) -> Iterator[Check]:
    """Yield the CI coverage and significance checks of one simulated study."""
    study = build_study(data, seed)
    (target,) = study.targets
    probe = study.recipe.probe.probes[0]
    evaluators = build_holdout_evaluators(study)

    def fit_and_score(
        features: np.ndarray, **options: bool
    ) -> tuple[OutOfFoldPredictions, dict[str, float]]:
        named_features = NamedFeatures("vae", "simulated", {"all": features.astype(np.float32)}, {})
        fold_predictions = [
            evaluator.fit(probe, named_features, **options)[0][0] for evaluator in evaluators
        ]
        return score_predictions(study, data, fold_predictions)

    predictions, true_scores = unadjusted, _ = fit_and_score(data.features, permute=True)
    yield from _check_coverage("Intervals", unadjusted.build_score_rows(), true_scores)
    baselines = [
        score_predictions(
            study, data, [predict_chance(e.study, e.fold, target) for e in evaluators]
        )
    ]
    if PROBES[probe].supports_refit:
        baselines.append(fit_and_score(data.features[:, ::2]))
    for baseline, baseline_scores in baselines:
        true_differences = {name: true_scores[name] - baseline_scores[name] for name in true_scores}
        yield from _check_coverage(
            "Paired", unadjusted.build_comparison_rows(baseline), true_differences
        )
    if study.get_confounds(target) and PROBES[probe].supports_refit:
        predictions, true_scores = fit_and_score(data.features, adjust=True, permute=True)
        yield from _check_coverage("Adjusted", predictions.build_score_rows(), true_scores)
    yield from _check_findings(study, predictions, data.features[:-HOLDOUT_COUNT])


def _check_findings(
    study: Study, predictions: OutOfFoldPredictions, features: np.ndarray
) -> Iterator[Check]:
    """Yield whether the score, and whether any voxel of the difference maps, is significant."""
    yield "Scores", "", predictions.compute_p_value() <= ALPHA
    maps = torch.from_numpy(features).float()
    contrasts = Contrast.build_all(
        study.get_permutation_scheme(study.targets[0]), PERMUTATION_COUNT
    )
    p_values = compute_corrected_p_values(
        [compute_difference_map(maps, contrast) for contrast in contrasts]
    )
    yield "Maps", "", np.min(p_values) <= ALPHA + 1e-9


def check_findings_only(data: SimulatedData, seed: int) -> Iterator[Check]:
    """Yield only the Scores and Maps checks, which need no holdout samples and a single fit."""
    columns, scan_columns = (
        {name: values[:-HOLDOUT_COUNT] for name, values in table.items()}
        for table in (data.columns, data.scan_columns)
    )
    data = replace(
        data, labels=data.labels[:-HOLDOUT_COUNT], features=data.features[:-HOLDOUT_COUNT]
    )
    study = build_study(
        replace(data, columns=columns, scan_columns=scan_columns), seed, holdout_count=0
    )
    (target,) = study.targets
    probe = study.recipe.probe.probes[0]
    adjust = bool(study.get_confounds(target)) and PROBES[probe].supports_refit
    features = NamedFeatures("vae", "simulated", {"all": data.features.astype(np.float32)}, {})
    evaluators = (FoldEvaluator(study, fold, select_backend("cpu")) for fold in study.folds)
    fold_predictions = [
        evaluator.fit(probe, features, adjust=adjust, permute=True)[0][0]
        for evaluator in evaluators
    ]
    predictions = OutOfFoldPredictions(study, target, fold_predictions)
    yield from _check_findings(study, predictions, data.features)


def measure_rates(
    name: str,
    design: Callable[[np.random.Generator], SimulatedData],
    study_count: int,
    as_large: bool = False,
    findings_only: bool = False,
) -> dict[str, dict[str, float]]:
    """Return each check's rate over `study_count` draws of `design`, as {column: {metric: rate}}.

    `name` seeds the draws, and a draw that raises CohortError is replaced. `as_large` permutes
    without refitting, and `findings_only` skips the CIs.
    """
    if as_large:
        cross_validation.MAX_REFIT_SAMPLES = 0
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    events_by_check = defaultdict(list)
    run_checks = check_findings_only if findings_only else run_all_checks
    seed = 0
    while len(events_by_check["Maps", ""]) < study_count:
        seed += 1
        try:
            for column, metric, event in run_checks(design(rng), seed):
                events_by_check[column, metric].append(event)
        except CohortError:
            continue
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    for (column, metric), events in events_by_check.items():
        rates[column][metric] = float(np.mean(events))
    return rates


def _format_cell(rates: dict[str, float], every_metric: bool) -> str:
    """Format the lowest of `rates`, or all of them if `every_metric`."""
    if every_metric:
        return " ".join(f"{metric} {rate:.1%}".strip() for metric, rate in rates.items())
    return f"{min(rates.values()):.1%}" if rates else ""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--sets", type=int, default=400, help="simulated studies per design")
    parser.add_argument("--only", default="", help="only designs whose names contain this text")
    parser.add_argument("--every-metric", action="store_true")
    parser.add_argument("--as-large", action="store_true", help="permute without refitting")
    parser.add_argument("--findings-only", action="store_true", help="skip the intervals")
    options = parser.parse_args()
    columns = ["Scores", "Maps", "Intervals", "Paired", "Adjusted"]
    for title, designs in (("No effect", NULL_DESIGNS), ("A real effect", EFFECT_DESIGNS)):
        selected_designs = {
            name: design for name, design in designs.items() if options.only in name
        }
        print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}", flush=True)
        job = joblib.delayed(measure_rates)
        arguments = options.sets, options.as_large, options.findings_only
        jobs = (job(title + name, design, *arguments) for name, design in selected_designs.items())
        for name, rates in zip(
            selected_designs, joblib.Parallel(-1, return_as="generator")(jobs), strict=True
        ):
            cells = (_format_cell(rates[column], options.every_metric) for column in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
