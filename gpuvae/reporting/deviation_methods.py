"""The methods paragraph of the reports of `deviations`."""

from gpuvae import io
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.normative.dataset import AMPLITUDE
from gpuvae.normative.overlap import OverlapResults
from gpuvae.normative.results import Deviations
from gpuvae.normative.scores import Z_THRESHOLD, count_peak_voxels
from gpuvae.reporting import methods_text
from gpuvae.reporting.preparation_methods import describe_preparation
from gpuvae.reporting.prose import join_with_and


def describe_measure(measure: str) -> str:
    """Return a noun phrase for the image that `measure` names."""
    if measure == AMPLITUDE:
        return "temporal standard deviation"
    return (
        "mean image" if measure == "mean" else f"image of modality {measure.removeprefix('mean')}"
    )


def _describe_regression(results: Deviations) -> str:
    """Describe the reference group, the regression and the plain z maps."""
    norm = results.norm
    sites = norm.covariates.sites
    element = norm.space.element_names[0]
    subject = "the images"
    if list(norm.measures) != ["mean"]:
        subject = f"each scan's {join_with_and(list(map(describe_measure, norm.measures)))}"
    is_fitted_here = results.samples.is_reference.any() and not norm.is_adapted
    model = f"normative model (Marquand et al., 2016) of {subject}"
    origin = (
        f"A {model} was fitted to {results.samples.is_ranked.sum():,} reference participants."
        if is_fitted_here
        else f"A previously fitted {model} was used."
    )
    terms = [
        f"{covariate.column.name} (linear and quadratic terms)"
        if covariate.is_quadratic and not covariate.counts
        else covariate.column.name
        for covariate in norm.covariates.covariates
    ]
    terms += [column.name for column in sites.columns if len(column.classes) > 1]
    regression = f"regressed on {join_with_and(terms)}" if terms else "centred"
    sentences = [origin]
    if norm.is_adapted:
        sentences.append(
            f"It was adapted to {sites.counts.sum():,} unrelated local controls, by re-estimating "
            "each site's mean and variance while the other parameters were kept fixed."
        )
    if any(measure.sites and measure.sites.intensity for measure in norm.measures.values()):
        sentences.append(
            "Each site's intensities were first matched to the reference mean by a smooth gain "
            "field and a power law."
        )
    by_site = " at the participant's site" if norm.has_site_models and len(sites.counts) > 1 else ""
    sentences.append(
        f"The value at each {element} was {regression}, and the residual was divided by its "
        f"standard deviation in the reference group{by_site} to give a plain z map."
    )
    return " ".join(sentences)


def _describe_denoiser(results: Deviations) -> str:
    """Describe the network and the focal z maps."""
    measure = next(iter(results.norm.measures.values()))
    context = join_with_and(list(measure.geometry.context_descriptions))
    element = results.norm.space.element_names[0]
    return (
        "A multilayer perceptron was trained to detect synthetic changes that were added to the "
        f"reference images (after Kascenas et al., 2022), from each {element}'s residual, "
        f"{context}. Its output was converted to a focal z map by its distribution in held-out "
        f"reference participants. One network was trained in each of {len(measure.folds)} folds of "
        "the reference group. The participants of a fold, and their relatives, were mapped by the "
        "network that had not seen them, and all others by the mean of the networks."
    )


def _describe_scores(results: Deviations) -> str:
    """Describe the deviation score and its p-value."""
    norm = results.norm
    peak = f"the mean of the {count_peak_voxels(norm.space.n_voxels):,} largest focal |z| values"
    if norm.has_site_models:
        peak = (
            f"the most extreme of four statistics, each standardised within site: {peak}, the mean "
            "squares of the focal map and of the smoothed plain map, and the plain map's mean"
        )
    measures = ", in the measure where it was highest," if len(norm.measures) > 1 else ""
    return (
        f"Each participant's deviation score{measures} was {peak}. Its p-value was its rank among "
        f"the held-out scores of {len(norm.reference_scores):,} reference participants, and was "
        "not corrected for the number of participants."
    )


def _describe_group_tests(results: Deviations, overlaps: OverlapResults) -> str:
    """Describe the tests of groups, or return "" if there is only the reference group."""
    if results.samples.is_reference.all():
        return ""
    sentences = [
        f"The number of participants with p ≤ {ALPHA} in each group was compared with chance by a "
        "beta-binomial test, which allows for the size of the reference group, with Bonferroni "
        "correction for the number of groups."
    ]
    if overlaps.tested_groups:
        element, elements = results.norm.space.element_names
        sentences.append(
            f"At each {element}, the proportion of a group with a focal z above {Z_THRESHOLD}, and "
            f"the proportion below -{Z_THRESHOLD}, were tested for an excess over the held-out "
            f"reference participants, using {overlaps.permutation_count:,} Freedman-Lane "
            "permutations (Winkler et al., 2014) that were adjusted for the model's covariates and "
            "restricted within sites and families. Because the threshold depends on the reference "
            "group, the same permutation test of within-site Savage rank scores also had to be "
            f"significant. The familywise error rate was controlled at {ALPHA} by the maximum "
            f"statistic over {elements}, directions and measures, and by Bonferroni correction "
            "over groups."
        )
    if results.dataset.design.has_repeat_visits:
        sentences.append("Tests of groups used each participant's first visit in the group.")
    return " ".join(sentences)


def describe_deviation_methods(results: Deviations, overlaps: OverlapResults) -> str:
    """Return the complete methods paragraph."""
    parts = (
        describe_preparation(results.store, results.dataset.design.recipe),
        _describe_regression(results),
        _describe_denoiser(results),
        _describe_scores(results),
        _describe_group_tests(results, overlaps),
        methods_text.describe_software(io.get_package_versions()),
    )
    return " ".join(filter(None, parts))
