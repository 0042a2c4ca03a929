"""Simulated study designs with known ground truth, for `benchmarks.calibration`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from gpuvae.store.duplicates import find_duplicate_sets

HOLDOUT_COUNT = 1000  # additional samples that measure each fitted probe's true score
FEATURE_COUNT = 60


@dataclass
class SimulatedData:
    """The labels and features of a study's samples, followed by HOLDOUT_COUNT holdout samples."""

    labels: np.ndarray
    features: np.ndarray
    n_classes: int = 0
    # The study design detects confounds and groups in these columns, as in a run.
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # of the participants table
    scan_columns: dict[str, np.ndarray] = field(default_factory=dict)  # of the scan table
    settings: dict[str, object] = field(default_factory=dict)


def _draw_noise(
    rng: Generator, sample_count: int, feature_count: int = FEATURE_COUNT
) -> np.ndarray:
    """Draw features with a few high-variance and many low-variance columns, like brain features."""
    return rng.normal(size=(sample_count + HOLDOUT_COUNT, feature_count)) * (
        1 + 3 / np.arange(1, feature_count + 1)
    )


def _draw_binary_labels(rng: Generator, sample_count: int, case_count: int) -> np.ndarray:
    """Draw 0/1 labels with `case_count` cases in the study, and the same rate in the holdout."""
    return (
        np.r_[
            rng.permutation(np.arange(sample_count) < case_count),
            rng.random(HOLDOUT_COUNT) < case_count / sample_count,
        ]
        * 1.0
    )


def _draw_linear_effect(rng: Generator, values: np.ndarray) -> np.ndarray:
    """Return the outer product of `values` with a random direction in feature space."""
    return values[:, None] * rng.normal(size=FEATURE_COUNT)


def make_binary_design(
    sample_count: int, case_count: int, effect: float = 0, **settings: object
) -> Callable[[Generator], SimulatedData]:
    """Return a two-class design. `settings` are recipe keys, with `__` in place of `.`."""

    def draw_data(rng: Generator) -> SimulatedData:
        labels = _draw_binary_labels(rng, sample_count, case_count)
        features = _draw_noise(rng, sample_count) + effect * _draw_linear_effect(rng, labels)
        return SimulatedData(
            labels,
            features,
            2,
            settings={key.replace("__", "."): value for key, value in settings.items()},
        )

    return draw_data


def make_continuous_design(
    sample_count: int, effect: float = 0, skewed: bool = False, stratify: str = ""
) -> Callable[[Generator], SimulatedData]:
    """Return a design whose continuous target, log-normal if `skewed`, depends on feature 0."""

    def draw_data(rng: Generator) -> SimulatedData:
        features = _draw_noise(rng, sample_count)
        labels = effect * features[:, 0] / 4 + rng.normal(size=sample_count + HOLDOUT_COUNT)
        labels = np.exp(labels) if skewed else labels
        return SimulatedData(labels.round(4), features, settings={"split.stratify": stratify})

    return draw_data


def draw_three_classes(rng: Generator, sample_count: int = 90) -> SimulatedData:
    labels = np.r_[
        rng.permutation(np.arange(sample_count) % 3), rng.integers(3, size=HOLDOUT_COUNT)
    ]
    return SimulatedData(labels * 1.0, _draw_noise(rng, sample_count), 3)


def draw_unbalanced_sites(rng: Generator, sample_count: int = 120) -> SimulatedData:
    """Draw sites that differ in their proportion of patients, feature means and noise level."""
    sites = np.arange(sample_count + HOLDOUT_COUNT) % 4
    labels = rng.random(sample_count + HOLDOUT_COUNT) < np.array([0.15, 0.4, 0.6, 0.85])[sites]
    features = (
        _draw_noise(rng, sample_count) * (1 + sites[:, None] / 2)
        + rng.normal(size=(4, FEATURE_COUNT))[sites]
    )
    return SimulatedData(labels * 1.0, features, 2, {"site": sites})


def make_motion_design(
    curve: Callable[[np.ndarray], np.ndarray], sample_count: int, probe: str = "ridge"
) -> Callable[[Generator], SimulatedData]:
    """Return a design where patients move more, and features depend on `curve(mean_fd)`."""

    def draw_data(rng: Generator) -> SimulatedData:
        labels = _draw_binary_labels(rng, sample_count, sample_count // 2)
        mean_fd = np.exp(rng.normal(-1.8 + 0.7 * labels, 0.5))
        features = _draw_noise(rng, sample_count) + _draw_linear_effect(rng, curve(mean_fd))
        return SimulatedData(
            labels, features, 2, scan_columns={"mean_fd": mean_fd}, settings={"probe.probes": probe}
        )

    return draw_data


def draw_scan_length(rng: Generator, sample_count: int = 100) -> SimulatedData:
    """Draw scans that are shorter at higher ages. Short scans are noisier and biased."""
    ages = rng.normal(size=sample_count + HOLDOUT_COUNT)
    frames = np.clip(
        150 - 40 * ages + rng.normal(0, 30, sample_count + HOLDOUT_COUNT), 40, 300
    ).round()
    noise = _draw_noise(rng, sample_count) * np.sqrt(150 / frames)[:, None]
    features = noise + _draw_linear_effect(rng, 150 / frames)
    return SimulatedData(ages, features, scan_columns={"frames": frames})


def draw_relatives(rng: Generator, sample_count: int = 100) -> SimulatedData:
    """Draw pairs of relatives with correlated labels and correlated features, but no effect."""
    family = np.arange(sample_count + HOLDOUT_COUNT) // 2
    labels = rng.normal(size=sample_count + HOLDOUT_COUNT)[family] + 0.5 * rng.normal(
        size=sample_count + HOLDOUT_COUNT
    )
    return SimulatedData(
        labels,
        _draw_noise(rng, sample_count)[family] + 0.5 * _draw_noise(rng, sample_count),
        columns={"family_id": family},
    )


def draw_paired_visits(rng: Generator, sample_count: int = 60) -> SimulatedData:
    """Draw two visits per participant, labelled 0 and 1, with correlated features and no effect."""
    participant = np.arange(sample_count + HOLDOUT_COUNT) // 2
    features = _draw_noise(rng, sample_count)[participant] + 0.5 * _draw_noise(rng, sample_count)
    return SimulatedData(
        np.arange(sample_count + HOLDOUT_COUNT) % 2 * 1.0,
        features,
        2,
        columns={"subject": participant},
    )


def make_unequal_noise_design(
    factor: float, feature_fraction: float = 1
) -> Callable[[Generator], SimulatedData]:
    """Return a design with 25% patients, whose noise is scaled by `factor` in some features."""

    def draw_data(rng: Generator, sample_count: int = 60) -> SimulatedData:
        labels = _draw_binary_labels(rng, sample_count, sample_count // 4)
        is_scaled = labels[:, None] * (np.arange(FEATURE_COUNT) < feature_fraction * FEATURE_COUNT)
        return SimulatedData(labels, _draw_noise(rng, sample_count) * factor**is_scaled, 2)

    return draw_data


def draw_sparse_maps(rng: Generator, sample_count: int = 100) -> SimulatedData:
    """Draw sparse binary features and 12 cases, with no effect."""
    features = rng.random((sample_count + HOLDOUT_COUNT, FEATURE_COUNT)) < rng.uniform(
        0.02, 0.3, FEATURE_COUNT
    )
    return SimulatedData(_draw_binary_labels(rng, sample_count, 12), features * 1.0, 2)


def draw_effect_with_sites(rng: Generator, sample_count: int = 100) -> SimulatedData:
    """Draw a true effect, with site and motion columns that are independent of the labels."""
    data = make_binary_design(sample_count, sample_count // 2, 0.3)(rng)
    data.columns["site"] = np.arange(sample_count + HOLDOUT_COUNT) % 4
    data.scan_columns["mean_fd"] = np.exp(rng.normal(-1.8, 0.5, sample_count + HOLDOUT_COUNT))
    return data


def _draw_logistic_labels(rng: Generator, logits: np.ndarray) -> np.ndarray:
    return (rng.logistic(size=len(logits)) < logits) * 1.0


def draw_older_patients(rng: Generator, sample_count: int = 150) -> SimulatedData:
    """Draw labels that depend only on age, and features that depend on age nonlinearly."""
    ages = rng.uniform(20, 85, sample_count + HOLDOUT_COUNT).round(1)
    features = (
        _draw_noise(rng, sample_count)
        + _draw_linear_effect(rng, ages / 30)
        + _draw_linear_effect(rng, np.square(ages / 60))
    )
    return SimulatedData(
        _draw_logistic_labels(rng, (ages - 52) / 20), features, 2, {"Age_at_Scan": ages}
    )


def draw_sex_and_head_size(rng: Generator, sample_count: int = 120) -> SimulatedData:
    """Draw a score and features that both depend on sex and head size."""
    is_male = rng.random(sample_count + HOLDOUT_COUNT) < 0.5
    head_size = rng.normal(is_male, 1)
    features = (
        _draw_noise(rng, sample_count)
        + _draw_linear_effect(rng, is_male)
        + _draw_linear_effect(rng, head_size)
    )
    columns = {"PTGENDER": np.where(is_male, "M", "F"), "eTIV": (1400 + 130 * head_size).round()}
    return SimulatedData(rng.normal(0.7 * is_male + 0.5 * head_size), features, columns=columns)


def draw_blurred_patients(rng: Generator, sample_count: int = 100) -> SimulatedData:
    """Draw patients whose scans are 1.5 SD smoother, and features that depend on smoothness."""
    labels = _draw_binary_labels(rng, sample_count, sample_count // 2)
    blur = rng.normal(1.5 * labels)
    measured = 1.38 + 0.03 * rng.normal(blur, 0.05)
    features = _draw_noise(rng, sample_count) + _draw_linear_effect(rng, blur)
    return SimulatedData(labels, features, 2, scan_columns={"smoothness": measured})


def draw_lesion_volumes(rng: Generator, sample_count: int = 150) -> SimulatedData:
    """Draw lesions of log-normal length, and a score that depends only on their volume."""
    centres = rng.normal(FEATURE_COUNT / 2, FEATURE_COUNT / 5, (sample_count + HOLDOUT_COUNT, 1))
    lesions = np.abs(np.arange(FEATURE_COUNT) - centres) < np.exp(
        rng.normal(1.3, 0.8, (sample_count + HOLDOUT_COUNT, 1))
    )
    volumes = lesions.sum(axis=1) * 1.0
    scores = rng.normal(np.cbrt(volumes) / np.cbrt(volumes).std())
    return SimulatedData(scores, lesions * 1.0, scan_columns={"lesion volume": volumes})


def draw_subject_images(rng: Generator, sample_count: int = 90) -> SimulatedData:
    """Draw three image ids and one arbitrary label per subject, as in ADNI's tables."""
    subject = np.arange(sample_count + HOLDOUT_COUNT) // 3
    features = _draw_noise(rng, sample_count)[subject] + 0.3 * _draw_noise(rng, sample_count)
    columns = {"code": np.array([f"902_S_{7000 + index}" for index in subject])}
    return SimulatedData((subject % 2) * 1.0, features, 2, columns)


def draw_unlisted_repeats(rng: Generator, sample_count: int = 90) -> SimulatedData:
    """Like `draw_subject_images`, with unequal repeats that are only detectable from the scans."""
    subject = np.r_[
        np.sort(rng.integers(sample_count // 2, size=sample_count)),
        np.arange(sample_count, sample_count + HOLDOUT_COUNT),
    ]
    signatures = rng.normal(size=(sample_count, 1000))[subject[:sample_count]] + 0.5 * rng.normal(
        size=(sample_count, 1000)
    )
    duplicate_sets = np.r_[find_duplicate_sets(signatures), subject[sample_count:]]
    features = _draw_noise(rng, sample_count)[subject] + 0.3 * _draw_noise(rng, sample_count)
    return SimulatedData(
        (subject % 2) * 1.0, features, 2, scan_columns={"duplicate_set": duplicate_sets}
    )


def draw_sites_and_scanners(rng: Generator, sample_count: int = 120) -> SimulatedData:
    """Draw labels and features that depend on site and scanner, with ABCD's column names."""
    site = rng.integers(3, size=sample_count + HOLDOUT_COUNT)
    scanner = rng.integers(2, size=sample_count + HOLDOUT_COUNT)
    features = (
        _draw_noise(rng, sample_count)
        + rng.normal(size=(3, FEATURE_COUNT))[site]
        + _draw_linear_effect(rng, scanner)
    )
    columns = {"site_id_l": site, "mri_info_manufacturer": np.where(scanner, "GE", "SIEMENS")}
    return SimulatedData(_draw_logistic_labels(rng, site + 2 * scanner - 2), features, 2, columns)


def draw_nearly_constant_confound(rng: Generator, sample_count: int = 40) -> SimulatedData:
    """Draw a null study whose coverage is 1 in all but two scans."""
    data = make_continuous_design(sample_count)(rng)
    data.scan_columns["coverage"] = np.r_[0.9996, 0.9908, np.ones(sample_count + HOLDOUT_COUNT - 2)]
    return data


def add_demographics(rng: Generator, data: SimulatedData) -> SimulatedData:
    """Add age, sex and smoothness, which affect the features but not the labels."""
    total_count = len(data.labels)
    ages = rng.uniform(20, 80, total_count)
    is_male = rng.random(total_count) < 0.5
    blur = rng.normal(size=total_count)
    data.features += (
        _draw_linear_effect(rng, ages / 40)
        + _draw_linear_effect(rng, is_male / 2)
        + _draw_linear_effect(rng, blur / 4)
    )
    data.columns |= {"age": ages.round(), "sex": np.where(is_male, "M", "F")}
    data.scan_columns["smoothness"] = 1.38 + 0.03 * blur
    return data


def make_family_design(
    prevalence: float, effect: float = 0
) -> Callable[[Generator], SimulatedData]:
    """Return a design of unequal families with correlated liability and anatomy, across sites."""

    def draw_data(rng: Generator, sample_count: int = 120) -> SimulatedData:
        family = np.r_[
            np.sort(rng.integers(sample_count // 2, size=sample_count)),
            np.arange(sample_count, sample_count + HOLDOUT_COUNT),
        ]
        liability = rng.normal(size=sample_count + HOLDOUT_COUNT)[family] + 0.5 * rng.normal(
            size=sample_count + HOLDOUT_COUNT
        )
        labels = (liability > np.quantile(liability, 1 - prevalence)) * 1.0
        features = (
            _draw_noise(rng, sample_count)[family]
            + 0.5 * _draw_noise(rng, sample_count)
            + effect * _draw_linear_effect(rng, labels)
        )
        columns = {
            "rel_family_id": family,
            "site": rng.integers(4, size=sample_count + HOLDOUT_COUNT),
        }
        return add_demographics(rng, SimulatedData(labels, features, 2, columns))

    return draw_data


# Each name seeds its design's draws, so renaming one changes its results.
NULL_DESIGNS = {
    "Two equal classes, 100 people": make_binary_design(100, 50),
    "A rare class, 5 of 100": make_binary_design(100, 5),
    "A rare class, 10 of 200": make_binary_design(200, 10),
    "A small cohort, 10 of 20": make_binary_design(20, 10),
    "Three classes": draw_three_classes,
    "A measure, 30 people": make_continuous_design(30),
    "A log-normal measure": make_continuous_design(100, skewed=True),
    "Folds stratified by the target": make_continuous_design(100, stratify="y"),
    "Unbalanced sites": draw_unbalanced_sites,
    "Motion, linear, 40 people": make_motion_design(lambda mean_fd: 10 * mean_fd, 40),
    "Motion, logarithmic": make_motion_design(np.log, 160),
    "Motion, saturating": make_motion_design(lambda mean_fd: 2 * np.tanh(8 * mean_fd - 2), 160),
    "Scan length": draw_scan_length,
    "Relatives": draw_relatives,
    "Before and after": draw_paired_visits,
    "Noisier patients": make_unequal_noise_design(1.7),
    "Quieter patients": make_unequal_noise_design(0.6),
    "Patients noisier in one place": make_unequal_noise_design(1.5, feature_fraction=0.1),
    "Sparse maps, 12 of 100": draw_sparse_maps,
    "SVM, two equal classes": make_binary_design(60, 30, probe__probes="msvm"),
    "SVM, motion": make_motion_design(np.log, 80, "msvm"),
    "Older patients": draw_older_patients,
    "Sex and head size": draw_sex_and_head_size,
    "Blurred patients": draw_blurred_patients,
    "Lesion volume": draw_lesion_volumes,
    "Three images of each subject": draw_subject_images,
    "Repeats that only the scans show": draw_unlisted_repeats,
    "Sites and scanners": draw_sites_and_scanners,
    "A nearly constant confound": draw_nearly_constant_confound,
    "Families across sites": make_family_design(0.5),
    "Families across sites, a rare class": make_family_design(0.15),
    "Age, sex and smoothness, 30 people": lambda rng: add_demographics(
        rng, make_binary_design(30, 15)(rng)
    ),
}
EFFECT_DESIGNS = {
    "Two classes, 100 people": make_binary_design(100, 50, 0.3),
    "A rare class, 10 of 100": make_binary_design(100, 10, 0.5),
    "A measure, 60 people": make_continuous_design(60, 0.45),
    "A log-normal measure": make_continuous_design(100, 0.6, skewed=True),
    "A log-normal measure, strongly": make_continuous_design(100, 0.75, skewed=True),
    "Two classes, beside sites and motion": draw_effect_with_sites,
    "Two classes, beside age, sex and smoothness": lambda rng: add_demographics(
        rng, make_binary_design(100, 50, 0.3)(rng)
    ),
    "Two classes, in families across sites": make_family_design(0.5, 0.4),
}
