"""The upgrades of old runs that need fitting or a study design. `io.migration` has all others."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from gpuvae.cohort.roles import Role
from gpuvae.cohort.variables import Variable
from gpuvae.config.recipe import load_recipe
from gpuvae.evaluation.cross_validation import FoldEvaluator, fit_fold_predictor
from gpuvae.evaluation.study import Study
from gpuvae.latents.latents import Latents
from gpuvae.predictor.predictor import Predictor
from gpuvae.runtime.backend import Backend
from gpuvae.store.contract import InputContract
from gpuvae.store.store import Store
from gpuvae.training.model import Model

_FORMAT_2_CONFOUND_ROLES = (Role.SITE, Role.EQUIPMENT, Role.MOTION, Role.ACQUISITION)


def restore_saved_confounds(study: Study, verdicts: pd.DataFrame) -> Study:
    """Return `study` with only the confounds that a run of format 1 or 2 used.

    Args:
        verdicts: The run's verdicts.tsv, which names them. It is empty in format 1.
    """

    def select_confounds(target: Variable) -> tuple[Variable, ...]:
        design = study.design
        if not verdicts.empty:
            saved = f", {verdicts.set_index('target')['confounds'].fillna('')[target.name]}, "
            columns = design.get_columns(*_FORMAT_2_CONFOUND_ROLES)
            unused = [name for name in columns if f", {name}, " not in saved]
            settings = {"probe.not_confounds": [*design.recipe.probe.not_confounds, *unused]}
            design = replace(design, recipe=load_recipe(design.recipe, settings))
        return design.get_confounds(target.name, target.by_visit, _FORMAT_2_CONFOUND_ROLES)

    return replace(study, confounds={t.name: select_confounds(t) for t in study.targets})


def fit_missing_predictor(
    study: Study,
    store: Store,
    load_model: Callable[[int], Model],
    load_latents: Callable[[int], Latents],
    backend: Backend,
) -> Predictor:
    """Fit the predictor and input contract that a run of format 1 did not save.

    `load_model` and `load_latents` take a fold's index.
    """
    recipe = study.recipe
    contract = InputContract.fit(store, store.roster.people, recipe)
    folds = [
        (
            replace(load_model(fold.index), contract=contract),
            fit_fold_predictor(
                FoldEvaluator(study, fold, backend),
                load_latents(fold.index),
                recipe.probe.probes[0],
            ),
        )
        for fold in study.folds
    ]
    return Predictor.from_folds(folds, study.targets, recipe, store, backend, {})
