"""Reject settings that are valid but would have no effect where they are given."""

from gpuvae.config.recipe import (
    DEFAULTS,
    CohortSettings,
    Recipe,
    Settings,
    flatten_settings,
    load_recipe,
    normalize_settings,
)
from gpuvae.errors import RecipeError, raise_if_problems

# Settings that change a stage's speed, but not its results.
_PERFORMANCE_SETTINGS = ("train.feed", "train.compile")


def require_same_cohort_settings(recipe: Recipe, cohort_settings: CohortSettings) -> None:
    """Raise RecipeError if `recipe.cohort` has a filter that the cohort was not read with."""
    for name, value in recipe.cohort.model_dump(exclude={"skip_bad"}).items():
        if value and value != getattr(cohort_settings, name):
            raise RecipeError(f"cohort.{name} selects the scans, so pass it to read_cohort too.")


def require_finished_stages_unchanged(
    settings: Settings, saved_recipe: Recipe, finished_sections: tuple[str, ...], command: str
) -> None:
    """Raise RecipeError if `settings` changes a recipe section whose stage has already run.

    Args:
        saved_recipe: The recipe that produced the command's input.
        finished_sections: The sections of the stages that have run, such as `prepare`.
        command: The name of the command, for the message.
    """
    saved = dict(flatten_settings(saved_recipe.model_dump()))
    requested = dict(flatten_settings(load_recipe(saved_recipe, settings).model_dump()))
    raise_if_problems(
        [
            f"{command} cannot change {key}, which was {saved[key]!r} when its input was made. "
            "Omit it, or repeat the earlier stage with it."
            for key in normalize_settings(settings)
            if key.partition(".")[0] in finished_sections
            and key not in _PERFORMANCE_SETTINGS
            and requested[key] != saved[key]
        ],
        RecipeError,
    )


def check_ineffective_settings(recipe: Recipe, is_series: bool) -> list[str]:
    """Return an error message for each non-default setting that would have no effect.

    Args:
        is_series: Whether the scans are 4D.
    """
    probes = recipe.probe.probes
    series_settings = ("low_pass", "high_pass", "scrub_fd")
    requirements = {f"clean.{name}": ("4D scans", is_series) for name in series_settings} | {
        "clean.confounds": ("4D scans", is_series or recipe.clean.confounds == "none"),
        "prepare.max_frames": ("4D scans", is_series),
        "prepare.window": ("4D scans", is_series),
        "prepare.window_seconds": ("4D scans", is_series or "raw" in recipe.model.views),
        "split.test_fraction": (
            "split.folds=1",
            recipe.split.folds == 1 and not recipe.split.leave_site_out,
        ),
        "split.stratify": ("folds that are not sites", not recipe.split.leave_site_out),
        "model.threshold": ("the raw view", "raw" in recipe.model.views),
        "train.patience": ("train.held_back above 0", recipe.train.held_back != 0),
        "probe.kernel": ("the svm or msvm probe", "svm" in probes or "msvm" in probes),
        "probe.lstm_epochs": ("the lstm probe", "lstm" in probes),
    }
    values = dict(flatten_settings(recipe.model_dump()))
    return [
        f"The setting {key} would have no effect, as it needs {requirement}. Omit it."
        for key, (requirement, is_met) in requirements.items()
        if not is_met and values[key] != DEFAULTS[key]
    ]
