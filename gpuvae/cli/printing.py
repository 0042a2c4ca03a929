"""Print the results of commands. Imports are local, so that `--help` loads no numerical library."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuvae.cli.process import is_rank_zero

if TYPE_CHECKING:
    import pandas as pd

    from gpuvae.results import Run


def print_lines(*lines: object) -> None:
    """Print `lines`, on rank 0 only."""
    if is_rank_zero():
        print(*lines, sep="\n")


def print_scores(scores: Any, *footer: object) -> None:
    """Print the primary metrics of `scores`, followed by the `footer` lines."""
    from gpuvae.results import format_primary_metrics

    print_lines("", format_primary_metrics(scores).to_string(index=False), "", *footer)


def _format_verdicts(finished_run: "Run") -> list[str]:
    """Return the lines with each target's verdict and added value, then an empty line."""
    from gpuvae.reporting.summaries import format_verdict_lines

    return [*format_verdict_lines(finished_run), ""]


def print_run(finished_run: "Run", scores_only: bool) -> None:
    """Print the scores of `finished_run`, and unless `scores_only` its verdicts and pages."""
    directory = finished_run.path
    if scores_only:
        footer = ["Untested. For verdicts, repeat without --scores-only.", f"Tables: {directory}"]
    else:
        pages = [f"Quality control: {directory / 'qc.html'}", f"Report: {finished_run.report}"]
        footer = [*_format_verdicts(finished_run), *pages]
    print_scores(finished_run.scores, *footer)


def print_demo(finished_run: "Run") -> None:
    """Print the scores and verdicts of the simulated `finished_run`."""
    footer = ["These scans are simulated.", f"Report: {finished_run.report}"]
    print_scores(finished_run.scores, *_format_verdicts(finished_run), *footer)


def print_predictions(
    table: "pd.DataFrame", output_directory: Path | None, compare: str | None = None
) -> None:
    """Print the findings and paths in `output_directory`, or `table` if that is None.

    `compare` is the column of groups whose age gaps were compared.
    """
    from gpuvae.io import format_tsv
    from gpuvae.reporting.summaries import format_prediction_lines

    if output_directory is None:
        print_lines(format_tsv(table).rstrip())
        return
    if lines := format_prediction_lines(output_directory, compare):
        print_lines("", *lines, "")
    print_lines(f"Predictions: {output_directory / 'predictions.tsv'}")
    if (output_directory / "report.html").exists():
        print_lines(f"Report: {output_directory / 'report.html'}")


def print_deviations(table: "pd.DataFrame", output_directory: Path) -> None:
    """Print a summary of the deviations `table`, and the path of its report."""
    from gpuvae.reporting.deviation_report import summarize_deviations

    print_lines(summarize_deviations(table), f"Report: {output_directory / 'report.html'}")
