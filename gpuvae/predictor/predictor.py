"""A predictor: each fold's encoder, fitted features and fitted probes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.config.recipe import Recipe
from gpuvae.display import SummaryMixin
from gpuvae.errors import format_truncated_list
from gpuvae.latents.encode import encode_validated_store
from gpuvae.predictor.head import FoldPredictor
from gpuvae.probes import PROBES
from gpuvae.runtime.arrays import to_host
from gpuvae.runtime.backend import Backend, select_backend
from gpuvae.store.contract import (
    ColumnContract,
    InputContract,
    SavedContract,
    make_shareable_recipe,
)
from gpuvae.store.space import Space
from gpuvae.store.store import SPACE_FILE, Store
from gpuvae.training.leakage_detection import TrainingParticipants
from gpuvae.training.model import Model, ViewVAE, load_view_vae, to_arrays

PREDICTOR_DIRECTORY = "predictor"


class TargetSpec(NamedTuple):
    """A predictor's record of one target. The fields are saved in this order."""

    name: str
    classes: tuple[str, ...]  # empty for regression
    by_visit: bool
    verdict: str = ""  # of the run that fitted it, if that is known


class PredictorManifest(io.Manifest):
    """The manifest of a saved predictor."""

    artifact_type = "predictor"

    recipe: Recipe
    fold_count: Annotated[int, Field(alias="folds")]
    targets: list[TargetSpec]
    contract: SavedContract


def _build_anonymous_model(networks: dict[str, ViewVAE], contract: InputContract) -> Model:
    """Wrap `networks` in a `Model` that has no participant ids or training history."""
    return Model(
        networks=networks,
        space=contract.space,
        recipe=contract.recipe,
        people=(),
        trainees=TrainingParticipants(),
        history=pd.DataFrame(),
        warnings=(),
        fingerprint="",
        contract=contract,
    )


def _limit_scan_length(
    contract: InputContract, fold_predictors: Iterable[FoldPredictor]
) -> InputContract:
    """Return `contract` with the minimum frame count that the feature extractors need, if any."""
    extractors = (
        extractor for head in fold_predictors for extractor in head.features.extractors.values()
    )
    min_frames = max(extractor.min_frames for extractor in extractors)
    return replace(contract, min_frames=min_frames) if min_frames > 1 else contract


@dataclass(frozen=True, eq=False, repr=False)
class Predictor(SummaryMixin):
    """A run's fitted encoders and probes, for `predict`. Open one with `load_predictor`."""

    folds: tuple[tuple[Model, FoldPredictor], ...]
    targets: dict[str, TargetSpec]
    contract: InputContract
    backend: Backend

    @classmethod
    def from_folds(
        cls,
        folds: list[tuple[Model, FoldPredictor]],
        targets: tuple[Variable, ...],
        recipe: Recipe,
        store: Store,
        backend: Backend,
        verdicts: Mapping[str, str],
    ) -> "Predictor":
        """Assemble the fitted `folds` of a run on `store`, without their participants' ids."""
        contract = folds[0][0].contract
        table = store.roster.table
        columns = tuple(ColumnContract.fit(table, t.name, t.classes, t.values) for t in targets)
        contract = replace(contract, recipe=make_shareable_recipe(recipe, store), columns=columns)
        contract = _limit_scan_length(contract, (head for _, head in folds))
        return cls(
            folds=tuple((_build_anonymous_model(m.networks, contract), head) for m, head in folds),
            targets={
                target.name: TargetSpec(
                    target.name, target.classes, target.by_visit, verdicts.get(target.name, "")
                )
                for target in targets
            },
            contract=contract,
            backend=backend,
        )

    @property
    def recipe(self) -> Recipe:
        return self.contract.recipe

    @property
    def space(self) -> Space:
        return self.contract.space

    @property
    def fingerprint(self) -> str:
        """A digest of the fitted probes."""
        parts = ({k: a.ravel() for k, a in head.to_arrays().items()} for _, head in self.folds)
        return io.compute_fingerprint([io.compute_array_checksum(part) for part in parts])

    def predict_scans(self, store: Store, fold: int) -> dict[str, np.ndarray]:
        """Return one fold's predictions (n_scans, k) of each target, for a validated `store`."""
        model, head = self.folds[fold]
        blocks = head.features(encode_validated_store(store, model, self.backend))
        return {name: to_host(fitted.fitted_probe(blocks)) for name, fitted in head.targets.items()}

    def build_summary(self) -> dict[str, object]:
        head = self.folds[0][1]
        return {
            "targets": format_truncated_list(self.targets),
            "scans": f"{'4D' if self.contract.is_series else '3D'}, {self.recipe.prepare.values}",
            "grid": self.space.grid.describe(),
            "probe": PROBES[head.probe].description,
            "folds": len(self.folds),
        }

    def save(self, out: Path) -> None:
        """Write the predictor to the directory `out`."""
        with io.lock_directory(out, PredictorManifest.artifact_type) as directory:
            directory.mark_unfinished("", "fold-*.safetensors")
            io.save_arrays(directory.path / SPACE_FILE, self.contract.to_arrays())
            for index, (model, head) in enumerate(self.folds):
                parts = {v: to_arrays(n.state_dict().items()) for v, n in model.networks.items()}
                arrays = io.flatten_groups(parts | {"head": head.to_arrays()})
                io.save_arrays(
                    directory.path / f"fold-{index}.safetensors", arrays, **head.to_metadata()
                )
            manifest = PredictorManifest(
                recipe=self.recipe,
                fold_count=len(self.folds),
                targets=list(self.targets.values()),
                contract=self.contract.to_saved(),
            )
            directory.mark_finished(manifest)


def _load_fold(
    path: Path, contract: InputContract, backend: Backend
) -> tuple[Model, FoldPredictor]:
    """Load one fold's model and fold predictor from its safetensors file."""
    arrays, metadata = io.load_arrays(path)
    recipe = contract.recipe
    networks = {
        view: load_view_vae(view, io.extract_group(view, arrays), contract.space, recipe, backend)
        for view in recipe.model.views
    }
    head = FoldPredictor.from_saved(metadata, io.extract_group("head", arrays), backend)
    return _build_anonymous_model(networks, contract), head


def load_predictor(folder: io.PathLike, device: str = "auto") -> Predictor:
    """Load a predictor.

    Args:
        folder: A run's directory, its `predictor` directory, or a copy of that.
        device: `auto`, `cpu` or `cuda`.
    """
    path = Path(folder).expanduser()
    if io.read_artifact_type(path) == "run":
        path = path / PREDICTOR_DIRECTORY
    backend = select_backend(device)
    manifest = io.read_manifest(path, PredictorManifest)
    arrays = io.load_arrays(path / SPACE_FILE)[0]
    contract = InputContract.load(arrays, manifest.recipe, manifest.contract)
    paths = (path / f"fold-{index}.safetensors" for index in range(manifest.fold_count))
    folds = tuple(_load_fold(fold_path, contract, backend) for fold_path in paths)
    return Predictor(
        folds=folds,
        targets={target.name: target for target in manifest.targets},
        contract=_limit_scan_length(contract, (head for _, head in folds)),
        backend=backend,
    )
