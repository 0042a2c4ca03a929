"""Map a store's samples, by fitting a norm, applying a saved one, or adapting one to new sites."""

import logging
from dataclasses import replace

import numpy as np

from gpuvae.errors import CohortError
from gpuvae.normative.covariates import DesignMatrix
from gpuvae.normative.dataset import AMPLITUDE, SampleDataset, list_measures
from gpuvae.normative.fitting import adapt_measure, fit_measure
from gpuvae.normative.geometry import build_geometry
from gpuvae.normative.model import MeasureMaps
from gpuvae.normative.norm import Norm
from gpuvae.normative.reference import ReferenceGroup, select_local_controls, select_reference
from gpuvae.normative.results import Deviations
from gpuvae.normative.samples import Samples, compute_weights
from gpuvae.normative.scores import compute_p_values
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.backend import Backend
from gpuvae.store.contract import Check, InputContract, report_rejections, validate_inputs
from gpuvae.store.store import Store

log = logging.getLogger(__name__)

_MIN_VARIATION = 1e-4  # of the images' mean absolute value
# Within the reference group's cohort, an outlier image is a result, and a large lesion can resemble
# a misalignment. Only different smoothing is rejected as an artefact.
_LOCAL_CHECKS = (Check.SMOOTHNESS,)


def _select_samples(
    store: Store,
    dataset: SampleDataset,
    design: DesignMatrix,
    reasons: np.ndarray,
    is_member: np.ndarray,
) -> tuple[Samples, np.ndarray]:
    """Return the samples that neither `reasons` nor `design` rejects, and all samples' reasons."""
    reasons = np.where(reasons != "", reasons, design.rejection_reasons)
    report_rejections(store, reasons[dataset.sample_indices].tolist(), "map")
    columns = (
        *(design.values, design.site_indices, dataset.frame_counts),
        *(dataset.participant_ids, dataset.group_ids, is_member),
    )
    return Samples(*(column[reasons == ""] for column in columns)), reasons


def _fit_contract(store: Store, dataset: SampleDataset, reference: ReferenceGroup) -> InputContract:
    """Fit the reference group's input contract, with templates weighted as in the regression.

    If one participant counted twice in a template, subtracting the two means would reveal them.
    """
    member_ids = dataset.participant_ids[reference.is_member]
    recipe = dataset.design.recipe
    contract = InputContract.fit(store, member_ids, recipe, reference.covariates.columns)
    weights = compute_weights(dataset.participant_ids, reference.is_member)
    images = list(contract.images)
    for name, index in list_measures(store).items():
        if name != AMPLITUDE and len(images[index].template):
            mean = weights.astype(np.float32) @ dataset.read_images(store, name)
            scale = np.abs(images[index].template).mean() / max(np.abs(mean).mean(), 1e-30)
            images[index] = replace(images[index], template=mean * scale)
    return replace(contract, images=tuple(images))


def _validate_non_reference_scans(
    contract: InputContract, store: Store, dataset: SampleDataset, is_member: np.ndarray
) -> np.ndarray:
    """Return each sample's rejection reason against a contract of the members in `store`."""
    reasons = validate_inputs(contract, store, checks=_LOCAL_CHECKS).rejection_reasons
    return np.where(is_member, "", dataset.merge_reasons(reasons))


def _rank_scores(
    maps: dict[str, MeasureMaps], saved_scores: np.ndarray, samples: Samples
) -> tuple[np.ndarray, np.ndarray]:
    """Return the p-values, and `saved_scores` merged with the reference samples' scores."""
    scores = np.hstack([measure.scores for measure in maps.values()]).max(axis=1)
    merged = np.sort(np.r_[saved_scores, scores[samples.is_ranked]])
    return compute_p_values(scores, saved_scores, samples), merged


def fit_norm(
    store: Store, dataset: SampleDataset, is_selected: np.ndarray, backend: Backend
) -> Deviations:
    """Fit a norm to the samples that `is_selected` marks, and map all of `dataset`.

    Raises:
        CohortError: If the scans are sparse or all alike, or the reference group is too small.
    """
    if any(modality.recipe.prepare.values == "sparse" for modality in (store, *store.others)):
        raise CohortError(
            "These are sparse maps, such as lesion masks, which have no expected value to "
            "deviate from. Use the original scans, or tissue maps."
        )
    reference = select_reference(dataset, is_selected)
    is_member = reference.is_member
    contract = _fit_contract(store, dataset, reference)
    reasons = _validate_non_reference_scans(contract, store, dataset, is_member)
    samples, reasons = _select_samples(store, dataset, reference.design, reasons, is_member)
    measures, maps = {}, {}
    for name, modality_index in list_measures(store).items():
        images = dataset.read_images(store, name)
        if images[is_member].std(axis=0).mean() <= _MIN_VARIATION * np.abs(images).mean():
            log.warning("The %s is the same in the whole reference group, so it is excluded.", name)
            continue
        with retain_freed_memory(not backend.on_gpu):
            measures[name], maps[name] = fit_measure(
                backend.to_tensor(images[reasons == ""]),
                modality_index=modality_index,
                samples=samples,
                covariates=reference.covariates,
                geometry=build_geometry(store.space.get_modality(modality_index), backend.device),
                recipe=dataset.design.recipe,
                backend=backend,
            )
    if not measures:
        raise CohortError("The reference group's scans are all alike, so no norm can be fitted.")
    p_values, reference_scores = _rank_scores(maps, np.empty(0), samples)
    norm = Norm(measures, reference.covariates, reference_scores, contract)
    return Deviations(norm, store, dataset, samples, maps, p_values, reasons, is_member)


def apply_norm(
    norm: Norm, store: Store, dataset: SampleDataset, reasons: np.ndarray, backend: Backend
) -> Deviations:
    """Map `dataset` at the sites of `norm`, except those with a rejection reason in `reasons`."""
    is_member = np.zeros(len(reasons), bool)
    design = norm.covariates.encode(dataset)
    samples, reasons = _select_samples(store, dataset, design, reasons, is_member)
    maps = {}
    for name, measure in norm.measures.items():
        images = backend.to_tensor(dataset.read_images(store, name)[reasons == ""])
        with retain_freed_memory(not backend.on_gpu):
            maps[name] = measure.predict(images, samples, norm.covariates.sites.frame_ranges)
    p_values = _rank_scores(maps, norm.reference_scores, samples)[0]
    return Deviations(norm, store, dataset, samples, maps, p_values, reasons, is_member)


def adapt_norm(
    norm: Norm,
    store: Store,
    dataset: SampleDataset,
    reasons: np.ndarray,
    *,
    is_selected: np.ndarray,
    backend: Backend,
) -> Deviations:
    """Adapt `norm` to the sites of the local controls in `is_selected`, and map `dataset`.

    Raises:
        CohortError: If no site has enough controls without a rejection reason in `reasons`.
    """
    is_usable = is_selected & (reasons == "")
    try:
        reference = select_local_controls(dataset, is_usable, norm.covariates)
    except CohortError as error:
        if rejected := reasons[is_selected & ~is_usable].tolist():
            raise CohortError(f"{error} Rejected ({len(rejected)}): {rejected[0]}.") from error
        raise
    is_member = reference.is_member
    contract = _fit_contract(store, dataset, reference)
    local_reasons = _validate_non_reference_scans(contract, store, dataset, is_member)
    reasons = np.where(reasons != "", reasons, local_reasons)
    samples, reasons = _select_samples(store, dataset, reference.design, reasons, is_member)
    is_retained = [False] * len(norm.covariates.sites.counts)
    for covariate in norm.covariates.covariates:
        is_retained += [covariate in reference.covariates.covariates] * len(covariate.penalties)
    measures, maps = {}, {}
    for name, measure in norm.measures.items():
        with retain_freed_memory(not backend.on_gpu):
            measures[name], maps[name] = adapt_measure(
                measure,
                backend.to_tensor(dataset.read_images(store, name)[reasons == ""]),
                slope_indices=np.flatnonzero(is_retained).tolist(),
                samples=samples,
                covariates=reference.covariates,
            )
    # Scores without a site model have no diffuse part, so they cannot be ranked with these.
    saved_scores = norm.reference_scores if norm.has_site_models else np.empty(0)
    p_values, reference_scores = _rank_scores(maps, saved_scores, samples)
    adapted = Norm(measures, reference.covariates, reference_scores, contract, is_adapted=True)
    return Deviations(adapted, store, dataset, samples, maps, p_values, reasons, is_member)
