"""The VAE as a scikit-learn transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.filebasedimages import FileBasedImage
from nibabel.spatialimages import SpatialImage
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpuvae import io
from gpuvae.cohort.cohort import Cohort, read_cohort
from gpuvae.cohort.surface_grid import HEMISPHERES
from gpuvae.cohort.surface_header import SurfaceHeader, read_scan_header
from gpuvae.cohort.surface_names import is_vertex_shape
from gpuvae.config.recipe import RecipeLike, load_recipe
from gpuvae.errors import CohortError
from gpuvae.latents.encode import encode_validated_store
from gpuvae.latents.feature_set import FeatureSet
from gpuvae.latents.latents import Latents
from gpuvae.probes.tuning import BlockScaler
from gpuvae.runtime.arrays import to_host
from gpuvae.runtime.backend import select_backend
from gpuvae.store.contract import InputContract, report_rejections, validate_inputs
from gpuvae.store.prepare import prepare
from gpuvae.training.leakage_detection import TrainingParticipants
from gpuvae.training.train import fit_model

type Scan = io.PathLike | FileBasedImage | Mapping[str, FileBasedImage]
type Scans = Scan | Sequence[Scan] | np.ndarray | pd.Series | pd.DataFrame

_FILE_TYPES = (str, Path, FileBasedImage)


def _list_scans(scans: Scans, is_series: bool | None) -> list[Scan]:
    """Return one item for each sample. A lone 4D image is split unless the samples are series."""
    if isinstance(scans, (*_FILE_TYPES, Mapping)):
        if not is_series and (image := _load_4d_volume(scans)):
            return list(nib.four_to_three(image))
        scans = [scans]
    items = list(scans.to_numpy() if isinstance(scans, pd.DataFrame) else scans)  # type: ignore[arg-type]
    items = [
        item.item() if isinstance(item, np.ndarray) and item.size == 1 else item for item in items
    ]
    if invalid := [item for item in items if not _is_scan(item)]:
        raise CohortError(
            "X must hold paths or nibabel images, or dicts of a 'left' and a 'right' image; "
            f"got {type(invalid[0]).__name__}."
        )
    if not items:
        raise CohortError("X must hold at least one scan; got none.")
    return items


def _is_scan(item: object) -> bool:
    """Return whether `item` is a path or an image, or maps each hemisphere to an image."""
    if isinstance(item, Mapping):
        return set(item) == set(HEMISPHERES) and all(
            isinstance(part, FileBasedImage) for part in item.values()
        )
    return isinstance(item, _FILE_TYPES)


def _load_4d_volume(scan: Scan) -> SpatialImage | None:
    """Return `scan` as an image if it is a 4D volume, and otherwise None."""
    if isinstance(scan, str | Path):
        path = Path(scan).expanduser()
        if isinstance(read_scan_header(path), SurfaceHeader):  # a ScanError names its cause
            return None
        scan = nib.load(path)
    if isinstance(scan, SpatialImage) and len(scan.shape) == 4 and not _get_surface_suffix(scan):
        return scan
    return None


def _get_surface_suffix(image: FileBasedImage) -> str:
    """Return the file suffix of a surface `image`, such as `.dtseries.nii`, or "" for a volume."""
    if isinstance(image, nib.Cifti2Image):
        rows, columns = map(image.header.get_axis, (0, 1))
        prefix = "p" if isinstance(columns, nib.cifti2.ParcelsAxis) else "d"
        return f".{prefix}{'tseries' if isinstance(rows, nib.cifti2.SeriesAxis) else 'scalar'}.nii"
    if isinstance(image, nib.GiftiImage):
        return ".shape.gii" if ".shape." in (image.get_filename() or "") else ".func.gii"
    return ".mgh" if isinstance(image, nib.MGHImage) and is_vertex_shape(image.shape) else ""


def _save_scan(scan: Scan, stem: Path) -> Path:
    """Return the path of `scan`, or of its left hemisphere. Images are saved at `stem`."""
    if isinstance(scan, str | Path):
        return Path(scan).expanduser().absolute()
    images: dict[str, Any] = (
        {"hemi-L": scan["left"], "hemi-R": scan["right"]}
        if isinstance(scan, Mapping)
        else {"scan": scan}
    )
    first = next(iter(images.values()))
    suffix = _get_surface_suffix(first)
    if (suffix.endswith((".gii", ".mgh"))) != isinstance(scan, Mapping):
        form = "in" if isinstance(scan, Mapping) else "without"
        raise CohortError(
            "X takes GIFTI and MGH surface images, and no others, as {'left': image, 'right': "
            f"image}}; got a {type(first).__name__} {form} a dict."
        )
    if not suffix:
        path = stem.with_suffix(".nii")
        nib.save(nib.Nifti1Image(first.dataobj, first.affine, first.header, dtype=np.float32), path)
        return path
    # A directory's name can identify the mesh, as the original file's name did.
    directory = Path(f"{stem}_{Path(first.get_filename() or '').name}")
    directory.mkdir()
    for name, image in images.items():
        (directory / f"{name}{suffix}").write_bytes(image.to_bytes())
    return directory / f"{next(iter(images))}{suffix}"


def _write_cohort(scans: list[Scan], directory: Path) -> Cohort:
    """Return a cohort with a participant for each scan, in order. Images are saved first."""
    paths = [_save_scan(scan, directory / str(index)) for index, scan in enumerate(scans)]
    ids = [f"scan-{index:09d}" for index in range(len(paths))]
    table = pd.DataFrame({"participant_id": ids, "path": paths})
    table.to_csv(directory / "scans.tsv", sep="\t", index=False)
    return read_cohort(directory / "scans.tsv")


class VAETransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns scans into NumPy features of shape (n_scans, n_features).

    `X` holds paths or nibabel images. It may also be one 4D image, whose volumes are then the
    scans, unless the transformer was fitted on 4D scans. A GIFTI or MGH surface scan is either
    hemisphere's path, or a dict with an image for `left` and for `right`.

    `fit` learns the mask, the VAEs and the features' reference from its scans alone. The features
    are those of the linear probe, with each view centred and scaled to the same total variance.
    A scan that fails the input contract gets a row of NaN and a logged warning.

    Args:
        recipe: `default`, `thesis`, a TOML file or a `Recipe`.
        settings: Changes to the recipe, such as `{"train.max_steps": 200}`.
        device: `auto`, `cpu` or `cuda`.
    """

    def __init__(
        self,
        recipe: RecipeLike = "default",
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
    ) -> None:
        self.recipe = recipe
        self.settings = settings
        self.device = device

    def _compute_views(self, latents: Latents) -> dict[str, np.ndarray]:
        """Return each view's features (n_scans, n_features), on the host."""
        blocks = self.features_(latents)
        # Only each view's largest block combination is used, since the others are redundant.
        return {
            view: np.hstack([to_host(blocks[name]) for name in max(combinations, key=len)])
            for view, combinations in self.features_.block_combinations.items()
        }

    def _standardize_views(self, views: dict[str, np.ndarray]) -> np.ndarray:
        """Centre and scale each view as in `fit`, and concatenate them."""
        return np.hstack(list(self.scaling_.scale_blocks(views).values()))

    def fit_transform(self, X: Scans, y: object = None) -> np.ndarray:  # noqa: N803
        """Fit on the scans `X`, and return their features. `y` is ignored."""
        # Each row of the output must be a scan of the input, so none may be excluded.
        keep_all = {"cohort.skip_bad": False, "clean.max_mean_fd": 0}
        recipe = load_recipe(self.recipe, {**(self.settings or {}), **keep_all})
        with io.create_temporary_directory() as directory:
            cohort = _write_cohort(_list_scans(X, None), directory)
            store = prepare(cohort, directory / "store", recipe, device=self.device)
            contract = InputContract.fit(store, store.roster.people, store.recipe)
            model = fit_model(store, None, None, store.recipe, None, self.device, contract)
            # The participant ids are only row numbers, so they are not recorded.
            self.model_ = replace(model, trainees=TrainingParticipants())
            latents = encode_validated_store(store, self.model_, select_backend(self.device))
        self.features_ = FeatureSet.fit(latents, "summary", model.people, latents.recipe.probe)
        views = self._compute_views(latents)
        self.scaling_ = BlockScaler.fit(views, scale_jointly=False)
        return self._standardize_views(views)

    def fit(self, X: Scans, y: object = None) -> Self:  # noqa: N803
        """Fit on the scans `X`. `y` is ignored."""
        self.fit_transform(X)
        return self

    def transform(self, X: Scans) -> np.ndarray:  # noqa: N803
        """Return the features of the scans `X`.

        Raises:
            CohortError: If a scan cannot be read, or none passes the input contract.
        """
        check_is_fitted(self)
        contract = self.model_.contract
        with io.create_temporary_directory() as directory:
            cohort = _write_cohort(_list_scans(X, contract.is_series), directory)
            inputs = validate_inputs(contract, cohort, directory / "store", device=self.device)
            report_rejections(inputs.store, inputs.rejection_reasons, "features")
            latents = encode_validated_store(inputs.store, self.model_, select_backend(self.device))
        rows = self._standardize_views(self._compute_views(latents))
        rows[np.array(inputs.rejection_reasons) != ""] = np.nan
        return rows

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the name of each output column, as `VIEW_N`. `input_features` is ignored."""
        check_is_fitted(self)
        widths = {view: len(centre) for view, centre in self.scaling_.centres.items()}
        names = [f"{view}_{n}" for view, width in widths.items() for n in range(1, width + 1)]
        return np.array(names, dtype=object)
