"""Read a finished run from its output directory."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field
from torch import Tensor

from gpuvae import io
from gpuvae.cohort.exclusions import Exclusion
from gpuvae.cohort.splits import Fold
from gpuvae.cohort.variables import Variable
from gpuvae.config.recipe import Recipe
from gpuvae.display import SummaryMixin
from gpuvae.errors import CohortError, OutputError, format_truncated_list
from gpuvae.evaluation.migration import fit_missing_predictor, restore_saved_confounds
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.verdicts import PREDICTED
from gpuvae.feature_extractors.base import average_rows_by_group
from gpuvae.latents.encode import encode_with_model
from gpuvae.latents.latents import Latents, load_latents
from gpuvae.metrics import PRIMARY_METRIC_NAMES
from gpuvae.predictor.predictor import Predictor, load_predictor
from gpuvae.runtime.backend import Backend, select_backend
from gpuvae.store.metadata import SavedScanMetadata, ScanMetadata
from gpuvae.store.store import Store
from gpuvae.training.leakage_detection import TrainingParticipants
from gpuvae.training.model import Model, ModelManifest, load_model

CONTRASTS_DIRECTORY = "contrasts"
_TEXT_COLUMNS = (
    "participant_id",
    *("name", "name_a", "name_b", "regions", "structure", "parcel"),
    "target",
    "model",
    "features",
    "probe",
    "session",
    "confounds",
    "site",
    "scan",
    "observed",
    "predicted",
    "map",
    "meaning",
    "region",
    "strongest_confound",
)


class MapRecord(BaseModel):
    """A saved brain map. `stem` starts its file names, and `meaning` describes its contrast."""

    target: str
    measure: str
    meaning: str
    stem: str
    significant_voxels: int


class DifferenceRecord(MapRecord):
    """A saved difference map. `threshold` is the `maps.percentile` of its absolute values."""

    threshold: float
    is_decoded: bool = True  # False if it compares the scans' own mean images


class PatternRecord(MapRecord):
    """A saved activation pattern, with the mean spatial correlation between its folds."""

    fold_correlation: float | None


class RunManifest(io.OutputManifest):
    """The manifest of a run.

    Attributes:
        store: The store's directory, relative to the run's.
        scores_only: Whether the run has no baselines, tests, maps or report.
        seconds: The wall time of each stage.
        results_fingerprint: Of what contrasts are made from. None if the run saved no predictor.
    """

    artifact_type = "run"

    recipe: Recipe
    folds: list[Fold]
    store: str
    store_fingerprint: str
    scan_metadata: Annotated[SavedScanMetadata | None, Field(alias="roster")]
    scores_only: bool = False
    simulated: bool
    exclusions: Annotated[list[Exclusion], Field(alias="left_out")]
    inputs_fingerprint: Annotated[str, Field(alias="inputs")]
    device: str
    versions: dict[str, str]
    seconds: dict[str, float]
    results_fingerprint: Annotated[str | None, Field(alias="results")]
    maps: list[DifferenceRecord]
    patterns: list[PatternRecord] = Field(default=[])


class ContrastManifest(io.Manifest):
    """The manifest of a contrast. `results_fingerprint` is that of the run it was made from."""

    artifact_type = "contrast"

    maps: list[DifferenceRecord]
    files: list[str]
    results_fingerprint: Annotated[str | None, Field(alias="results")]


@dataclass(frozen=True)
class FoldPaths:
    """The paths of one fold's outputs in a run's directory."""

    run: Path
    index: int

    SUBDIRECTORIES = ("models", "outcomes")

    def _get_path(self, subdirectory: str) -> Path:
        return self.run / subdirectory / f"fold-{self.index}"

    @property
    def model(self) -> Path:
        return self._get_path("models")

    @property
    def latents(self) -> Path:
        """Where runs of formats 1 and 2 saved their latents."""
        return self._get_path("latents")

    @property
    def vae_result(self) -> Path:
        return self._get_path("outcomes") / "vae.safetensors"

    @property
    def baseline_result(self) -> Path:
        return self._get_path("outcomes") / "baselines.safetensors"


def format_primary_metrics(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the AUC and MAE rows of `scores` as a table for display, with 95% CIs as text."""
    rows = scores[scores["metric"].isin(PRIMARY_METRIC_NAMES)]
    return pd.DataFrame(
        {
            **({"latent size": rows["latent_dim"]} if "latent_dim" in rows else {}),
            "target": rows["target"],
            "model": rows["model"] + rows["primary"].map({True: " (primary)", False: ""}),
            "probe": rows["probe"],
            "metric": rows["metric"].str.upper(),
            "value": rows["value"].map("{:.3f}".format),
            "95% CI": [
                f"{low:.3f} to {high:.3f}"
                for low, high in zip(rows["ci_low"], rows["ci_high"], strict=True)
            ],
        }
    )


def average_by_sample(study: Study, target: Variable, by_scan: Tensor, backend: Backend) -> Tensor:
    """Average `by_scan` (n_scans, ...) into one row for each of `target.sample_ids`."""
    scan_sample_ids = study.get_scan_sample_ids(target)
    target_ids = set(target.sample_ids)
    scan_indices = [
        index for index, sample_id in enumerate(scan_sample_ids) if sample_id in target_ids
    ]
    rows = by_scan if len(scan_indices) == len(scan_sample_ids) else by_scan[scan_indices]
    sample_indices = np.array(
        target.get_indices([scan_sample_ids[index] for index in scan_indices])
    )
    return backend.to_tensor(average_rows_by_group(backend.to_array(rows), sample_indices))


class Run(SummaryMixin):
    """A finished run, whose outputs load on first use. `run` creates one.

    Args:
        folder: The run's output directory.
        device: `auto`, `cpu` or `cuda`, for the models and latents.

    Attributes:
        scores, predictions: The two main tables, as pandas DataFrames on every device.
        report: The path of report.html.
        predictor: The fitted encoders and probes, for `predict`.
    """

    def __init__(self, folder: io.PathLike, device: str = "auto") -> None:
        self.path = Path(folder).expanduser()
        self.device = device
        self.manifest = io.read_manifest(self.path, RunManifest)

    @property
    def recipe(self) -> Recipe:
        return self.manifest.recipe

    @property
    def folds(self) -> list[Fold]:
        return self.manifest.folds

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def table(self, name: str) -> pd.DataFrame:
        """Read the run's `name`.tsv, such as `comparisons`, in pandas. Empty if it is absent."""
        path = self.path / f"{name}.tsv"
        if name not in ("scores", "predictions") and not path.exists():
            return pd.DataFrame()
        table = io.read_tsv(path, _TEXT_COLUMNS)
        for column in table.columns.intersection(["observed", "predicted"]):
            with contextlib.suppress(ValueError):  # the column contains class labels
                table[column] = table[column].astype(float)
        return table

    @cached_property
    def scores(self) -> pd.DataFrame:
        return self.table("scores")

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return self.table("predictions")

    @cached_property
    def store(self) -> Store:
        """The run's store. Raises OutputError if it has changed since the run."""
        store = Store(self.path / self.manifest.store)
        if store.fingerprint != self.manifest.store_fingerprint:
            raise OutputError(f"{store.path} has changed since this run. Repeat the run's command.")
        return store

    def model(self, fold: int = 0) -> Model:
        """Load the trained model of `fold`."""
        return load_model(FoldPaths(self.path, fold).model, self.device)

    def read_model_manifest(self, fold: int) -> ModelManifest:
        """Read the manifest of the model of `fold`, without loading its weights."""
        return io.read_manifest(FoldPaths(self.path, fold).model, ModelManifest)

    def load_training_participants(self, fold: int) -> TrainingParticipants:
        """Load the record of the participants that the model of `fold` was trained on."""
        return TrainingParticipants.load(
            FoldPaths(self.path, fold).model, self.read_model_manifest(fold)
        )

    def read_history(self, fold: int = 0) -> pd.DataFrame:
        """Read the training history of the model of `fold`."""
        return pd.DataFrame(self.read_model_manifest(fold).history)

    def latents(self, fold: int = 0) -> Latents:
        """Encode the store with the model of `fold`. Folds' latents are not comparable."""
        if (saved := FoldPaths(self.path, fold).latents).exists():
            return load_latents(saved, self.device)
        backend = select_backend(self.device)
        return encode_with_model(
            self.store, self.model(fold), self.recipe, backend, test_ids=self.folds[fold].test
        )

    @cached_property
    def scan_metadata(self) -> ScanMetadata:
        if self.manifest.scan_metadata is None:
            raise OutputError(f"{FoldPaths(self.path, 0).latents} is damaged or missing.")
        return ScanMetadata.from_saved(self.manifest.scan_metadata)

    @cached_property
    def study(self) -> Study:
        """The targets, folds and confounds that the run's scores are for."""
        study = Study.from_design(self.scan_metadata.build_design(self.recipe), folds=self.folds)
        if self.scan_metadata.is_measured:
            return study
        return restore_saved_confounds(study, self.table("verdicts"))

    @cached_property
    def predictor(self) -> Predictor:
        """The run's fitted encoders and probes."""
        if self.manifest.results_fingerprint:
            return load_predictor(self.path, self.device)
        backend = select_backend(self.device)
        return fit_missing_predictor(self.study, self.store, self.model, self.latents, backend)

    def get_target(self, name: str) -> Variable:
        """Return the target called `name`, or raise CohortError if the run has none."""
        targets = {target.name: target for target in self.study.targets}
        if name not in targets:
            raise CohortError(
                f"This run has no target '{name}'. It has {format_truncated_list(targets)}."
            )
        return targets[name]

    @cached_property
    def predicted_targets(self) -> list[str]:
        """The names of the targets whose verdict is `predicted`."""
        rows = self.table("verdicts").to_dict("records")
        return [row["target"] for row in rows if row["verdict"] == PREDICTED]

    def build_summary(self) -> dict[str, object]:
        scores = self.table("scores")
        primary = format_primary_metrics(scores[scores["primary"]]).itertuples(index=False)
        location = (
            {"directory": self.path} if self.manifest.scores_only else {"report": self.report}
        )
        return location | {
            f"{target} {metric}": f"{value} ({bounds})"
            for target, _, _, metric, value, bounds in primary
        }
