"""Views: the inputs that a VAE derives from a scan.

Register a new view in `VIEWS`, and its traits in `config.components.VIEW_TRAITS`.
"""

from dataclasses import replace

from gpuvae.config.components import MODALITY_VIEWS, VIEW_TRAITS, ViewTraits
from gpuvae.loaders.dataset import VolumeDataset, build_volume_dataset
from gpuvae.store.store import Store
from gpuvae.views import deformation, fluctuation, mean, raw, texture
from gpuvae.views.base import ViewSpec

VIEWS: dict[str, ViewSpec] = {
    "mean": mean.MEAN,
    "fluctuation": fluctuation.FLUCTUATION,
    "raw": raw.RAW,
    "texture": texture.TEXTURE,
    "deformation": deformation.DEFORMATION_VIEW,
}


def _derive_modality_view(spec: ViewSpec, traits: ViewTraits) -> ViewSpec:
    """Return a copy of `spec` for an additional 3D modality, with numbered measure names."""
    suffix = traits.modality_index + 1
    measures = tuple(replace(measure, name=f"{measure.name}{suffix}") for measure in spec.measures)
    return replace(spec, traits=traits, measures=measures)


VIEWS |= {
    name: _derive_modality_view(VIEWS[base_name], VIEW_TRAITS[name])
    for name, (base_name, _) in MODALITY_VIEWS.items()
}


def build_view_dataset(store: Store, view: str) -> VolumeDataset:
    """Return the dataset of the volumes in `store` that the named view reads."""
    spec = VIEWS[view]
    return build_volume_dataset(
        store.get_modality(spec.modality_index), spec.columns, spec.has_time
    )
