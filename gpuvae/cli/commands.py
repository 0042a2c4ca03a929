"""The commands of `gpuvae`. Each wraps the Python function of the same name."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gpuvae as gv
from gpuvae.cli import printing
from gpuvae.cli.options import (
    FINE_TUNE_OPTIONS,
    NORM_OPTIONS,
    RUN_OPTIONS,
    SELECTION_OPTIONS,
    STUDY_OPTIONS,
    Data,
    Device,
    OutputDirectory,
    Overwrite,
    Participants,
    RecipeName,
    RunDirectory,
    ScoresOnly,
    Shorthands,
    StoreDirectory,
    Version,
    add_setting_options,
    create_application,
)
from gpuvae.cli.printing import print_lines
from gpuvae.errors import GpuvaeError

app = create_application(
    "Learn representations of brain volumes or surfaces, and cross-validate what they predict."
)


@app.callback()
def _define_global_options(version: Version = False) -> None:
    pass


def _register_command(shorthands: Shorthands) -> Callable[[Callable[..., None]], object]:
    """Return a decorator that adds a command to `app`, with `add_setting_options(shorthands)`."""
    return lambda function: app.command()(add_setting_options(function, shorthands))


def _load_cohort_and_recipe(
    data: Path, participants: Path | None, recipe: str | None, settings: dict[str, Any]
) -> tuple[Any, Any]:
    """Return the cohort and the recipe. The command reports unreadable scans with other errors."""
    from gpuvae.cohort.cohort import build_cohort

    loaded_recipe = gv.load_recipe(recipe or "default", settings)
    return build_cohort(data, participants, loaded_recipe.cohort), loaded_recipe


@_register_command(RUN_OPTIONS)
def run(
    data: Data,
    out: OutputDirectory,
    participants: Participants = None,
    recipe: RecipeName = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    scores_only: ScoresOnly = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Run every stage with cross-validation, from scans to scores and a report. Resumable."""
    cohort, loaded_recipe = _load_cohort_and_recipe(data, participants, recipe, settings)
    finished_run = gv.run(
        cohort,
        out,
        recipe=loaded_recipe,
        device=device,
        overwrite=overwrite,
        scores_only=scores_only,
    )
    printing.print_run(finished_run, scores_only)


@_register_command(STUDY_OPTIONS | SELECTION_OPTIONS)
def check(
    data: Data,
    participants: Participants = None,
    recipe: RecipeName = None,
    *,
    settings: dict[str, Any],
) -> None:
    """List the data that a run would use, and any problems. Reads only headers and tables."""
    cohort, loaded_recipe = _load_cohort_and_recipe(data, participants, recipe, settings)
    result = gv.check(cohort, recipe=loaded_recipe)
    print_lines(result)
    result.insist()


@_register_command(SELECTION_OPTIONS)
def register(
    data: Data,
    out: OutputDirectory,
    participants: Participants = None,
    recipe: RecipeName = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Bias-correct T1 heads, align them to ICBM152 and extract their brains. Resumable."""
    cohort, loaded_recipe = _load_cohort_and_recipe(data, participants, recipe, settings)
    directory = gv.register(cohort, out, loaded_recipe, device=device, overwrite=overwrite)
    print_lines(f"Registered scans: {directory}", f"Quality control: {directory / 'qc.html'}")


@_register_command(SELECTION_OPTIONS)
def prepare(
    data: Data,
    out: OutputDirectory,
    participants: Participants = None,
    recipe: RecipeName = None,
    like: Annotated[
        Path | None,
        Option(help="A model. Prepare the scans like its training scans, and validate them."),
    ] = None,
    device: Device = "auto",
    *,
    settings: dict[str, Any],
) -> None:
    """Decompress, mask and denoise the scans into a store (a prepared cache)."""
    cohort, loaded_recipe = _load_cohort_and_recipe(data, participants, recipe, settings)
    model = gv.load_model(like, "cpu") if like else None
    print_lines(gv.prepare(cohort, out, loaded_recipe, settings, like=model, device=device))


@_register_command(FINE_TUNE_OPTIONS)
def train(
    store: StoreDirectory,
    out: OutputDirectory,
    people: Annotated[Path | None, Option(help="A list or table of the ids to train on.")] = None,
    recipe: RecipeName = None,
    device: Device = "auto",
    *,
    settings: dict[str, Any],
) -> None:
    """Train one VAE for each view (an input derived from the scans, such as the mean image)."""
    from gpuvae.cohort.id_matching import read_ids

    print_lines(
        gv.train(
            gv.Store(store),
            out,
            read_ids(people) if people else None,
            recipe,
            settings,
            device=device,
        )
    )


@_register_command({})
def encode(
    store: StoreDirectory,
    model: Annotated[Path, Option(help="The output directory of `train`.")],
    out: OutputDirectory,
    device: Device = "auto",
    *,
    settings: dict[str, Any],
) -> None:
    """Encode every frame of a store into latents."""
    print_lines(gv.encode(gv.Store(store), model, out, settings, device=device))


@_register_command(STUDY_OPTIONS)
def probe(
    latents: Annotated[Path, Argument(help="The output directory of `encode`.")],
    out: OutputDirectory,
    transductive: Annotated[
        bool, Option("--transductive", help="Also score the model's training participants.")
    ] = False,
    recipe: RecipeName = None,
    device: Device = "auto",
    *,
    settings: dict[str, Any],
) -> None:
    """Cross-validate probes (classifiers or regressors) on latents of held-out participants."""
    scores = gv.probe(
        gv.load_latents(latents, device), (), out, recipe, settings, transductive=transductive
    )
    printing.print_scores(scores, f"Tables: {out}")


@_register_command(
    {name: STUDY_OPTIONS[name] for name in ("confound", "group")} | SELECTION_OPTIONS
)
def predict(
    run: Annotated[
        Path, Argument(help="The output directory of `run`, or its predictor directory.")
    ],
    data: Data,
    out: Annotated[
        Path | None, Option(help="The output directory. Without it, predictions are printed.")
    ] = None,
    participants: Participants = None,
    compare: Annotated[
        str | None, Option(help="A column of groups whose age gaps to compare.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Apply a predictor to new scans, and score it if their table has the targets."""
    cohort = _load_cohort_and_recipe(data, participants, None, settings)[0]
    table = gv.predict(
        run, cohort, out, settings, compare=compare, device=device, overwrite=overwrite
    )
    printing.print_predictions(table, out, compare)


@_register_command(SELECTION_OPTIONS)
def features(
    source: Annotated[Path, Argument(help="The output directory of `run` or `train`.")],
    out: Annotated[Path, Option(help="A .tsv file. A .json beside it describes the columns.")],
    data: Annotated[
        Path | None, Argument(help="Scans, or a store. By default, the run's store.")
    ] = None,
    participants: Participants = None,
    components: Annotated[
        int, Option(help="Reduce each view to this many principal components.")
    ] = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Write a row of features for each participant, all from one model."""
    from gpuvae.io import read_artifact_type

    is_store = data is not None and read_artifact_type(data) == "store"
    if (data is None or is_store) and (settings or participants):
        raise GpuvaeError(
            "Options that select scans or participants need a directory of scans as DATA."
        )
    scans = None
    if data is not None:
        scans = (
            gv.Store(data)
            if is_store
            else _load_cohort_and_recipe(data, participants, None, settings)[0]
        )
    table = gv.features(
        source, scans, out, settings, components=components, device=device, overwrite=overwrite
    )
    print_lines(f"Features: {out}, with {len(table):,} rows and {table.shape[1]:,} columns")


@_register_command(NORM_OPTIONS | SELECTION_OPTIONS)
def deviations(
    data: Data,
    out: OutputDirectory,
    reference: Annotated[
        str,
        Option(
            help="The reference group, as in \"group == 'healthy'\". With --norm: 10 or more local "
            "controls for each site."
        ),
    ] = "",
    norm: Annotated[
        Path | None,
        Option(help="A saved normative model. Add --reference to adapt it to a new site."),
    ] = None,
    participants: Participants = None,
    recipe: RecipeName = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Map each brain's deviations from a normative model, with a score, centile and p-value."""
    cohort = _load_cohort_and_recipe(data, participants, recipe, settings)[0]
    options: dict[str, Any] = {"norm": norm, "device": device, "overwrite": overwrite}
    table = gv.deviations(cohort, out, reference, (), recipe or "default", settings, **options)
    printing.print_deviations(table, out)


@_register_command(STUDY_OPTIONS | SELECTION_OPTIONS)
def sweep(
    data: Data,
    out: OutputDirectory,
    latent_dim: Annotated[
        list[int] | None, Option(help="A latent size. Repeatable. By default 64, 128, 256, 512.")
    ] = None,
    prior: Annotated[
        list[str] | None, Option(help="A prior. Repeatable. By default standard and time.")
    ] = None,
    participants: Participants = None,
    recipe: RecipeName = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    *,
    settings: dict[str, Any],
) -> None:
    """Run once for each latent size and prior, and write one table with bar charts."""
    cohort, loaded_recipe = _load_cohort_and_recipe(data, participants, recipe, settings)
    table = gv.sweep(
        cohort,
        out,
        recipe=loaded_recipe,
        latent_dims=latent_dim or (),
        priors=prior or (),
        device=device,
        overwrite=overwrite,
    )
    printing.print_scores(table, f"Table and charts: {out}")


@_register_command({})
def contrast(
    run: RunDirectory,
    target: Annotated[str, Option(help="A categorical or continuous column.")],
    out: Annotated[Path | None, Option(help="By default, contrasts/TARGET in the run.")] = None,
    device: Device = "auto",
    *,
    settings: dict[str, Any],
) -> None:
    """Decode the difference between groups, as maps in the scans' format and brain figures."""
    print_lines(*gv.contrast(run, target, out, settings, device=device))


@app.command()
def report(run: RunDirectory, device: Device = "auto") -> None:
    """Regenerate the report of a finished run."""
    print_lines(f"Report: {gv.report(run, device=device)}")


@app.command()
def demo(out: OutputDirectory = Path("runs/demo"), device: Device = "auto") -> None:
    """Simulate and analyse a cohort with a true effect, a confounded target and a null target."""
    printing.print_demo(gv.demo(out, device=device))


@app.command()
def doctor(device: Device = "auto") -> None:
    """Show which library runs each stage on this machine, and test each one."""
    result = gv.doctor(device=device)
    print_lines(result)
    result.insist()
