"""Describe a store's sample and preprocessing, for every report's methods paragraph."""

from collections import Counter

from gpuvae.cohort.exclusions import REASON_LABELS, ExclusionReason
from gpuvae.config.recipe import Recipe
from gpuvae.reporting.prose import format_count, join_sentences, join_with_and
from gpuvae.store.space import VolumeSpace
from gpuvae.store.store import Store

_EXCLUSION_DESCRIPTIONS = {
    ExclusionReason.NO_TABLE_ROW: "no participant data",
    ExclusionReason.NO_SESSION_ROW: "no data for the session",
    ExclusionReason.EXCLUDED_ID: "excluded individually",
    ExclusionReason.NOT_SELECTED: "inclusion criteria not met",
    ExclusionReason.CONCATENATION: "concatenation of included runs",
    ExclusionReason.COPY: "duplicate scan",
    ExclusionReason.MOTION: "excessive head motion",
    ExclusionReason.UNUSABLE: "unusable scan",
}
_INTENSITY_SENTENCES = {
    "scanner": "Intensities were in arbitrary units, and were normalised within each scan.",
    "measured": "Values were analysed in their original units, without global normalisation.",
    "sparse": "Because the maps were sparse, they were not globally normalised.",
    "demeaned": "The time series had already been demeaned, so no mean image was analysed.",
}
_ORDINALS = ("first", "second", "third", "fourth")


def name_modality(modality_index: int) -> str:
    is_named = modality_index < len(_ORDINALS)
    return (
        f"the {_ORDINALS[modality_index]} modality"
        if is_named
        else f"modality {modality_index + 1}"
    )


def _describe_cleaning(store: Store, recipe: Recipe) -> str:
    """Describe the temporal preprocessing that was applied, or return ""."""
    prepare = recipe.prepare
    clean = recipe.clean
    strategy = clean.confounds.replace("auto", "simple")
    window = f"{prepare.window} time points" if prepare.window else f"{prepare.window_seconds:g} s"
    steps = {
        f"truncated to {prepare.max_frames} time points": prepare.max_frames,
        f"censored above a framewise displacement of {clean.scrub_fd:g} mm": clean.scrub_fd,
        "detrended": clean.detrend,
        f"high-pass filtered at {clean.high_pass:g} Hz": clean.high_pass,
        f"low-pass filtered at {clean.low_pass:g} Hz": clean.low_pass,
        f"denoised by regression on fMRIPrep's confounds (nilearn's '{strategy}' strategy)": (
            clean.confounds != "none" and store.roster.was_regressed
        ),
        f"averaged in windows of {window}": prepare.window > 1 or prepare.window_seconds,
    }
    applied = [step for step, was_done in steps.items() if was_done]
    return f"Time series were {join_with_and(applied)}." if store.is_series and applied else ""


def _describe_space(store: Store, recipe: Recipe) -> str:
    """Describe the registration, grid, smoothing and mask."""
    space = store.space
    steps = []
    if store.recipe.prepare.registration == "affine":
        steps += [
            "aligned to the ICBM152 2009a symmetric template by a 12-parameter affine transform",
            "bias-corrected",
            "brain-extracted",
        ]
    if smooth_mm := recipe.prepare.smooth_mm:
        steps.append(f"smoothed at {smooth_mm:g} mm full width at half maximum")
    grid = space.grid.describe()
    sampling = (
        f"were analysed on a grid of {grid}" if isinstance(space, VolumeSpace) else f"had {grid}"
    )
    count = format_count(space.n_voxels, *space.element_names)
    return join_sentences(
        f"Scans were {join_with_and(steps)}." if steps else "",
        f"{'They' if steps else 'Scans'} {sampling}"
        + ("." if space.mask.all() else f", and the analysis mask contained {count}."),
    )


def _describe_sample(store: Store) -> str:
    """Describe the numbers of participants, scans and exclusions."""
    scan_count, participant_count = len(store.scans), len(store.roster.people)
    scans = "one scan each" if scan_count == participant_count else f"{scan_count:,} scans in total"
    sample = format_count(participant_count, "participant")
    sample += f", with {scans}" if scan_count > 1 else ""
    counts = Counter(exclusion.reason for exclusion in store.exclusions)
    reasons = "; ".join(
        f"{_EXCLUSION_DESCRIPTIONS.get(reason, REASON_LABELS[reason])}"
        + f", n = {count:,}" * (len(counts) > 1)
        for reason, count in counts.items()
    )
    excluded = format_count(counts.total(), "scan or participant", "scans or participants")
    exclusions = (
        f", after the exclusion of {excluded} ({reasons})." if counts else "; none was excluded."
    )
    return f"The sample comprised {sample}{exclusions}"


def describe_preparation(store: Store, recipe: Recipe) -> str:
    """Describe the sample size, the exclusions and the preprocessing of `store`."""
    modalities = []
    for index, modality in enumerate(store.others, start=1):
        count = format_count(modality.space.n_voxels, *modality.space.element_names)
        intensity = _INTENSITY_SENTENCES[modality.recipe.prepare.values]
        modalities.append(
            f"In {name_modality(index)}, of which each scan had one image, the mask contained "
            f"{count}. {intensity}"
        )
    return join_sentences(
        _describe_sample(store),
        _describe_space(store, recipe),
        _describe_cleaning(store, recipe),
        _INTENSITY_SENTENCES[store.recipe.prepare.values],
        *modalities,
    )
