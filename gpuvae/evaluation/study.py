"""The targets, folds and confounds of a prediction analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gpuvae import io
from gpuvae.cohort.design import StudyDesign
from gpuvae.cohort.samples import get_participant_id
from gpuvae.cohort.splits import Fold, make_folds
from gpuvae.cohort.variables import Variable, read_targets
from gpuvae.config.recipe import Recipe
from gpuvae.errors import CohortError, format_truncated_list
from gpuvae.evaluation.permutation_tests import PermutationScheme, get_permutation_count

_MAX_TRACKED_PARTICIPANTS = 1500  # limits the size of the smoother matrix


@dataclass(frozen=True, eq=False)
class Study:
    """A study design with its targets and cross-validation folds."""

    design: StudyDesign
    targets: tuple[Variable, ...]
    folds: tuple[Fold, ...] = ()
    confounds: dict[str, tuple[Variable, ...]] = field(default_factory=dict)  # by target name
    _permutation_schemes: dict[Variable, PermutationScheme] = field(
        default_factory=dict, init=False
    )

    @classmethod
    def from_design(
        cls,
        design: StudyDesign,
        targets: Sequence[Variable] | None = None,
        folds: Sequence[Fold] = (),
    ) -> "Study":
        """Build a study of `targets`, by default those in the recipe's `probe.targets`."""
        if targets is None:
            if not design.recipe.probe.targets:
                raise CohortError("There is nothing to predict. Name a column with --target.")
            targets = read_targets(design.table, design.scans, design.recipe)
        return cls(design, tuple(targets), tuple(folds))

    @property
    def table(self) -> pd.DataFrame:
        return self.design.table

    @property
    def scans(self) -> pd.DataFrame:
        return self.design.scans

    @property
    def recipe(self) -> Recipe:
        return self.design.recipe

    @property
    def group_ids(self) -> dict[str, int]:
        """Each participant's group number. The members of a group share a fold."""
        return self.design.group_ids

    def assign_folds(self, training_only_ids: Sequence[str] = ()) -> "Study":
        """Return a copy with new folds, which never test `training_only_ids` or their groups."""
        return self.with_folds(
            make_folds(self.table, self.group_ids, self.recipe, training_only_ids)
        )

    def split_sample_ids(self, target: Variable, fold: Fold) -> tuple[list[str], list[str]]:
        """Return the ids of the target's training samples and test samples in `fold`."""
        train = set(fold.train)
        test = set(fold.test)
        return (
            [
                sample_id
                for sample_id in target.sample_ids
                if get_participant_id(sample_id) in train
            ],
            [sample_id for sample_id in target.sample_ids if get_participant_id(sample_id) in test],
        )

    def _validate_folds(self, target: Variable, folds: list[Fold]) -> None:
        """Raise CohortError if `target` cannot be fitted in every fold, or scored in any fold."""
        fold_noun = "site" if self.recipe.split.leave_site_out else "fold"
        site_hint = "Use --set split.leave_site_out=false." if fold_noun == "site" else ""
        stratify_hint = f"Add participants, or use --set 'split.stratify={target.name}'."
        can_be_scored = False
        for fold in folds:
            train, test = (
                set(target.get_values(ids)) for ids in self.split_sample_ids(target, fold)
            )
            can_be_scored |= len(test) > 1
            absent = [name for code, name in enumerate(target.classes) if code not in train]
            if absent or len(train) < 2:
                problem = (
                    f"no '{format_truncated_list(absent)}'" if absent else "fewer than 2 values"
                )
                raise CohortError(
                    f"The training participants for '{target.name}' have {problem} in {fold_noun} "
                    f"{fold.index + 1} of {len(folds)}. A probe requires every class, or at least "
                    f"2 distinct values. {site_hint or stratify_hint}"
                )
        if not can_be_scored:
            raise CohortError(
                f"Each {fold_noun} has only one class or value of '{target.name}' to test on, but "
                f"scoring requires at least 2. {site_hint or stratify_hint}"
            )

    def with_folds(self, folds: list[Fold]) -> "Study":
        """Return a copy with `folds`. Raises CohortError if they cannot evaluate a target."""
        for target in self.targets:
            self._validate_folds(target, folds)
            self.get_confounds(target)
        return replace(self, folds=tuple(folds))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tables, groups, folds and settings that determine the probes' results."""
        return io.compute_fingerprint(
            self.table.to_csv(),
            self.scans.to_csv(),
            self.group_ids,
            self.folds,
            self.recipe.model_dump(include={"seed", "split", "probe"}),
        )

    @property
    def sites(self) -> Variable | None:
        return self.design.sites

    @cached_property
    def tracked_ids(self) -> frozenset[str]:
        """A random subset of the test participants, for which the ridge smoother is kept."""
        tested = sorted(participant_id for fold in self.folds for participant_id in fold.test)
        shuffled = np.random.default_rng(self.recipe.seed).permutation(tested)
        return frozenset(shuffled[:_MAX_TRACKED_PARTICIPANTS].tolist())

    @property
    def permutation_count(self) -> int:
        return get_permutation_count(self.recipe.probe.permutations, len(self.targets))

    def get_scan_sample_ids(self, target: Variable) -> list[str]:
        """Return each scan's sample id: its visit if `target.by_visit`, else its participant."""
        return self.design.get_sample_ids(target.by_visit)

    def get_groups(self, sample_ids: Sequence[str]) -> np.ndarray:
        """Return each sample's integer group. Relatives and repeat visits form one group."""
        return np.array([self.group_ids[get_participant_id(sample_id)] for sample_id in sample_ids])

    def get_site_indices(self, sample_ids: Sequence[str]) -> np.ndarray:
        """Return each sample's index into `sites.classes`, or -1 if its site is unknown."""
        site_by_participant = (
            dict(zip(self.sites.sample_ids, self.sites.values, strict=True)) if self.sites else {}
        )
        return np.array(
            [
                int(site_by_participant.get(get_participant_id(sample_id), -1))
                for sample_id in sample_ids
            ]
        )

    def get_confounds(self, target: Variable) -> tuple[Variable, ...]:
        """Return the confounds that `target` is adjusted for. The result is cached."""
        if target.name not in self.confounds:
            self.confounds[target.name] = self.design.get_confounds(target.name, target.by_visit)
        return self.confounds[target.name]

    def get_permutation_scheme(self, target: Variable) -> PermutationScheme:
        """Return the target's permutation scheme. The result is cached.

        Stratified folds depend on the labels, so their labels are permuted only within a fold.
        """
        if target not in self._permutation_schemes:
            stratified = self.folds if self.recipe.split.stratify else ()
            fold_by_participant = {
                participant_id: fold.index for fold in stratified for participant_id in fold.test
            }
            blocks = np.array(
                [
                    fold_by_participant.get(get_participant_id(sample_id), -1)
                    for sample_id in target.sample_ids
                ]
            )
            groups = self.get_groups(target.sample_ids)
            confounds = self.get_confounds(target)
            self._permutation_schemes[target] = PermutationScheme(
                target.sample_ids,
                target.values,
                len(target.classes),
                confounds,
                groups,
                blocks,
                self.recipe.seed,
            )
        return self._permutation_schemes[target]
