"""Select the reference samples that a norm can use without bias or disclosure of an image."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpuvae.cohort.roles import Role
from gpuvae.cohort.table_reader import normalize_column_name
from gpuvae.cohort.variables import require_column
from gpuvae.errors import CohortError, RecipeError, format_truncated_list
from gpuvae.normative.covariates import (
    MIN_CLASS_SIZE,
    MIN_LOCAL_CONTROLS,
    MIN_SITE_SIZE,
    MISSING_CLASS,
    Covariate,
    CovariateModel,
    DesignMatrix,
    Sites,
)
from gpuvae.normative.dataset import SampleDataset
from gpuvae.normative.samples import compute_weights
from gpuvae.store.contract import ColumnContract

MIN_REFERENCE_SIZE = 20  # unrelated participants; with fewer, no p-value could reach 0.05
# A participant's leverage is the largest proportion of variance that their image can have in any
# linear combination of the saved slopes.
MAX_LEVERAGE = 0.45
_SITE_ROLES = (Role.SITE, Role.EQUIPMENT)


@dataclass(frozen=True, eq=False)
class ReferenceGroup:
    """A covariate model, the design matrix of all samples, and a mask of those it was fitted on."""

    covariates: CovariateModel
    design: DesignMatrix
    is_member: np.ndarray


def _read_variable(dataset: SampleDataset, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each sample's value or class index, NaN if it is missing, and the classes."""
    variable = dataset.design.read_variable(name, dataset.design.has_repeat_visits)
    values = pd.Series(variable.values, variable.sample_ids, float)
    return values.reindex(dataset.table["participant_id"]).to_numpy(), variable.classes


def _count_groups(dataset: SampleDataset, mask: np.ndarray) -> int:
    """Count the groups of related participants among the samples in `mask`."""
    return len(set(dataset.group_ids[mask]))


def _list_columns(dataset: SampleDataset, ignored_names: Sequence[str], *roles: Role) -> list[str]:
    """Return the names of the columns with any of `roles`, except `ignored_names`."""
    ignored = set(map(normalize_column_name, ignored_names))
    return [
        name
        for name in dataset.design.get_columns(*roles)
        if normalize_column_name(name) not in ignored
    ]


def _fit_covariate(dataset: SampleDataset, name: str, is_member: np.ndarray) -> Covariate | None:
    """Return a covariate without a quadratic term, or None if no member has a value."""
    values, classes = _read_variable(dataset, name)
    is_known = is_member & ~np.isnan(values)
    if not is_known.any():
        return None
    if not classes:
        known = values[is_known]
        column = ColumnContract.fit(dataset.table, name, (), known)
        return Covariate(column, (), float(known.mean()), float(known.std()) or 1, False)
    counts = {
        label: count
        for index, label in enumerate(classes)
        if (count := _count_groups(dataset, is_known & (values == index))) >= MIN_CLASS_SIZE
    }
    if not counts:
        raise CohortError(
            f"The covariate '{name}' has no class with at least {MIN_CLASS_SIZE} unrelated "
            "reference participants. Remove it from the covariates."
        )
    return Covariate(ColumnContract(name=name, classes=tuple(counts)), list(counts.values()))


def _fit_sites(
    dataset: SampleDataset, names: Sequence[str], is_member: np.ndarray, min_count: int
) -> Sites:
    """Return the combinations of the columns `names` that have `min_count` unrelated members."""
    columns, levels = [], np.empty((len(is_member), 0), int)
    for name in names:
        values, classes = _read_variable(dataset, name)
        indices = np.unique(values[is_member & ~np.isnan(values)])
        if len(indices):
            labels = tuple(classes[int(index)] for index in indices)
            columns.append(ColumnContract(name=name, classes=labels, is_open=True))
            is_listed = np.isin(values, indices)
            levels = np.c_[levels, np.where(is_listed, indices.searchsorted(values), MISSING_CLASS)]
    candidates = np.unique(levels[is_member], axis=0)
    masks = (levels == candidates[:, None]).all(axis=2) & is_member
    counts = np.array([_count_groups(dataset, mask) for mask in masks])
    is_kept = counts >= min_count
    if not is_kept.any():
        raise CohortError(
            f"A site needs at least {min_count} unrelated reference participants, and the largest "
            f"has {counts.max()}. A site is a combination of the columns "
            f"{format_truncated_list(column.name for column in columns)}. "
            "To ignore one, list it in deviations.not_covariates."
        )
    frame_counts = [dataset.frame_counts[mask] for mask in masks[is_kept]]
    frame_ranges = np.array([(frames.min(), frames.max()) for frames in frame_counts])
    return Sites(tuple(columns), candidates[is_kept], counts[is_kept], frame_ranges)


def _exclude_rejected(
    dataset: SampleDataset,
    is_member: np.ndarray,
    fit: Callable[[np.ndarray], CovariateModel],
    min_count: int,
) -> ReferenceGroup:
    """Call `fit` repeatedly, dropping the members that its model rejects, until it rejects none."""
    causes: Counter[str] = Counter()
    while (count := _count_groups(dataset, is_member)) >= min_count:
        covariates = fit(is_member)
        design = covariates.encode(dataset)
        is_rejected = is_member & (design.rejection_reasons != "")
        if not is_rejected.any():
            return ReferenceGroup(covariates, design, is_member)
        causes.update(design.rejection_reasons[is_rejected])
        is_member = is_member & ~is_rejected
    excluded = "".join(f" Excluded ({n}): {cause}." for cause, n in causes.most_common(3))
    hint = " To ignore a column, list it in deviations.not_covariates." if causes else ""
    raise CohortError(
        f"The norm needs at least {min_count} unrelated reference participants, and --reference "
        f"gives {count} that it can use.{excluded}{hint}"
    )


def _compute_leverages(dataset: SampleDataset, reference: ReferenceGroup) -> pd.Series:
    """Return each member's leverage by participant id. A ridge penalty would not lower it."""
    is_member = reference.is_member
    weights = compute_weights(dataset.participant_ids, is_member)[is_member]
    design = reference.design.values[is_member] * np.sqrt(weights)[:, None]
    leverages = (design * np.linalg.pinv(design, rtol=1e-9).T).sum(axis=1)
    return pd.Series(leverages).groupby(dataset.participant_ids[is_member]).sum()


def _add_quadratic_terms(dataset: SampleDataset, reference: ReferenceGroup) -> ReferenceGroup:
    """Add each continuous covariate's quadratic term, if leverages stay within `MAX_LEVERAGE`."""
    for index, covariate in enumerate(reference.covariates.covariates):
        if not covariate.counts:
            covariates = list(reference.covariates.covariates)
            covariates[index] = replace(covariate, is_quadratic=True)
            model = replace(reference.covariates, covariates=tuple(covariates))
            candidate = ReferenceGroup(model, model.encode(dataset), reference.is_member)
            if _compute_leverages(dataset, candidate).max() <= MAX_LEVERAGE:
                reference = candidate
    return reference


def select_reference(dataset: SampleDataset, is_selected: np.ndarray) -> ReferenceGroup:
    """Fit sites and covariates to the selected samples, less those that a norm cannot include.

    Those lack a covariate, are in a class that is too small, or exceed `MAX_LEVERAGE`.

    Raises:
        CohortError: If fewer than `MIN_REFERENCE_SIZE` unrelated participants remain.
        RecipeError: If `deviations.not_covariates` names no default covariate.
    """
    settings = dataset.design.recipe.deviations
    ignored = settings.not_covariates
    defaults = dataset.design.get_columns(Role.AGE, Role.SEX, *_SITE_ROLES)
    if unknown := set(map(normalize_column_name, ignored)).difference(
        map(normalize_column_name, defaults)
    ):
        raise RecipeError(
            f"deviations.not_covariates names {format_truncated_list(sorted(unknown))}, and the "
            f"covariates detected automatically are {format_truncated_list(defaults) or 'none'}."
        )
    explicit_names = [
        require_column(dataset.table, name, "covariate") for name in settings.covariates
    ]
    all_names = dict.fromkeys(
        _list_columns(dataset, ignored, Role.AGE, Role.SEX, *_SITE_ROLES) + explicit_names
    )
    site_names = [name for name in all_names if dataset.design.get_role(name) in _SITE_ROLES]

    def fit(is_member: np.ndarray) -> CovariateModel:
        names = (name for name in all_names if name not in site_names)
        covariates = tuple(filter(None, (_fit_covariate(dataset, n, is_member) for n in names)))
        sites = _fit_sites(dataset, site_names, is_member, MIN_SITE_SIZE)
        return CovariateModel(sites, covariates, ignored)

    reference = _exclude_rejected(dataset, is_selected, fit, MIN_REFERENCE_SIZE)
    while (leverages := _compute_leverages(dataset, reference)).max() > MAX_LEVERAGE:
        is_member = reference.is_member & (dataset.participant_ids != leverages.idxmax())
        try:
            reference = _exclude_rejected(dataset, is_member, fit, MIN_REFERENCE_SIZE)
        except CohortError as error:
            raise CohortError(
                f"The covariates of {leverages.idxmax()} are so extreme (leverage "
                f"{leverages.max():.2f}) that the norm would reveal their image, so they are "
                f"excluded. {error} Add participants, or use fewer covariates."
            ) from error
    return _add_quadratic_terms(dataset, reference)


def select_local_controls(
    dataset: SampleDataset, is_selected: np.ndarray, saved: CovariateModel
) -> ReferenceGroup:
    """Replace the sites of `saved` by those with `MIN_LOCAL_CONTROLS` selected samples.

    Raises:
        CohortError: If there is no such site.
    """
    ignored = dataset.design.recipe.deviations.not_covariates
    names = _list_columns(dataset, ignored, *_SITE_ROLES)
    covariates = tuple(covariate for covariate in saved.covariates if not covariate.column.is_open)

    def fit(is_member: np.ndarray) -> CovariateModel:
        sites = _fit_sites(dataset, names, is_member, MIN_LOCAL_CONTROLS)
        return CovariateModel(sites, covariates, ignored, MIN_LOCAL_CONTROLS)

    return _exclude_rejected(dataset, is_selected, fit, MIN_LOCAL_CONTROLS)


def require_known_equipment(
    dataset: SampleDataset, saved: CovariateModel, design: DesignMatrix
) -> None:
    """Raise `CohortError` if a column that `saved` lacks divides one of its sites."""
    known = [column.name for column in saved.columns]
    ignored = (*known, *saved.ignored_names, *dataset.design.recipe.deviations.not_covariates)
    is_valid = design.rejection_reasons == ""
    for name in _list_columns(dataset, ignored, *_SITE_ROLES):
        values = pd.Series(_read_variable(dataset, name)[0][is_valid])
        if (values.groupby(design.site_indices[is_valid]).nunique() > 1).any():
            raise CohortError(
                f"The column '{name}' has several values within one of the norm's sites, and the "
                "norm does not adjust for it. Adapt the norm to local controls with --reference, "
                "select the reference group's value with --where, or ignore the column with "
                "deviations.not_covariates."
            )
