"""Split participants into folds. Splits ignore the targets, so a new target retrains nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuvae.cohort.variables import read_column, read_sites, require_column
from gpuvae.config.recipe import Recipe
from gpuvae.errors import CohortError


@dataclass(frozen=True)
class Fold:
    """One cross-validation split, with the participant ids of its training and test sets."""

    index: int
    train: tuple[str, ...]
    test: tuple[str, ...]


def assign_groups_to_folds(
    group_ids: np.ndarray, fold_count: int, seed: int, strata: np.ndarray | None = None
) -> np.ndarray:
    """Return a fold index for each row, keeping each group in one fold and balancing sizes.

    Groups are assigned one at a time to the fold with the fewest rows.

    Args:
        group_ids: (n_rows,), each row's group.
        strata: (n_rows,), labels to balance across folds. A group has its first row's label.
    """
    _, first_rows, group_indices, group_sizes = np.unique(
        group_ids, return_index=True, return_inverse=True, return_counts=True
    )
    group_strata = np.zeros(len(group_sizes)) if strata is None else strata[first_rows]
    tie_breakers = np.random.default_rng(seed).permutation(len(group_sizes))
    fold_sizes = np.zeros(fold_count)
    group_folds = np.zeros(len(group_sizes), dtype=int)
    for index in np.lexsort((tie_breakers, -group_sizes, group_strata)):
        group_folds[index] = fold_sizes.argmin()
        fold_sizes[group_folds[index]] += group_sizes[index]
    return np.asarray(group_folds[group_indices])


def _compute_strata(table: pd.DataFrame, recipe: Recipe, participant_ids: list[str]) -> np.ndarray:
    """Return each participant's class or quintile in `split.stratify`, or -1 if missing."""
    column = read_column(
        table, require_column(table, recipe.split.stratify, "split.stratify column"), recipe.probe
    )
    values = pd.Series(column.values, index=column.sample_ids)
    bins = values if column.classes else (values.rank(pct=True) * 5).apply(np.ceil)
    return bins.reindex(participant_ids, fill_value=-1).to_numpy()


def _get_site_indices(
    table: pd.DataFrame, recipe: Recipe, participant_ids: list[str]
) -> np.ndarray:
    """Return each participant's site index, for leave-one-site-out folds."""
    sites = read_sites(table, recipe)
    if sites is None or sites.missing_count or len(sites.classes) < 2:
        raise CohortError(
            "Leaving one site out needs two or more sites, and a site for every participant. Name "
            "the column with --set split.site=COLUMN, and fill its empty cells."
        )
    return sites.get_values(participant_ids).astype(int)


def make_folds(
    table: pd.DataFrame,
    group_ids: dict[str, int],
    recipe: Recipe,
    training_only_ids: Iterable[str] = (),
) -> list[Fold]:
    """Split the participants of `table` into folds by `recipe.split`, keeping groups together.

    Args:
        group_ids: Each participant's group number.
        training_only_ids: Participants whom a model was trained on. Their groups are never tested.

    Raises:
        CohortError: There are fewer groups than folds, or leave-one-site-out lacks sites.
    """
    split = recipe.split
    training_only_groups = {group_ids[name] for name in training_only_ids}
    all_ids = sorted(set(table["participant_id"]))
    testable_ids = [name for name in all_ids if group_ids[name] not in training_only_groups]
    groups = np.array([group_ids[name] for name in testable_ids])
    if split.leave_site_out:
        fold_labels = _get_site_indices(table, recipe, testable_ids)
    else:
        fold_count = split.folds if split.folds > 1 else round(1 / split.test_fraction)
        if len(set(groups)) < fold_count:
            raise CohortError(
                f"Splitting needs at least {fold_count} unrelated participants whom the model has "
                f"not been trained on, and there are {len(set(groups))}. Add participants, or "
                "lower split.folds. `gpuvae check` shows the columns that link them, and --group "
                "none ignores those."
            )
        strata = _compute_strata(table, recipe, testable_ids) if split.stratify else None
        fold_labels = assign_groups_to_folds(groups, fold_count, recipe.seed, strata)
    folds = []
    is_single_split = split.folds == 1 and not split.leave_site_out
    for index, label in enumerate([0] if is_single_split else np.unique(fold_labels)):
        test_ids = tuple(
            name for name, p in zip(testable_ids, fold_labels, strict=True) if p == label
        )
        test_groups = {group_ids[name] for name in test_ids}
        folds.append(
            Fold(index, tuple(p for p in all_ids if group_ids[p] not in test_groups), test_ids)
        )
    return folds
