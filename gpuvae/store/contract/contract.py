"""The record of what a model, a predictor or a norm was fitted on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel, ConfigDict

from gpuvae import io
from gpuvae.config.recipe import Recipe, load_recipe
from gpuvae.store.contract.columns import ColumnContract
from gpuvae.store.contract.images import ImageLimits, ImageReference
from gpuvae.store.contract.pose import PoseModel
from gpuvae.store.space import Space, restore_space
from gpuvae.store.store import Store

_POSE_GROUP = "pose"
_MIN_LENGTH_FRACTION = 0.75  # of the shortest training scan


class SavedContract(BaseModel):
    """The part of a contract that a manifest holds, beside the recipe."""

    model_config = ConfigDict(extra="forbid")

    is_series: bool | None = None
    confounds: str | None = None
    min_frames: int = 1
    images: list[ImageLimits] = []
    columns: list[ColumnContract] = []


def _get_template_key(modality_index: int) -> str:
    return f"template{modality_index + 1}" if modality_index else "template"


def make_shareable_recipe(recipe: Recipe, store: Store | None = None) -> Recipe:
    """Return `recipe` with only the settings that new scans need: no paths, ids or cell values.

    With `store`, the settings that its scans resolved replace `auto`.
    """
    settings = recipe.model_dump(
        include={
            "prepare": True,
            "clean": True,
            "model": True,
            "train": {"precision"},
            "probe": {"order", "measures", "verbatim", "segment_frames"},
        }
    )
    settings["prepare"]["mask"] = "none" if recipe.prepare.mask == "none" else "auto"
    settings["prepare"]["mesh"] = ""  # the space holds it
    if recipe.clean.confounds == "auto" and store and store.is_series:
        # New scans must be cleaned as these were, whichever confounds files they have.
        settings["clean"]["confounds"] = "simple" if store.roster.was_regressed else "none"
    return load_recipe(settings, store.recipe.prepare.inferred_settings if store else ())


@dataclass(frozen=True, eq=False)
class InputContract:
    """What new data must match. `validate_inputs` tests it. It holds no ids, paths or rows.

    Attributes:
        space: The grid and mask of each modality.
        recipe: The preparation and cleaning, as from `make_shareable_recipe`.
        is_series: Whether the scans were 4D, or None if that was not recorded.
        min_frames: The shortest stored scan that gets a result.
        images: The training images of each modality, or empty if they were not recorded.
        columns: The table columns that were fitted on.
    """

    space: Space
    recipe: Recipe
    is_series: bool | None
    min_frames: int = 1
    images: tuple[ImageReference, ...] = ()
    columns: tuple[ColumnContract, ...] = ()

    @classmethod
    def fit(
        cls,
        store: Store,
        participant_ids: Iterable[str],
        recipe: Recipe,
        columns: Iterable[ColumnContract] = (),
    ) -> "InputContract":
        """Record the scans of `participant_ids` in `store`, which `recipe` prepared."""
        scan_indices = store.roster.get_scan_indices(participant_ids)
        min_frame_count = min(store.scans[index].frames for index in scan_indices)
        return cls(
            space=store.space,
            recipe=make_shareable_recipe(recipe, store),
            is_series=store.is_series,
            min_frames=max(int(_MIN_LENGTH_FRACTION * min_frame_count), 1),
            images=tuple(
                ImageReference.fit(modality, scan_indices) for modality in (store, *store.others)
            ),
            columns=tuple(columns),
        )

    def drop_columns(self) -> "InputContract":
        """Return the contract of the scans alone, for a command that reads no table column."""
        return replace(self, columns=())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the space and the templates, to be saved as `space.safetensors`."""
        images = enumerate(self.images)
        templates = {_get_template_key(index): image.template for index, image in images}
        pose = self.images[0].pose if self.images else None
        pose_arrays = io.flatten_groups({_POSE_GROUP: vars(pose)}) if pose else {}
        return self.space.to_arrays() | templates | pose_arrays

    def to_saved(self) -> SavedContract:
        """Return the part that a manifest holds under the key `contract`."""
        return SavedContract(
            is_series=self.is_series,
            confounds=self.recipe.clean.confounds,
            min_frames=self.min_frames,
            images=[image.limits for image in self.images],
            columns=list(self.columns),
        )

    @classmethod
    def load(
        cls, arrays: Mapping[str, np.ndarray], recipe: Recipe, saved: SavedContract
    ) -> "InputContract":
        """Restore a contract from `to_arrays` and a manifest's `recipe` and `contract`."""
        confounds = {"clean.confounds": saved.confounds} if saved.confounds else {}
        pose_arrays = io.extract_group(_POSE_GROUP, arrays)
        pose = PoseModel(**pose_arrays) if pose_arrays else None
        return cls(
            space=restore_space(arrays),
            recipe=make_shareable_recipe(load_recipe(recipe, confounds)),
            is_series=saved.is_series,
            min_frames=saved.min_frames,
            images=tuple(
                ImageReference(arrays[_get_template_key(index)], limits, pose)
                for index, limits in enumerate(saved.images)
            ),
            columns=tuple(saved.columns),
        )
