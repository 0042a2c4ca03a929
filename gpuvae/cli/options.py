"""The arguments and options that the commands of `gpuvae` and `gpuvae-bids` share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gpuvae as gv


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gpuvae {gv.__version__}")
        raise typer.Exit


Data = Annotated[
    Path,
    Argument(help="A BIDS, fMRIPrep or plain directory of scans, or a table with a path column."),
]
StoreDirectory = Annotated[Path, Argument(help="A store: the output directory of `prepare`.")]
RunDirectory = Annotated[Path, Argument(help="The output directory of `run`.")]
OutputDirectory = Annotated[
    Path, Option(help="A new or empty directory, or this command's earlier output.")
]
Participants = Annotated[
    Path | None, Option(help="The participants table. By default, the one in DATA.")
]
RecipeName = Annotated[
    str | None, Option(help="The configuration: default, thesis or a TOML file.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace results of other data, or tables that were edited.")
]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
ScoresOnly = Annotated[
    bool, Option("--scores-only", help="Skip the baselines, permutation tests, maps and report.")
]
Version = Annotated[
    bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
]

# Maps each option that abbreviates a setting to (setting, option type, help text).
Shorthands = dict[str, tuple[str, Any, str]]
SELECTION_OPTIONS: Shorthands = {
    "task": ("cohort.task", str, "Use only scans of this task."),
    "space": (
        "cohort.space",
        str,
        "Use only scans in this space: a template, or a surface mesh such as fsLR or fsaverage5.",
    ),
    "resolution": ("cohort.resolution", str, "Use only scans with this res label."),
    "session": ("cohort.session", str, "Use only scans of this session."),
    "suffix": ("cohort.suffix", str, "Use only scans with this suffix, such as bold or T1w."),
    "desc": ("cohort.desc", str, "Use only scans with this desc label."),
    "echo": ("cohort.echo", str, "Use only scans of this echo."),
    "pattern": (
        "cohort.pattern",
        list[str],
        "A glob for the scans, with {id} for the participant and {hemi} for the hemisphere of "
        "surface files. Repeat it for more modalities.",
    ),
    "where": (
        "cohort.where",
        str,
        "Use only participants who match this query, as in \"group == 'control'\".",
    ),
    "exclude": ("cohort.exclude", Path, "A list or table of participant ids to exclude."),
    "id-column": ("cohort.id_column", str, "The table's column of participant ids."),
    "skip-bad": ("cohort.skip_bad", bool, "Exclude unusable scans and continue."),
}
STUDY_OPTIONS: Shorthands = {
    "target": ("probe.targets", list[str], "A column to predict. Repeatable."),
    "positive": ("probe.positive", list[str], "The positive class of a binary target. Repeatable."),
    "confound": (
        "probe.confounds",
        list[str],
        "A confound, besides those detected automatically. Repeatable.",
    ),
    "group": ("split.group", str, "A column of groups, such as families, to keep within one fold."),
    "atlas": (
        "baselines.atlas",
        Path,
        "Labels, to name peaks and for a connectivity baseline: a NIfTI file, or for surfaces a "
        "dlabel or .annot file.",
    ),
}
NORM_OPTIONS: Shorthands = {
    "covariate": (
        "deviations.covariates",
        list[str],
        "A covariate besides age, sex and site. Repeatable.",
    ),
    "group": STUDY_OPTIONS["group"],
}
FINE_TUNE_OPTIONS: Shorthands = {"from": ("train.start_from", Path, "A model to fine-tune.")}
RUN_OPTIONS = STUDY_OPTIONS | FINE_TUNE_OPTIONS | SELECTION_OPTIONS
_SET_OPTION: Shorthands = {"set": ("", list[str], "A setting, as key=value. Repeatable.")}


def create_application(description: str) -> typer.Typer:
    """Return a Typer application with plain help text and tracebacks."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def add_setting_options(
    command: Callable[..., None], shorthands: Shorthands
) -> Callable[..., None]:
    """Return `command` with `shorthands` and `--set` as options in its signature.

    `command` receives their values in one `settings` dict.
    """
    options = {
        f"option_{flag.replace('-', '_')}": (flag, *rest)
        for flag, rest in (shorthands | _SET_OPTION).items()
    }

    @functools.wraps(command)
    def call_with_settings(**arguments: Any) -> None:
        from gpuvae.config.recipe import parse_setting

        values = {key: arguments.pop(name) for name, (_, key, _, _) in options.items()}
        settings = dict(map(parse_setting, values.pop("") or ()))
        command(**arguments, settings=settings | {k: v for k, v in values.items() if v})

    declared = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[option_type | None, Option(f"--{flag}", help=help_text)],
        )
        for name, (flag, _, option_type, help_text) in options.items()
    ]
    call_with_settings.__signature__ = inspect.Signature(declared + added)  # type: ignore[attr-defined]
    call_with_settings.__annotations__ = {p.name: p.annotation for p in declared + added}
    return call_with_settings
