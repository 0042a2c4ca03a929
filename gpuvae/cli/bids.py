"""The BIDS App `gpuvae-bids`, which splits `gpuvae run` into a participant and a group level."""

from collections import Counter
from enum import StrEnum, auto
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

import gpuvae as gv
from gpuvae.cli import options, printing
from gpuvae.cli.process import run_application

_LABEL_FLAGS = ("--participant-label", "--participant_label")

app = options.create_application("")


class AnalysisLevel(StrEnum):
    PARTICIPANT = auto()
    GROUP = auto()


def repeat_label_flags(arguments: list[str]) -> list[str]:
    """Return `arguments` with a flag before each label: Typer's options take one value each."""
    result: list[str] = []
    is_in_labels = False
    for argument in arguments:
        if argument.startswith("-"):
            is_in_labels = argument.partition("=")[0] in _LABEL_FLAGS
        elif is_in_labels and result[-1] not in _LABEL_FLAGS:
            result.append(_LABEL_FLAGS[0])
        result.append(argument)
    return result


class _BidsCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, repeat_label_flags(args))


@app.command(cls=_BidsCommand, no_args_is_help=True)
@partial(options.add_setting_options, shorthands=options.RUN_OPTIONS)
def run_level(
    bids_dir: Annotated[
        Path, Argument(help="Raw T1 scans, or the volumes or surfaces of fMRIPrep or XCP-D.")
    ],
    output_dir: Annotated[
        Path, Argument(help="Shared by both levels. The study's results go to its group/.")
    ],
    analysis_level: Annotated[AnalysisLevel, Argument(help="participant, and then group.")],
    participant_label: Annotated[
        list[str] | None,
        Option(
            *_LABEL_FLAGS,
            metavar="LABEL ...",
            help="Labels, with or without sub-, separated by spaces. By default, everyone.",
        ),
    ] = None,
    participants: options.Participants = None,
    recipe: options.RecipeName = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    scores_only: options.ScoresOnly = False,
    version: options.Version = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Run a gpuvae study as a BIDS App. Give both levels the same options.

    The participant level registers raw T1 scans, or resamples and denoises fMRI. It needs no
    --target, and can be a job array. The group level is `gpuvae run`: it reuses that work, and
    processes any scan whose output is missing or outdated.
    """
    directories = bids_dir.expanduser(), output_dir.expanduser()
    loaded_recipe = gv.load_recipe(recipe or "default", settings)
    arguments = (*directories, loaded_recipe, participant_label or (), participants)
    if analysis_level is AnalysisLevel.PARTICIPANT:
        from gpuvae.workflow.bids.participant import run_participant_level

        counts = Counter(run_participant_level(*arguments, device=device).values())
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        printing.print_lines(f"Scans: {summary or 'none'}", f"Output: {output_dir}")
    else:
        from gpuvae.workflow.bids.group import run_group_level

        finished_run = run_group_level(
            *arguments, device=device, overwrite=overwrite, scores_only=scores_only
        )
        printing.print_run(finished_run, scores_only)


def main() -> None:
    """Run `gpuvae-bids`."""
    run_application(lambda: app(prog_name="gpuvae-bids"))


if __name__ == "__main__":  # for `torchrun -m`
    main()
