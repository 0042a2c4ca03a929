"""Generate a run's methods paragraph from the recorded settings.

The paragraph is meant for a paper, so it uses none of the project's terms, such as view or probe.
"""

from collections.abc import Mapping

from gpuvae.config.components import DEFORMATION, MODALITY_VIEWS
from gpuvae.evaluation.clusters import MIN_PEAK_DISTANCE_MM
from gpuvae.evaluation.cross_validation import MAX_REFIT_SAMPLES
from gpuvae.evaluation.permutation_tests import ALPHA, get_permutation_count
from gpuvae.probes import PROBES
from gpuvae.reporting.connectome_text import describe_connectome_methods
from gpuvae.reporting.preparation_methods import describe_preparation, name_modality
from gpuvae.reporting.prose import capitalize, format_count, join_sentences, join_with_and
from gpuvae.reporting.target_methods import describe_confounds, describe_metrics, name_targets
from gpuvae.results import Run
from gpuvae.store.deformations import select_template_scans
from gpuvae.store.space import VolumeSpace
from gpuvae.store.store import Store
from gpuvae.views import VIEWS

# Each is the subject of "... encoded each image as N latent variables".
_ARCHITECTURE_DESCRIPTIONS = {
    "linear": "a linear VAE initialised by probabilistic principal component analysis (Tipping and "
    "Bishop, 1999)",
    "patch": "a VAE whose weights were shared across patches of about 24 mm",
    "mesh": "a VAE whose weights were shared across the smooth spatial modes of cortical patches",
    "resnet": "a residual convolutional VAE (Geenjaar, 2021)",
    "mixture": "a VAE with a categorical code for each patch of 3 x 3 x 3 voxels",
}
_BASELINE_DESCRIPTIONS = {
    "pca": "principal components of the same inputs",
    "untrained": "the outputs of the untrained encoders",
    "voxels": "the values of all {elements}",
    "atlas": "the connectivity between the regions of an atlas",
}


def describe_software(versions: Mapping[str, str]) -> str:
    """Return a sentence with the main packages' `versions`."""
    names = {"gpuvae": "gpuvae", "torch": "PyTorch", "nibabel": "NiBabel", "nilearn": "nilearn"}
    return (
        f"The analysis used {join_with_and([f'{n} {versions[key]}' for key, n in names.items()])}."
    )


def _describe_deformations(run: Run) -> str:
    """Describe the template and the registration of the deformation view, or return ""."""
    if DEFORMATION not in run.recipe.model.views:
        return ""
    return (
        "To measure local volume, each scan was registered non-linearly to a study template by the "
        "demons algorithm (Thirion, 1998), and the log Jacobian determinant was computed. The "
        f"template was the mean of {len(select_template_scans(run.store)):,} participants' "
        "coarsely registered scans. Like the mask, it was made once, from the training "
        "and test participants' images but no labels."
    )


def _describe_groups(run: Run) -> str:
    """Return a clause naming the participant groups that no fold splits, or "".

    The saved folds are tested, since the design may now detect groups that they split.
    """
    design = run.study.design

    def is_split(members: list[str]) -> bool:
        return any(
            train.intersection(members) and test.intersection(members) for train, test in splits
        )

    splits = [(set(fold.train), set(fold.test)) for fold in run.folds]
    linked = {
        f"participants with the same {name}": sets for name, sets in design.groups_by_column.items()
    }
    if design.duplicate_sets:
        count = sum(map(len, design.duplicate_sets))
        linked[f"participants with near-identical scans (n = {count:,})"] = design.duplicate_sets
    kept = [phrase for phrase, sets in linked.items() if not any(map(is_split, sets))]
    return f", keeping {join_with_and(kept)} in the same set" if kept else ""


def _describe_splits(run: Run) -> str:
    """Describe how the participants were split into folds."""
    split = run.recipe.split
    method = f"split into {len(run.folds)} folds for cross-validation"
    if split.leave_site_out:
        method = f"split by site for cross-validation, leaving out each of {len(run.folds)} sites"
    elif len(run.folds) == 1:
        method = f"split once into a training set and a test set of {len(run.folds[0].test):,}"
    balanced = f", stratified by {split.stratify}" if split.stratify else ""
    return (
        f"Participants were {method}{balanced}{_describe_groups(run)} "
        f"(random seed {run.recipe.seed})."
    )


def _describe_view_input(view: str, store: Store) -> str:
    """Return a noun phrase for what the VAE of `view` encodes."""
    base_view, modality_index = MODALITY_VIEWS.get(view, (view, 0))
    noun = "image" if isinstance(store.space, VolumeSpace) else "map"
    image = f"each scan's temporal mean {noun}" if store.is_series else f"each {noun}"
    if modality_index:
        image = f"each {noun} of {name_modality(modality_index)}"
    return {
        "mean": image,
        "texture": f"the local texture of {image}",
        DEFORMATION: "each log Jacobian map",
        "fluctuation": "each time point of the standardised time series",
        "raw": f"each {'time point' if store.is_series else noun}, rescaled to the unit interval,",
    }[base_view]


def _describe_training(run: Run) -> str:
    """Describe each view's VAE, its training and its features."""
    recipe = run.recipe
    model = run.model()
    steps = model.history.groupby("view")["step"].max()
    is_single = len(model.networks) == 1
    subject = (
        "a variational autoencoder (VAE; Kingma and Welling, 2013) was"
        if is_single
        else "variational autoencoders (VAEs; Kingma and Welling, 2013) were"
    )
    start = (
        "initialised from a pretrained model and fine-tuned"
        if recipe.train.start_from
        else "trained"
    )
    sentences = [
        capitalize(
            f"{'in each fold, ' * (len(run.folds) > 1)}{subject} {start} without labels on the "
            f"training participants only, using {'AdamW' if recipe.train.weight_decay else 'Adam'}."
        )
    ]
    purpose = PROBES[recipe.probe.probes[0]].feature_purpose
    feature_sentences = []
    for view, network in model.networks.items():
        has_time_prior = recipe.model.prior == "time" and VIEWS[view].has_time
        prior = ", with a prior conditioned on time" if has_time_prior else ""
        learning_rate = recipe.train.learning_rate * network.vae.learning_rate_scale
        sentences.append(
            f"{capitalize(_ARCHITECTURE_DESCRIPTIONS[network.architecture_name])} encoded "
            f"{_describe_view_input(view, run.store)} as "
            f"{format_count(network.latent_dim, 'latent variable')}{prior} "
            f"({format_count(steps[view], 'training step')}, maximum learning rate "
            f"{learning_rate:.2g}, Kullback-Leibler weight {network.vae.kl_weight:g})."
        )
        traits = network.view.is_mirrored, network.vae.is_local
        if extractor := VIEWS[view].get_feature_extractor(purpose, *traits):
            feature_sentences.append(extractor.methods_sentence)
    return join_sentences(*sentences, *dict.fromkeys(feature_sentences))


def _describe_prediction(run: Run) -> str:
    """Describe the primary probe, the baselines and the scoring."""
    targets = run.study.targets
    is_cross_validated = len(run.folds) > 1
    sentences = [
        f"The resulting features were used to predict {name_targets(targets)}. The primary model "
        f"was {PROBES[run.recipe.probe.probes[0]].description}."
    ]
    if len(run.store.scans) > len(run.store.roster.people):
        by_visit = any(target.by_visit for target in targets)
        visits = ", or per visit for an outcome that changed between visits" if by_visit else ""
        sentences.append(
            f"Repeated scans were averaged into one prediction per participant{visits}."
        )
    elements = run.store.space.element_names[1]
    baselines = [
        _BASELINE_DESCRIPTIONS[model].format(elements=elements)
        for model in run.table("scores")["model"].unique()
        if model in _BASELINE_DESCRIPTIONS
    ]
    if baselines:
        sentences.append(
            f"For comparison, predictions were also made from {join_with_and(baselines)}, using "
            "the same training and test sets."
        )
    sentences.append(describe_metrics(targets))
    if is_cross_validated and any(target.classes for target in targets):
        sites = ", including those of single sites," if "ci_low" in run.table("sites") else ""
        sentences.append(f"AUCs{sites} were computed within folds and then averaged.")
    refitting = " and the refitting of the models" if is_cross_validated else ""
    sentences.append(
        f"The 95% confidence intervals (CIs) account for the sampling of participants{refitting}."
    )
    return " ".join(sentences)


def _describe_added_value(run: Run) -> str:
    """Describe the comparison of the combined model with the confounds alone, or return ""."""
    if run.table("added_value").empty:
        return ""
    return (
        "The added value of the scans was the paired difference in test performance between ridge "
        "regression on the confounds alone and the same regression with the image-based prediction "
        "as a further input, whose non-negative weight was fitted on held-out predictions within "
        "the training set."
    )


def _describe_permutation_tests(run: Run) -> str:
    """Describe the significance tests of the scores, or return "" if there are none."""
    study = run.study
    if not study.permutation_count:
        return ""
    supports_refit = PROBES[run.recipe.probe.probes[0]].supports_refit
    refitted = [
        supports_refit and len(target.sample_ids) <= MAX_REFIT_SAMPLES for target in study.targets
    ]
    method = "refitting the model each time" if any(refitted) else "keeping the predictions fixed"
    if any(refitted) and not all(refitted):
        method += f" for outcomes with up to {MAX_REFIT_SAMPLES:,} observations"
    test = f"Significance was assessed with {study.permutation_count:,} permutations of the outcome"
    if any(map(study.get_confounds, study.targets)):
        test = (
            f"Significance was assessed with {study.permutation_count:,} Freedman-Lane "
            "permutations (Winkler et al., 2014) of the outcome's residuals from the confounds"
        )
    correction = (
        f", and p-values were corrected for {len(study.targets)} outcomes (Holm, 1979)"
        if len(study.targets) > 1
        else ""
    )
    criterion = (
        f"An outcome was considered predicted if this test was significant at {ALPHA} and the "
        "unadjusted AUC or correlation exceeded chance by half the lower margin of its CI."
    )
    # Runs from before this table existed had no such criterion.
    has_criterion = (run.path / "demographics.tsv").exists()
    return join_sentences(f"{test}, {method}{correction}.", criterion if has_criterion else "")


def _describe_maps(run: Run) -> str:
    """Describe the tests of the brain maps, or return "" if there are none."""
    target_count = len(run.study.targets)
    permutation_count = get_permutation_count(run.recipe.maps.permutations, target_count)
    if not (permutation_count and run.manifest.maps):
        return ""
    element, elements = run.store.space.element_names
    measures = {record.measure for record in run.manifest.maps}
    family = [elements] + ["measures"] * (len(measures) > 1) + ["outcomes"] * (target_count > 1)
    decoder = "the model of the first fold" if len(run.folds) > 1 else "the trained model"
    sources = dict.fromkeys(
        f"the maps decoded by {decoder}" if record.is_decoded else "the participants' images"
        for record in run.manifest.maps
    )
    outcome = "each outcome" if target_count > 1 else "the outcome"
    has_confounds = any(map(run.study.get_confounds, run.study.targets))
    covariates = ", with the confounds as covariates" if has_confounds else ""
    patterns = (
        f"For outcomes that were predicted, each {element}'s slope on the held-out predictions "
        "(Haufe et al., 2014) was tested in the same way."
    )
    peak_table = run.table("peaks")
    peaks = (
        f"Within each cluster of significant {elements}, local maxima more than "
        f"{MIN_PEAK_DISTANCE_MM} mm apart were reported as peaks."
    )
    return join_sentences(
        f"To localise effects, {join_with_and(list(sources))} were regressed on {outcome} at every "
        f"{element}{covariates}. The maximum statistic over {permutation_count:,} "
        f"permutations controlled the family-wise error rate at {ALPHA} across "
        f"{join_with_and(family)}.",
        patterns if run.manifest.patterns else "",
        peaks if "peak" in peak_table and peak_table["peak"].gt(1).any() else "",
    )


def describe_methods(run: Run) -> str:
    """Return the complete methods paragraph of `run`."""
    study = run.study
    tests = []
    if not run.table("verdicts").empty:  # a format 1 run's tests were of another kind
        confounds = {target.name: study.get_confounds(target) for target in study.targets}
        tests = [
            describe_confounds(confounds),
            _describe_added_value(run),
            _describe_permutation_tests(run),
            _describe_maps(run),
            describe_connectome_methods(run),
        ]
    return join_sentences(
        describe_preparation(run.store, run.recipe),
        _describe_deformations(run),
        _describe_splits(run),
        _describe_training(run),
        _describe_prediction(run),
        *tests,
        describe_software(run.manifest.versions),
    )
