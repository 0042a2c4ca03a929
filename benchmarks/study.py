"""Benchmark stages that have no peer: a whole run's parts, and scaling with cohort size."""

import functools
from collections.abc import Callable, Iterator

import gpuvae as gv
from benchmarks.harness import (
    SMALL_GRID,
    BenchmarkContext,
    BenchmarkResult,
    Measurement,
    measure_call,
)

_TIME_STEPS = 33  # frames per scan after the thesis's window averaging
_TARGET = "age"


def benchmark_study(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time the default recipe on one split, and then each command that uses a run or cohort."""
    participant_count, device, settings = 20, context.device, {"split.folds": 1}
    cohort_directory = context.get_cohort_directory(participant_count, _TIME_STEPS)
    size = f"{participant_count * context.scale:,} participants"
    run_directory = context.create_scratch_directory()
    command_directory = context.create_scratch_directory()
    target_arguments = ("--target", _TARGET)
    measurement = measure_call(
        lambda: gv.run(
            gv.read_cohort(cohort_directory),
            run_directory,
            _TARGET,
            settings=settings,
            device=device,
        )
    )
    command_measurement = context.measure_command(
        "run", cohort_directory, "--out", command_directory, *target_arguments, settings=settings
    )
    yield BenchmarkResult("run", size, measurement, command_measurement)
    run = gv.Run(run_directory, device)
    command_stage_seconds = (
        gv.Run(command_directory, device).manifest.seconds if context.time_commands else {}
    )
    for stage, seconds in run.manifest.seconds.items():
        yield BenchmarkResult(
            f"run: {stage}",
            size,
            Measurement(seconds),
            Measurement(command_stage_seconds.get(stage, 0)),
        )

    def measure_relative_to_run(
        stage: str, function: Callable[[], object], command_measurement: Measurement
    ) -> BenchmarkResult:
        measurement = measure_call(function)
        fraction = measurement.seconds / max(run.manifest.seconds.values())
        return BenchmarkResult(
            stage,
            size,
            measurement,
            command_measurement,
            note=f"{fraction:.0%} of the run's longest stage",
        )

    command_measurement = context.measure_command("check", cohort_directory, *target_arguments)
    yield measure_relative_to_run(
        "check", lambda: gv.check(gv.read_cohort(cohort_directory), _TARGET), command_measurement
    )
    command_measurement = context.measure_command("report", run_directory)
    yield measure_relative_to_run(
        "report", lambda: gv.report(run_directory, device=device), command_measurement
    )
    command_measurement = context.measure_command("contrast", command_directory, *target_arguments)
    yield measure_relative_to_run(
        "contrast", lambda: gv.contrast(run_directory, _TARGET, device=device), command_measurement
    )
    command_measurement = context.measure_command(
        "predict", run_directory, cohort_directory, "--out", context.create_scratch_directory()
    )
    cohort = gv.read_cohort(cohort_directory)
    yield measure_relative_to_run(
        "predict", lambda: gv.predict(run_directory, cohort, device=device), command_measurement
    )
    features_path = context.create_scratch_directory() / "features.tsv"
    command_measurement = context.measure_command("features", run_directory, "--out", features_path)
    yield measure_relative_to_run(
        "features",
        lambda: gv.features(run_directory, None, features_path, device=device),
        command_measurement,
    )
    command_measurement = context.measure_command(
        "deviations",
        cohort_directory,
        "--out",
        context.create_scratch_directory(),
        "--reference",
        "age > 0",
    )
    maps_directory = context.create_scratch_directory()
    run_deviations = functools.partial(
        gv.deviations, cohort, maps_directory, "age > 0", device=device
    )
    yield measure_relative_to_run("deviations", run_deviations, command_measurement)
    views = run.recipe.model.views
    yield measure_relative_to_run(
        "t-SNE", lambda: [gv.plot.latent_map(run, view) for view in views], Measurement()
    )
    lstm_settings = {"probe.probes": "lstm", "baselines.models": "chance"}
    latents_directory = context.create_scratch_directory()
    gv.encode(run.store, run.model(), latents_directory, device=device)
    command_measurement = context.measure_command(
        "probe",
        latents_directory,
        "--out",
        context.create_scratch_directory(),
        *target_arguments,
        settings=lstm_settings,
    )
    yield measure_relative_to_run(
        "LSTM",
        lambda: gv.probe(run.latents(), _TARGET, settings=lstm_settings),
        command_measurement,
    )


def benchmark_growth(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time prepare, train and encode on many small scans, to expose per-scan time and memory."""
    participant_count, device = 200, context.device
    cohort_directory = context.get_cohort_directory(participant_count, 100, SMALL_GRID)
    store_directory = context.create_scratch_directory()
    model_directory = context.create_scratch_directory()

    def build_result(
        subcommand: str, measurement: Measurement, *arguments: object, settings: dict | None = None
    ) -> BenchmarkResult:
        command_measurement = context.measure_command(
            subcommand, *arguments, "--out", context.create_scratch_directory(), settings=settings
        )
        return BenchmarkResult(
            f"growth of {subcommand}",
            f"{participant_count * context.scale:,} scans",
            measurement,
            command_measurement,
        )

    yield build_result(
        "prepare",
        measure_call(lambda: gv.prepare(gv.read_cohort(cohort_directory), store_directory)),
        cohort_directory,
    )
    epoch_settings = {"train.epochs": 1, "train.batch_size": 256, "train.compile": False}
    measurement = measure_call(
        lambda: gv.train(
            gv.Store(store_directory), model_directory, settings=epoch_settings, device=device
        )
    )
    yield build_result("train", measurement, store_directory, settings=epoch_settings)
    measurement = measure_call(
        lambda: gv.encode(
            gv.Store(store_directory),
            model_directory,
            context.create_scratch_directory(),
            device=device,
        )
    )
    yield build_result("encode", measurement, store_directory, "--model", model_directory)
