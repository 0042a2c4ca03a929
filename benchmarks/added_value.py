"""Measure the error rates of added value, site scores and verdicts on simulated studies."""

import argparse
import zlib
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from benchmarks.calibration import build_holdout_evaluators, build_study, score_predictions
from benchmarks.designs import (
    EFFECT_DESIGNS,
    FEATURE_COUNT,
    HOLDOUT_COUNT,
    NULL_DESIGNS,
    SimulatedData,
    add_demographics,
    make_binary_design,
)
from gpuvae.errors import CohortError
from gpuvae.evaluation.added_value import build_added_value_rows
from gpuvae.evaluation.cross_validation import NamedFeatures
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.evaluation.table_baselines import predict_from_confounds
from gpuvae.evaluation.verdicts import PREDICTED, build_verdict_table
from gpuvae.probes import PROBES

Design = Callable[[Generator], SimulatedData]


def make_age_design(age_loading: float, effect: float = 0, sample_count: int = 200) -> Design:
    """Return a design whose target depends on age, with 4 more confounds that it does not.

    The features measure age with `age_loading`, and the rest of the target with `effect`. Precise
    features are the hardest null case: they find age more easily than the confounds-only model.
    """

    def draw_data(rng: Generator) -> SimulatedData:
        total_count = sample_count + HOLDOUT_COUNT
        ages = rng.normal(size=total_count)
        residuals = rng.normal(size=total_count)
        loadings = rng.normal(size=(2, FEATURE_COUNT)) * [[age_loading], [effect]]
        features = rng.normal(size=(total_count, FEATURE_COUNT)) + np.c_[ages, residuals] @ loadings
        columns = {
            "age": (60 + 8 * ages).round(1),
            "site": rng.integers(8, size=total_count),
            "sex": rng.choice(["F", "M"], total_count),
        }
        scan_columns = {
            "mean_fd": rng.lognormal(-1.8, 0.5, total_count),
            "smoothness": rng.normal(1.38, 0.03, total_count),
        }
        return SimulatedData(2 * ages + residuals, features, 0, columns, scan_columns)

    return draw_data


_CONFOUNDED_NAMES = (
    "Unbalanced sites",
    "Motion, linear, 40 people",
    "Motion, logarithmic",
    "Scan length",
    "SVM, motion",
    "Older patients",
    "Sex and head size",
    "Lesion volume",
    "Sites and scanners",
    "Families across sites",
    "Age, sex and smoothness, 30 people",
)
DESIGNS: dict[str, Design] = {
    **{f"No effect: {name}": NULL_DESIGNS[name] for name in _CONFOUNDED_NAMES},
    "No effect: features are noise": make_age_design(0),
    "No effect: features measure age precisely": make_age_design(3),
    **{
        f"Effect: {name}": design
        for name, design in EFFECT_DESIGNS.items()
        if "beside" in name or "sites" in name
    },
    "Effect: weak, 100 participants": lambda rng: add_demographics(
        rng, make_binary_design(100, 50, 0.18)(rng)
    ),
    "Effect: beyond age": make_age_design(1, 0.15),
}


def evaluate_study(data: SimulatedData, seed: int) -> dict[str, float]:
    """Return the events of one simulated study, and its mean AUC or error within sites."""
    study = build_study(data, seed)
    (target,) = study.targets
    probe = study.recipe.probe.probes[0]
    evaluators = build_holdout_evaluators(study)
    features = NamedFeatures("vae", "simulated", {"all": data.features.astype(np.float32)}, {})
    adjust = (False, True) if PROBES[probe].supports_refit else (False,)
    by_fold = [
        evaluator.fit(probe, features, adjust=adjust, permute=True, combine=True)[0]
        + [predict_from_confounds(evaluator.study, evaluator.fold, target)]
        for evaluator in evaluators
    ]
    scored = [score_predictions(study, data, list(folds)) for folds in zip(*by_fold, strict=True)]
    (unadjusted, _), (combined, combined_truth), (baseline, baseline_truth) = (
        scored[0],
        *scored[-2:],
    )
    p_value = scored[-3][0].compute_p_value()
    verdict = build_verdict_table([unadjusted], [p_value], [baseline])["verdict"].item()
    row = next(build_added_value_rows(combined, baseline))
    true_difference = combined_truth[row["metric"]] - baseline_truth[row["metric"]]
    events = {
        "Added value": row["verdict"] == "better",
        "Its CI covers": row["ci_low"] - 1e-9 <= true_difference <= row["ci_high"] + 1e-9,
        "Significant": p_value <= ALPHA,
        "Predicted": verdict == PREDICTED,
    }
    if study.sites and target.classes:
        site_rows = baseline.build_site_rows()
        events["Site AUC of the confounds"] = np.nanmean([site["value"] for site in site_rows])
        # With no effect, and no other confound within sites, the true value is 0.5.
        events["Site CIs with 0.5"] = np.mean(
            [site["ci_low"] <= 0.5 <= site["ci_high"] for site in unadjusted.build_site_rows()]
        )
    return events


def measure_rates(name: str, study_count: int) -> dict[str, float]:
    """Return the mean of `evaluate_study` over `study_count` draws of the design `name`."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    events = defaultdict(list)
    seed = 0
    while len(events["Added value"]) < study_count:
        seed += 1
        try:
            for column, event in evaluate_study(DESIGNS[name](rng), seed).items():
                events[column].append(event)
        except CohortError:
            continue
    return {column: float(np.mean(values)) for column, values in events.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.added_value", description=__doc__)
    parser.add_argument("--sets", type=int, default=200, help="simulated studies per design")
    parser.add_argument("--only", default="", help="only designs whose names contain this text")
    options = parser.parse_args()
    for name in DESIGNS:
        if options.only in name:
            rates = measure_rates(name, options.sets)
            cells = "; ".join(f"{column} {rate:.3f}" for column, rate in rates.items())
            print(f"{name}: {cells}", flush=True)


if __name__ == "__main__":
    main()
