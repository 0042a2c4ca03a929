"""A fitted normative model, and its saved form, which can be shared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from gpuvae import io
from gpuvae.config.recipe import Recipe
from gpuvae.display import SummaryMixin
from gpuvae.errors import format_truncated_list
from gpuvae.io.migration import upgrade_regression_keys
from gpuvae.normative.calibration import Calibration
from gpuvae.normative.covariates import CovariateModel, CovariatesManifest
from gpuvae.normative.denoiser import Denoiser, SpatialContext
from gpuvae.normative.geometry import Geometry, build_geometry
from gpuvae.normative.model import FoldModel, MeasureNorm, SiteModel
from gpuvae.normative.regression import VoxelwiseRegression
from gpuvae.normative.scores import ScoreModel
from gpuvae.normative.site_effects import IntensityCorrection
from gpuvae.runtime.backend import Backend, select_backend
from gpuvae.store.contract import InputContract, SavedContract
from gpuvae.store.space import Space
from gpuvae.store.store import SPACE_FILE
from gpuvae.training.model import load_tensors, save_tensors

NORM_DIRECTORY = "norm"


class NormManifest(CovariatesManifest):
    """The manifest of a saved norm. `Norm` describes the fields."""

    artifact_type = "norm"

    recipe: Recipe
    contract: SavedContract
    measures: list[tuple[str, int, int]]  # name, modality index and fold count
    is_adapted: bool = False
    has_site_models: bool = Field(default=True, exclude_if=bool)


@dataclass(frozen=True, eq=False, repr=False)
class Norm(SummaryMixin):
    """A normative model that `deviations` fitted or adapted. Open one with `load_norm`.

    Attributes:
        reference_scores: Held out, and sorted so that they cannot be matched to participants.
        is_adapted: Whether its sites are not those that its networks were trained on.
    """

    measures: dict[str, MeasureNorm]
    covariates: CovariateModel
    reference_scores: np.ndarray
    contract: InputContract
    is_adapted: bool = False

    @property
    def space(self) -> Space:
        return self.contract.space

    @property
    def recipe(self) -> Recipe:
        return self.contract.recipe

    @property
    def device(self) -> torch.device:
        return next(iter(self.measures.values())).geometry.device

    @property
    def has_site_models(self) -> bool:
        """Whether it has site variances, which diffuse scores need."""
        return all(measure.sites for measure in self.measures.values())

    def build_summary(self) -> dict[str, object]:
        return {
            "measures": format_truncated_list(self.measures),
            "covariates": format_truncated_list(column.name for column in self.covariates.columns)
            or "none",
            "reference group": len(self.reference_scores),
            "grid": self.space.grid.describe(),
        }

    def save(self, out: Path) -> None:
        """Write the norm to the directory `out`."""
        with io.lock_directory(out, NormManifest.artifact_type) as locked_directory:
            locked_directory.mark_unfinished("", "*.safetensors")
            arrays = self.contract.to_arrays() | {"scores": self.reference_scores}
            io.save_arrays(locked_directory.path / SPACE_FILE, arrays)
            for name, measure in self.measures.items():
                _save_measure(locked_directory.path, name, measure)
            manifest = NormManifest(
                recipe=self.recipe,
                contract=self.contract.to_saved(),
                measures=[
                    (name, m.modality_index, len(m.folds)) for name, m in self.measures.items()
                ],
                is_adapted=self.is_adapted,
                has_site_models=self.has_site_models,
                **self.covariates.to_manifest_fields(),
            )
            locked_directory.mark_finished(manifest)


def _save_measure(directory: Path, name: str, measure: MeasureNorm) -> None:
    """Write a safetensors file for each fold of `measure`, and one for its site model."""
    # The saved keys call the denoiser "restorer", and the regression "expectation".
    previous_context = None
    for index, (fold, calibration) in enumerate(measure.folds):
        assert fold.knots is not None
        tensor_groups = {
            "model": {"knots": fold.knots},
            "model/restorer": fold.denoiser.state_dict(),
            "calibration": vars(calibration),
        }
        if fold.context is not previous_context:
            tensor_groups["model/expectation"] = fold.context.regression.tensors
        previous_context = fold.context
        save_tensors(
            directory / f"{name}-{index}.safetensors", io.flatten_groups(tensor_groups).items()
        )
    if sites := measure.sites:
        tensor_groups = {
            "intensity": vars(sites.intensity) if sites.intensity else {},
            "scales": {"plain": sites.plain_scales, "focal": sites.focal_scales},
            "scores": {key: torch.tensor(array) for key, array in vars(sites.scores).items()},
        }
        path = directory / f"{name}-sites.safetensors"
        save_tensors(
            path, io.flatten_groups(tensor_groups).items(), length_exponent=sites.length_exponent
        )


def _load_on_device(path: Path, backend: Backend) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    tensors, metadata = load_tensors(path)
    return {key: tensor.to(backend.device) for key, tensor in tensors.items()}, metadata


def _load_folds(
    paths: list[Path], geometry: Geometry, backend: Backend
) -> Iterator[tuple[FoldModel, Calibration]]:
    """Yield the model and calibration that are saved in each of `paths`."""
    for path in paths:
        tensors = _load_on_device(path, backend)[0]
        # A file without a regression shares the previous fold's.
        if regression := io.extract_group("model/expectation", tensors):
            context = SpatialContext(
                geometry, VoxelwiseRegression(**upgrade_regression_keys(regression))
            )
        weights = io.extract_group("model/restorer", tensors)
        denoiser = Denoiser(len(weights["centre"])).to(backend.device).requires_grad_(False)
        denoiser.load_state_dict(weights)
        fold = FoldModel(context, denoiser, tensors["model/knots"], backend)
        yield fold, Calibration(**io.extract_group("calibration", tensors))


def _load_sites(path: Path, backend: Backend) -> SiteModel:
    tensors, metadata = _load_on_device(path, backend)
    intensity = io.extract_group("intensity", tensors)
    scores = {
        key: tensor.cpu().numpy() for key, tensor in io.extract_group("scores", tensors).items()
    }
    return SiteModel(
        intensity=IntensityCorrection(**intensity) if intensity else None,
        plain_scales=tensors["scales/plain"],
        focal_scales=tensors["scales/focal"],
        length_exponent=metadata["length_exponent"],
        scores=ScoreModel(**scores),
    )


def load_norm(folder: io.PathLike, device: str = "auto") -> Norm:
    """Load a saved normative model. Its directory may have been moved or copied.

    Args:
        folder: The output directory of `deviations`, or its subdirectory `norm`.
        device: `auto`, `cpu` or `cuda`.

    Raises:
        OutputError: If it holds no finished norm, or a damaged one.
    """
    path = Path(folder).expanduser()
    if io.read_artifact_type(path) == "deviations":
        path = path / NORM_DIRECTORY
    backend = select_backend(device)
    manifest = io.read_manifest(path, NormManifest)
    arrays = io.load_arrays(path / SPACE_FILE)[0]
    contract = InputContract.load(arrays, manifest.recipe, manifest.contract)
    measures = {}
    for name, modality_index, fold_count in manifest.measures:
        geometry = build_geometry(contract.space.get_modality(modality_index), backend.device)
        paths = [path / f"{name}-{index}.safetensors" for index in range(fold_count)]
        sites_path = path / f"{name}-sites.safetensors"
        sites = _load_sites(sites_path, backend) if manifest.has_site_models else None
        measures[name] = MeasureNorm(
            modality_index, list(_load_folds(paths, geometry, backend)), sites
        )
    covariates = CovariateModel.from_manifest(manifest, contract.columns)
    return Norm(measures, covariates, arrays["scores"], contract, manifest.is_adapted)
