"""Validate a cohort and recipe before a run, reading only image headers and tables."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from gpuvae.cohort.cohort import Cohort, add_skip_bad_hint
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.roles import Role
from gpuvae.cohort.variables import Variable, read_target, require_column
from gpuvae.config.components import check_baselines, check_probes, resolve_architecture_name
from gpuvae.config.recipe import Recipe, RecipeLike, Settings, load_recipe
from gpuvae.config.resolution import resolve_cohort_recipe, resolve_views
from gpuvae.display import SummaryMixin
from gpuvae.errors import GpuvaeError, format_truncated_list, raise_if_problems
from gpuvae.evaluation.out_of_fold import OutOfFoldPredictions
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.table_baselines import predict_from_confounds
from gpuvae.evaluation.unused_columns import describe_predictive_columns
from gpuvae.evaluation.verdicts import MIN_UNEXPLAINED_FRACTION
from gpuvae.store.fmriprep_confounds import read_mean_displacement
from gpuvae.store.grid import Grid
from gpuvae.store.modalities import build_modality_recipes
from gpuvae.store.plan import StorePlan, count_exclusion_reasons, make_plan
from gpuvae.store.space_detection import RegistrationNeed

_MAX_COLUMNS_SHOWN = 12  # as possible targets, when none is named
_REGISTRATION_DESCRIPTIONS = {
    RegistrationNeed.REQUIRED: "the scans will be registered to ICBM152, and their head size "
    "becomes a confound",
    RegistrationNeed.UNDECIDED: "only if the voxels show T1 scans that are not in one space",
}


@dataclass(frozen=True, eq=False, repr=False)
class CheckResult(SummaryMixin):
    """The result of `check`: `details` describe the cohort, and `problems` include their fixes."""

    details: dict[str, object]
    problems: list[str]
    recipe: Recipe  # resolved for this cohort
    plan: StorePlan

    def build_summary(self) -> dict[str, object]:
        return self.details | {"problems": len(self.problems) or "none"}

    def insist(self) -> None:
        """Raise one error that lists all `problems`, if there are any."""
        raise_if_problems(self.problems)


def _describe_plan(cohort: Cohort, plan: StorePlan) -> dict[str, object]:
    """Return the cohort's summary, with the planned store's grid and size, and the exclusions."""
    size = plan.compute_store_bytes(math.prod(plan.grid.shape))
    reasons = count_exclusion_reasons([*cohort.exclusions, *plan.exclusions])
    exclusions = (f"{count:,} ({reason})" for reason, count in reasons.items())
    store = f"{plan.grid.describe()}, at most {size / 1e9:.2f} GB"
    details = cohort.build_summary()
    if plan.registration_need in _REGISTRATION_DESCRIPTIONS:
        details["registration"] = _REGISTRATION_DESCRIPTIONS[plan.registration_need]
    return details | {"store": store, "excluded": format_truncated_list(exclusions) or "none"}


def _build_planned_scan_table(plan: StorePlan) -> pd.DataFrame:
    """Build the table of acquisition properties from the scans' headers and confounds files."""
    grids = plan.get_scan_grids()
    coverage = {
        grid: plan.volume_grid.compute_overlap_fraction(grid) if isinstance(grid, Grid) else 1.0
        for grid in set(grids)
    }
    rows = plan.build_scan_records()
    for row, scan, grid in zip(rows, plan.scans, grids, strict=True):
        row |= {"frames": plan.frame_capacities[scan], "tr": scan.tr, "coverage": coverage[grid]}
        if plan.registration_need is RegistrationNeed.REQUIRED:  # all will be on one grid
            row |= {"grid": "", "coverage": 1.0}
        if (
            scan.confounds.paths
            and scan.confounds.is_unambiguous
            and scan.confounds.paths[0].is_file()
        ):
            row["mean_fd"] = read_mean_displacement(scan.confounds.paths[0])
    return build_scan_table(rows)


def _describe_confound_baseline(study: Study, target: Variable) -> str:
    """Cross-validate a model of `target` from its confounds alone, and describe its score."""
    fold_predictions = [
        predict_from_confounds(study, fold, target)
        for fold in study.folds
        if study.split_sample_ids(target, fold)[1]
    ]
    predictions = OutOfFoldPredictions(study, target, fold_predictions)
    metric = predictions.metrics[0]
    chance = 0.5 if target.classes else abs(target.values - target.values.mean()).mean()
    value = predictions.estimate_metric(metric).value
    score = f"{metric.label} {value:.3g}, where chance is {chance:.3g}"
    if study.get_permutation_scheme(target).unexplained_fraction < MIN_UNEXPLAINED_FRACTION:
        return f"{score}; it can hardly be separated from them"
    return score


def _describe_design(design: StudyDesign) -> dict[str, object]:
    """Describe the roles of the table's columns, and the confounds."""
    columns = {role: [n for n in design.roles if design.roles[n] is role] for role in Role}
    roles = [
        f"{role}: {format_truncated_list(names, _MAX_COLUMNS_SHOWN)}"
        for role, names in columns.items()
        if names
    ]
    return {
        "roles": "; ".join(roles),
        "confounds": ", ".join(confound.name for confound in design.get_confounds()) or "none",
    }


def _describe_study(design: StudyDesign) -> dict[str, object]:
    """Describe the folds, and how well confounds and unused columns predict each target."""
    study = Study.from_design(design).assign_folds()
    columns = " or ".join(f"'{name}'" for name in design.group_columns)
    grouping = f", keeping those who share {columns} together" if columns else ""
    details: dict[str, object] = {"folds": f"{len(study.folds)}{grouping}"}
    for target in study.targets:
        if study.get_confounds(target):
            details[f"{target.name} by confounds alone"] = _describe_confound_baseline(
                study, target
            )
        if description := describe_predictive_columns(study, target):
            details[f"{target.name} by unused columns"] = description
    return details


def check(
    cohort: Cohort,
    targets: str | Sequence[str] = (),
    recipe: RecipeLike = "default",
    settings: Settings = (),
) -> CheckResult:
    """Describe the cohort, its targets and its planned store, and list every problem.

    The arguments are those of `run`. Call `insist()` on the result to raise its problems.
    """
    recipe = load_recipe(recipe, settings)
    other_values = [other.prepare.values for other in build_modality_recipes(cohort, recipe)]
    resolved = resolve_cohort_recipe(recipe, cohort.settings, targets, other_values)
    plan = make_plan(cohort, resolved)
    details = _describe_plan(cohort, plan)
    modality_plans = map(
        make_plan, cohort.extra_modalities, build_modality_recipes(cohort, resolved)
    )
    problems = add_skip_bad_hint(
        [problem for store_plan in (plan, *modality_plans) for problem in store_plan.problems]
    )
    participant_ids = {scan.person for scan in plan.scans or cohort.scans}
    table = cohort.table[cohort.table["participant_id"].isin(participant_ids)]
    is_series = plan.is_series

    @contextmanager
    def collect_problems() -> Iterator[None]:
        try:
            yield
        except GpuvaeError as error:
            problems.extend({str(error)}.difference(problems))

    with collect_problems():
        # Only the voxels show whether series are demeaned, so `run` resolves the views again.
        with_views = resolve_views(resolved, is_series, is_surface=not isinstance(plan.grid, Grid))
        details["views"] = format_truncated_list(with_views.model.views)
        if not resolved.model.views and plan.registration_need is not RegistrationNeed.NONE:
            details["views"] = f"{details['views']}, and deformation for affinely aligned T1 scans"
        check_probes(with_views, is_series)
    with collect_problems():
        check_baselines(resolved)
    with collect_problems():
        resolve_architecture_name(resolved.model.architecture, is_series)
    for name in (*resolved.probe.measures, *resolved.probe.verbatim):
        with collect_problems():
            require_column(table, name, "setting's column")
    if not plan.scans:
        return CheckResult(details, problems, resolved, plan)
    scans = _build_planned_scan_table(plan)
    for name in resolved.probe.targets:
        with collect_problems():
            target = read_target(table, name, resolved.split.folds, resolved.probe, scans)
            details[f"target {name}"] = target.format_summary()
    for name in [] if resolved.probe.targets else table.columns[1 : 1 + _MAX_COLUMNS_SHOWN]:
        with suppress(GpuvaeError):
            details[f"column {name}"] = read_target(table, name, 2, scans=scans).format_summary()
    design = StudyDesign(table, scans, resolved)
    with collect_problems():
        details |= _describe_design(design)
        del details["columns"]  # the roles list them
    if resolved.probe.targets:
        with collect_problems():
            details |= _describe_study(design)
    if resolved.baselines.atlas:
        from gpuvae.latents.atlas import read_grid_labels  # slow to import

        with collect_problems():
            read_grid_labels(Path(resolved.baselines.atlas), plan.grid)
    return CheckResult(details, problems, resolved, plan)
