"""The fitted features of all of a model's views."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpuvae.config.recipe import ProbeSettings
from gpuvae.feature_extractors.base import (
    BlockCombinations,
    FeatureBlocks,
    FeatureExtractor,
    FeaturePurpose,
)
from gpuvae.feature_extractors.basic import MagnitudeExtractor
from gpuvae.io import extract_group, flatten_groups
from gpuvae.latents.latents import Latents
from gpuvae.runtime.arrays import Array
from gpuvae.views import VIEWS


def _format_block_name(view: str, block: str) -> str:
    """Return `view_block`, or `view` alone for the main block, whose name is empty."""
    return f"{view}_{block}" if block else view


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """A fitted feature extractor per view. It applies to any latents from the same encoder."""

    extractors: dict[str, FeatureExtractor]

    @classmethod
    def fit(
        cls,
        latents: Latents,
        purpose: FeaturePurpose,
        participant_ids: Iterable[str],
        settings: ProbeSettings,
    ) -> "FeatureSet":
        """Fit each view's extractor for `purpose` on the participants' scans.

        Views with no extractor for `purpose` are omitted.
        """
        scan_indices = latents.roster.get_scan_indices(participant_ids)
        views = sorted(latents, key=lambda view: VIEWS[view].has_time)
        classes = {
            view: VIEWS[view].get_feature_extractor(
                purpose, view in latents.mirrored, view in latents.local_views
            )
            for view in views
        }
        return cls(
            {
                view: extractor_class.fit(latents.get_view_latents(view, scan_indices), settings)
                for view, extractor_class in classes.items()
                if extractor_class
            }
        )

    @property
    def name(self) -> str:
        """The label of these features in scores.tsv."""
        return "+".join(
            _format_block_name(view, extractor.label) for view, extractor in self.extractors.items()
        )

    @property
    def block_combinations(self) -> BlockCombinations:
        """For each view, the combinations of block names that the linear probe selects among."""
        return {
            view: [
                tuple(_format_block_name(view, block) for block in combination)
                for combination in extractor.block_combinations
            ]
            for view, extractor in self.extractors.items()
        }

    @property
    def antisymmetric_blocks(self) -> list[str]:
        """The names of the blocks that change sign when an image is mirrored."""
        return [
            _format_block_name(view, block)
            for view, extractor in self.extractors.items()
            for block in extractor.antisymmetric_blocks
        ]

    def __call__(self, latents: Latents) -> FeatureBlocks:
        """Return every view's feature blocks, each with one row per scan."""
        return {
            _format_block_name(view, name): block
            for view, extractor in self.extractors.items()
            for name, block in extractor(latents.get_view_latents(view)).items()
        }

    @property
    def extractor_names(self) -> dict[str, str]:
        return {view: extractor.name for view, extractor in self.extractors.items()}

    def to_arrays(self) -> dict[str, Array]:
        """Return the fitted state of every extractor, under the keys `view/name`."""
        return flatten_groups(
            {view: extractor.state for view, extractor in self.extractors.items()}
        )

    @classmethod
    def load(cls, extractor_names: Mapping[str, str], arrays: Mapping[str, Array]) -> "FeatureSet":
        """Rebuild a feature set from its `extractor_names` and the result of `to_arrays`."""
        extractors = {}
        for view, name in extractor_names.items():
            classes: dict[str, type[FeatureExtractor]] = {
                extractor_class.name: extractor_class
                for extractor_class in VIEWS[view].feature_extractors.values()
            }
            classes[MagnitudeExtractor.name] = MagnitudeExtractor
            extractors[view] = classes[name](extract_group(view, arrays))
        return cls(extractors)
