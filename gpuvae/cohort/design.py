"""The study design that every command shares: visits, column roles, groups and confounds."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gpuvae.cohort.groups import assign_groups, infer_groups, is_id_header, list_column_groups
from gpuvae.cohort.roles import CATEGORICAL_ROLES, Role, infer_roles
from gpuvae.cohort.samples import (
    build_sample_ids,
    build_visit_sample_table,
    has_visit_indices,
    merge_visits,
)
from gpuvae.cohort.table_reader import find_column, normalize_column_name
from gpuvae.cohort.variables import Variable, read_column, read_sites, require_column
from gpuvae.config.recipe import Recipe, load_recipe
from gpuvae.errors import CohortError, RecipeError, format_truncated_list

TABLE_CONFOUND_ROLES = (Role.SITE, Role.EQUIPMENT, Role.MOTION, Role.AGE, Role.SEX, Role.HEAD_SIZE)
CONFOUND_ROLES = (*TABLE_CONFOUND_ROLES, Role.ACQUISITION, Role.SMOOTHNESS, Role.LESION_VOLUME)
# Several columns of one of these roles encode the same quantity, so only the first is a confound.
_SINGLE_COLUMN_ROLES = (Role.MOTION, Role.AGE, Role.SEX, Role.HEAD_SIZE)
_MEASURED_ROLES = (Role.LESION_VOLUME, Role.HEAD_SIZE)  # other measurements are of smoothness
# Numeric columns of the scan table, with their names as confounds.
_ACQUISITION_NAMES = {"mean_fd": "mean_fd", "frames": "frames", "tr": "TR", "coverage": "coverage"}
_SCAN_COLUMNS = (
    "person",
    "visit",
    "session",
    "grid",
    "content",
    "duplicate_set",
    *_ACQUISITION_NAMES,
)
_MIN_SAMPLES_ON_GRID = 3  # rarer grids form one class
_MIN_RECODING_CORRELATION = 0.9
_MIN_RECODING_CLASS_VARIANCE = 0.5  # a median split keeps about two thirds of the variance


def build_scan_table(scans: Iterable[Mapping[str, object]]) -> pd.DataFrame:
    """Return a row for each scan, with NaN for what is unknown.

    Args:
        scans: The fields of each `Scan` or `StoredScan`. Each key of its `measurements` becomes
            a column, after `_SCAN_COLUMNS`.
    """
    scans = list(scans)
    table = pd.DataFrame(scans).reindex(columns=list(_SCAN_COLUMNS))
    measurements = pd.DataFrame([scan.get("measurements") or {} for scan in scans], dtype=float)
    return table.astype(dict.fromkeys(_ACQUISITION_NAMES, float)).join(measurements)


def list_duplicate_sets(scans: pd.DataFrame) -> list[list[str]]:
    """Return each set of participant ids whose scans are near-identical, from a scan table."""
    pairs = scans[["duplicate_set", "person"]].dropna().drop_duplicates()
    repeats = pairs[pairs["duplicate_set"].duplicated(keep=False)]
    return [sorted(ids) for _, ids in repeats.groupby("duplicate_set")["person"]]


def _build_continuous_variable(name: str, values: pd.Series) -> Variable:
    """Return a continuous variable from `values`, which are indexed by sample id."""
    known = values.dropna()
    return Variable(name, tuple(known.index), known.to_numpy(float), (), len(values) - len(known))


def _is_recoding(variable: Variable, target: Variable) -> bool:
    """Return whether `variable` recodes `target`, which has the same role."""
    pairs = pd.concat(
        [pd.Series(v.values, v.sample_ids) for v in (variable, target)], axis=1
    ).dropna()
    values, labels = pairs.iloc[:, 0], pairs.iloc[:, 1]
    if values.nunique() < 2 or labels.nunique() < 2:
        return False
    if target.classes:
        class_means = values.groupby(labels).transform("mean")
        return bool(class_means.var() > _MIN_RECODING_CLASS_VARIANCE * values.var())
    return abs(values.corr(labels)) > _MIN_RECODING_CORRELATION


@dataclass(frozen=True, eq=False)
class StudyDesign:
    """A study's visits, column roles, groups of related participants, and confounds.

    Get one from `Cohort.build_design` (headers and tables only) or `ScanMetadata.build_design`
    (with voxel measurements). A sample is a participant, or with `by_visit` one visit.

    Attributes:
        table: Text, with a row for each participant and visit, as `Cohort.table`.
        scans: From `build_scan_table`. Its column `person` holds the participant ids.
        recipe: Its `split` and `probe` sections name further groups, sites and confounds.
    """

    table: pd.DataFrame
    scans: pd.DataFrame
    recipe: Recipe
    _variables: dict[tuple[str, bool], Variable] = field(default_factory=dict, init=False)
    _scan_variables: dict[bool, dict[Variable, Role]] = field(default_factory=dict, init=False)

    def drop_absent_settings(self) -> "StudyDesign":
        """Return this design without the recipe's names of columns that the table lacks.

        A saved predictor's or norm's recipe names the columns of another cohort.
        """
        split, probe = self.recipe.split, self.recipe.probe
        measured = [variable.name for variable in self._get_scan_variables(by_visit=False)]
        known = set(
            map(normalize_column_name, [*self.table.columns, *measured, *CONFOUND_ROLES, "none"])
        )
        settings = {
            "split.site": split.site if normalize_column_name(split.site) in known else "",
            "split.group": split.group if normalize_column_name(split.group) in known else "",
            "probe.confounds": [name for name in probe.confounds if find_column(self.table, name)],
            "probe.not_confounds": [
                n for n in probe.not_confounds if normalize_column_name(n) in known
            ],
        }
        return replace(self, recipe=load_recipe(self.recipe, settings))

    @property
    def participant_ids(self) -> list[str]:
        """The distinct ids, sorted."""
        return sorted(set(self.table["participant_id"]))

    @cached_property
    def has_repeat_visits(self) -> bool:
        """Whether any participant has scans of several visits."""
        visit_counts = self.scans.groupby("person")["visit"].nunique()
        return has_visit_indices(self.scans) and bool((visit_counts > 1).any())

    def get_sample_ids(self, by_visit: bool) -> list[str]:
        """Return the sample id of each scan."""
        return build_sample_ids(self.scans, by_visit)

    def get_rows(self, by_visit: bool) -> pd.DataFrame:
        """Return a text table with one row for each sample, in the order of their first scans.

        Its first column, `participant_id`, holds the sample ids. Without `by_visit`, a cell that
        differs between a participant's visits is their mean if it is numeric, and otherwise NA.
        """
        if by_visit:
            return build_visit_sample_table(self.table, self.scans)
        rows = merge_visits(self._scanned_rows).set_index("participant_id")
        return rows.loc[self.scans["person"].unique()].rename_axis("participant_id").reset_index()

    @cached_property
    def _scanned_rows(self) -> pd.DataFrame:
        """The rows of `table`, without the visits whose scans were all excluded."""
        if not has_visit_indices(self.scans):
            return self.table
        ids = self.table["participant_id"]
        visits = pd.MultiIndex.from_arrays([ids, ids.groupby(ids).cumcount()])
        return self.table[visits.isin(pd.MultiIndex.from_frame(self.scans[["person", "visit"]]))]

    @cached_property
    def _covariate_roles(self) -> dict[str, Role]:
        """The roles other than id and group, with the preferred column of each role first."""
        roles = infer_roles(self.table.iloc[:, 1:])
        if not self.recipe.split.site:
            return roles
        site = require_column(self.table, self.recipe.split.site, "site")
        return {site: Role.SITE} | roles | {site: Role.SITE}

    @cached_property
    def groups_by_column(self) -> dict[str, list[list[str]]]:
        """For each of `group_columns`, the ids that share each of its values."""
        group_setting = self.recipe.split.group
        if self._is_grouping_disabled:
            return {}
        probe = self.recipe.probe
        variables = set(
            map(normalize_column_name, (*probe.targets, *probe.confounds, *probe.measures))
        )
        candidates = [
            name
            for name in self.table.columns[1:]
            if self._covariate_roles[name] is Role.NONE
            and (is_id_header(name) or normalize_column_name(name) not in variables)
        ]
        groups = infer_groups(self.table, candidates)
        if group_setting:
            column = require_column(self.table, group_setting, "group")
            groups[column] = list_column_groups(self.table, column)
        return {name: members for name, members in groups.items() if members}

    @property
    def _is_grouping_disabled(self) -> bool:
        return self.recipe.split.group == "none" and not find_column(self.table, "none")

    @property
    def group_columns(self) -> list[str]:
        """The columns whose repeated values keep participants in one fold."""
        return list(self.groups_by_column)

    @cached_property
    def duplicate_sets(self) -> list[list[str]]:
        """Each set of ids whose scans are near-identical."""
        return [] if self._is_grouping_disabled else list_duplicate_sets(self.scans)

    @cached_property
    def group_ids(self) -> dict[str, int]:
        """Each participant's group number. Relatives and repeats of one brain share one."""
        linked_sets = [members for sets in self.groups_by_column.values() for members in sets]
        repeats = self.scans[self.scans["content"].duplicated(keep=False)]
        copies = repeats.groupby("content")["person"].agg(list).tolist()
        return assign_groups(self.participant_ids, [*linked_sets, *self.duplicate_sets, *copies])

    @cached_property
    def roles(self) -> dict[str, Role]:
        """The role of each column of `table`, with the preferred column of each role first."""
        roles = {"participant_id": Role.ID} | self._covariate_roles
        for name, role in roles.items():
            if role is Role.NONE and name in self.group_columns:
                roles[name] = Role.GROUP
            elif role is Role.NONE and is_id_header(name):
                is_unique = self.table.groupby(name)["participant_id"].nunique().max() == 1
                roles[name] = Role.ID if is_unique else role
        return roles

    def get_columns(self, *roles: Role) -> list[str]:
        """Return the columns with these roles, in the order of `roles`.

        Every site and equipment column is returned, but only the preferred column of age, sex,
        motion and head size.
        """
        columns = []
        for role in roles:
            source = (
                self.roles if role in (Role.ID, Role.GROUP, Role.NONE) else self._covariate_roles
            )
            names = [name for name, other in source.items() if other is role]
            columns += names[:1] if role in _SINGLE_COLUMN_ROLES else names
        return columns

    def get_role(self, name: str) -> Role:
        """Return the role of the column `name`, however it is capitalised. NONE if it is absent."""
        return self.roles.get(find_column(self.table, name) or "", Role.NONE)

    @cached_property
    def sites(self) -> Variable | None:
        """Each participant's site, from the site column or else from a column of scanners."""
        return read_sites(self._scanned_rows, self.recipe)

    def read_variable(self, column: str, by_visit: bool = False) -> Variable:
        """Parse `column` for each sample, as classes or numbers according to its role.

        Raises:
            CohortError: The column has unparsable numbers, or codes for missing values.
        """
        if (column, by_visit) not in self._variables:
            role = self._covariate_roles.get(column)
            rows = self.get_rows(by_visit=True) if by_visit else self._scanned_rows
            variable = read_column(
                rows,
                column,
                self.recipe.probe,
                as_classes=role in CATEGORICAL_ROLES,
                as_measure=role in (Role.MOTION, Role.HEAD_SIZE),
            )
            self._variables[column, by_visit] = replace(variable, by_visit=by_visit)
        return self._variables[column, by_visit]

    def _get_scan_variables(self, by_visit: bool) -> dict[Variable, Role]:
        if by_visit not in self._scan_variables:
            self._scan_variables[by_visit] = self._average_scans(by_visit)
        return self._scan_variables[by_visit]

    def _average_scans(self, by_visit: bool) -> dict[Variable, Role]:
        """Return each scan measurement, averaged per sample, with its role."""
        samples = self.scans.groupby(np.array(self.get_sample_ids(by_visit)), sort=False)
        names = dict(_ACQUISITION_NAMES)
        if any(re.search("fw?d|displacement", n.lower()) for n in self.get_columns(Role.MOTION)):
            del names["mean_fd"]
        acquisition = [
            _build_continuous_variable(n, samples[key].mean().round(4)) for key, n in names.items()
        ]
        grids = samples["grid"].first()
        grids = grids.where(grids.map(grids.value_counts()) >= _MIN_SAMPLES_ON_GRID, "")
        codes, classes = pd.factorize(grids)
        acquisition.append(Variable("grid", tuple(grids.index), codes * 1.0, tuple(classes), 0))
        acquisition.append(_build_continuous_variable("number of scans", samples.size()))
        variables = dict.fromkeys(acquisition, Role.ACQUISITION)
        for name in self.scans.columns.difference(list(_SCAN_COLUMNS), sort=False):
            role = next((r for r in _MEASURED_ROLES if r in name), Role.SMOOTHNESS)
            if role is Role.HEAD_SIZE and self.get_columns(role):
                continue  # the table's column takes precedence, and may be the target
            variables[_build_continuous_variable(name, samples[name].mean().round(4))] = role
        return variables

    def _read_default_confound(self, column: str, by_visit: bool) -> Variable:
        """Call `read_variable`, and add to its errors how to exclude the confound."""
        try:
            return self.read_variable(column, by_visit)
        except CohortError as error:
            raise CohortError(
                f"{error} '{column}' is a default confound; to exclude it, use "
                f"--set 'probe.not_confounds={column}'."
            ) from error

    def _get_excluded_names(self) -> set[str]:
        """Return the normalised names in `probe.not_confounds`, after validating them."""
        excluded = set(map(normalize_column_name, self.recipe.probe.not_confounds))
        columns = self.table.columns[1:]
        measured = [variable.name for variable in self._get_scan_variables(by_visit=False)]
        valid = list(dict.fromkeys([*CONFOUND_ROLES, *measured, "mean_fd", *columns]))
        if unknown := excluded.difference(map(normalize_column_name, valid)):
            raise RecipeError(
                f"probe.not_confounds names {format_truncated_list(sorted(unknown))}, and the "
                "confounds are among these roles, measurements and columns: "
                f"{format_truncated_list(valid, 30)}."
            )
        return excluded

    def get_confounds(
        self, target: str = "", by_visit: bool = False, roles: Collection[Role] = CONFOUND_ROLES
    ) -> tuple[Variable, ...]:
        """Return the confounds of the column `target` that vary, with a value for each sample.

        They are the columns and scan measurements with one of `roles`, and `probe.confounds`.
        `probe.not_confounds` excludes any by its name or role. A target is not its own confound,
        and neither is a column that recodes it, such as `age_months` for `age`.

        Raises:
            CohortError: A confound's column cannot be parsed.
            RecipeError: `probe.not_confounds` has a name that is no confound.
        """
        excluded = self._get_excluded_names()
        target_column = find_column(self.table, target) if target else None
        target_role = self._covariate_roles.get(target_column or "")
        roles = [
            role
            for role in CONFOUND_ROLES
            if role in roles and normalize_column_name(role) not in excluded
        ]
        defaults = self.get_columns(*roles)
        requested = [
            require_column(self.table, name, "confound") for name in self.recipe.probe.confounds
        ]
        confounds = [
            (self.read_variable if name in requested else self._read_default_confound)(
                name, by_visit
            )
            for name in dict.fromkeys(defaults + requested)
            if name != target_column and normalize_column_name(name) not in excluded
        ]
        if target_column and target_role in _SINGLE_COLUMN_ROLES:
            same_role = set(self.get_columns(target_role)).difference(requested)
            labels = self.read_variable(target_column, by_visit)
            confounds = [
                c for c in confounds if not (c.name in same_role and _is_recoding(c, labels))
            ]
        excluded.add(normalize_column_name(target))
        confounds += [
            variable
            for variable, role in self._get_scan_variables(by_visit).items()
            if role in roles and normalize_column_name(variable.name) not in excluded
        ]
        return tuple(confound for confound in confounds if len(set(confound.values)) > 1)
