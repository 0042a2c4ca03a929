"""Write a run's difference maps and activation patterns in the scans' format, with their peaks."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpuvae import io
from gpuvae.cohort.variables import Variable
from gpuvae.config.components import DEFORMATION
from gpuvae.display import iterate_with_progress
from gpuvae.evaluation.clusters import find_clusters, list_peak_columns
from gpuvae.evaluation.out_of_fold import FoldPredictions
from gpuvae.evaluation.permutation_tests import ALPHA, get_permutation_count
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.voxelwise import (
    ActivationPattern,
    Contrast,
    DifferenceMap,
    PredictionContrast,
    compute_corrected_p_values,
    compute_difference_map,
)
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.latents.baselines import BASELINES
from gpuvae.latents.encoder import Encoder
from gpuvae.latents.latents import Latents
from gpuvae.results import DifferenceRecord, MapRecord, PatternRecord, average_by_sample
from gpuvae.store.space import Space
from gpuvae.store.store import Store
from gpuvae.training.model import Model
from gpuvae.views import VIEWS
from gpuvae.views.base import Decode, Measure
from gpuvae.views.mean import get_mirror_columns


@dataclass(frozen=True, eq=False)
class _BrainMap:
    """A difference map, or an activation pattern's slopes. `stem` starts its file names."""

    target: Variable
    stem: str
    description: str
    measure: str
    modality_index: int
    difference: DifferenceMap
    pattern: ActivationPattern | None = None
    is_decoded: bool = True


@dataclass(frozen=True, eq=False)
class PatternInputs:
    """What activation patterns are computed from.

    Attributes:
        fold_predictions: The held-out predictions of every fold.
        predicted_targets: The names of the targets whose verdict is `predicted`.
    """

    fold_predictions: Sequence[FoldPredictions]
    predicted_targets: Collection[str]


def describe_contrasts(target: Variable) -> list[tuple[str, str]]:
    """Return a file name stem and a description for each contrast of `target`."""
    if not target.classes:
        return [
            (target.name, f"{target.name} one standard deviation above the mean, minus one below")
        ]
    if len(target.classes) == 2:
        return [(target.name, f"{target.classes[1]} minus {target.classes[0]}")]
    return [
        (f"{target.name}_{label}", f"{label} minus the other classes") for label in target.classes
    ]


def _describe_patterns(target: Variable) -> list[str]:
    """Return a description of each activation pattern of `target`."""
    labels = target.classes[1:] if len(target.classes) == 2 else target.classes
    return [f"what goes with a higher score for {label}" for label in labels] or [
        f"what goes with a higher predicted {target.name}"
    ]


@dataclass(frozen=True, eq=False)
class _MapGenerator:
    """Computes a run's difference maps from `contrasts`, and its patterns from `predictions`."""

    study: Study
    model: Model
    latents: Latents
    store: Store
    contrasts: dict[Variable, list[Contrast]]
    predictions: dict[Variable, list[PredictionContrast]]

    def _read_mean_images(self, modality_index: int) -> Tensor:
        store = self.store.get_modality(modality_index)
        return self.latents.backend.to_tensor(store.read_mean_images(np.arange(len(store.scans))))

    def _iterate_differences(
        self,
        modality_index: int,
        measure: Measure,
        scan_maps: Tensor,
        view_latents: ViewLatents,
        decode: Decode,
    ) -> Iterator[_BrainMap]:
        """Yield each contrast's difference map, from `scan_maps` (n_scans, n_voxels)."""
        for target, contrasts in self.contrasts.items():
            maps = average_by_sample(self.study, target, scan_maps, self.latents.backend)
            for (name, description), contrast in zip(
                describe_contrasts(target), contrasts, strict=True
            ):
                difference = compute_difference_map(maps, contrast)
                if measure.compute_scan_latents:
                    scan_rows = measure.compute_scan_latents(view_latents)
                    rows = average_by_sample(self.study, target, scan_rows, self.latents.backend)
                    high, low = decode(torch.from_numpy(contrast.high_low_weights).to(rows) @ rows)
                    difference = replace(difference, values=(high - low).cpu().numpy())
                stem = f"{io.make_safe_filename(name)}_{measure.name}"
                yield _BrainMap(target, stem, description, measure.name, modality_index, difference)

    def _iterate_patterns(
        self,
        modality_index: int,
        measure: str,
        scan_maps: Tensor,
        mirror_columns: np.ndarray | None = None,
    ) -> Iterator[_BrainMap]:
        """Yield each prediction's activation pattern, from `scan_maps` (n_scans, n_voxels)."""
        for target, contrasts in self.predictions.items():
            maps = average_by_sample(self.study, target, scan_maps, self.latents.backend)
            for (name, _), description, contrast in zip(
                describe_contrasts(target), _describe_patterns(target), contrasts, strict=True
            ):
                pattern = contrast.estimate_pattern(maps, mirror_columns)
                stem = f"{io.make_safe_filename(name)}_pattern_{measure}"
                symmetry_note = " (both sides alike)" if pattern.is_symmetric else ""
                yield _BrainMap(
                    target,
                    stem,
                    description + symmetry_note,
                    measure,
                    modality_index,
                    pattern.slopes,
                    pattern,
                )

    @torch.no_grad()
    def iterate_maps(self) -> Iterator[_BrainMap]:
        """Yield the difference maps and patterns of every view, measure and target."""
        latents = self.latents
        backend = latents.backend
        for view, network in self.model.networks.items():
            # Group differences are small, and bfloat16's rounding would show in them.
            decode = Encoder.from_view_vae(network, backend, "float32").decode_images
            view_latents = latents.get_view_latents(view)
            spec = VIEWS[view]
            for measure in spec.measures:
                # Whole-brain latents would spread a focal difference over their components.
                is_decoded = network.vae.is_local or not measure.is_mean_image
                scan_maps = (
                    measure.compute_maps(view_latents, decode)
                    if is_decoded
                    else self._read_mean_images(spec.modality_index)
                )
                for brain_map in self._iterate_differences(
                    spec.modality_index, measure, scan_maps, view_latents, decode
                ):
                    yield replace(brain_map, is_decoded=is_decoded)
                if spec.has_time:
                    yield from self._iterate_patterns(spec.modality_index, measure.name, scan_maps)
        if not self.predictions:
            return
        # A static image's pattern is computed from its voxels, so it includes the texture view.
        modality_indices = {
            VIEWS[view].modality_index for view in latents if not VIEWS[view].has_time
        }
        for modality_index in sorted(modality_indices):
            store = self.store.get_modality(modality_index)
            scan_maps = self._read_mean_images(modality_index)
            mirror_columns = get_mirror_columns(store.space, store.recipe.prepare.values)
            name = f"mean{modality_index + 1}" if modality_index else "mean"
            yield from self._iterate_patterns(modality_index, name, scan_maps, mirror_columns)
        if self.store.log_jacobians is not None:
            scan_maps = backend.to_tensor(self.store.log_jacobians)
            mirror_columns = get_mirror_columns(self.store.space, "measured")
            yield from self._iterate_patterns(0, DEFORMATION, scan_maps, mirror_columns)


def _build_prediction_contrasts(
    study: Study, inputs: PatternInputs, permutation_count: int
) -> dict[Variable, list[PredictionContrast]]:
    """Build each target's contrasts from the primary probe's held-out predictions.

    Predictions of noise also correlate with voxels, so only significant targets get permutations.
    """
    contrasts = {}
    probe = study.recipe.probe.probes[0]
    primary = [
        result
        for result in inputs.fold_predictions
        if result.row.model not in BASELINES and result.row.probe == probe
    ]
    for target in study.targets if primary else ():
        target_predictions = [result for result in primary if result.row.target == target.name]
        target_permutation_count = (
            permutation_count if target.name in inputs.predicted_targets else 0
        )
        contrasts[target] = PredictionContrast.build_all(
            study, target, target_predictions, target_permutation_count
        )
    return contrasts


def _write_map(
    brain_map: _BrainMap,
    is_significant: np.ndarray,
    percentile: float,
    space: Space,
    directory: Path,
) -> DifferenceRecord | PatternRecord:
    """Write the thresholded and full images of `brain_map`, and return its manifest record."""
    values = brain_map.difference.values
    common = MapRecord(
        target=brain_map.target.name,
        measure=brain_map.measure,
        meaning=brain_map.description,
        stem=brain_map.stem,
        significant_voxels=int(is_significant.sum()),
    ).model_dump()
    images = {"_significant": values * is_significant}
    record: DifferenceRecord | PatternRecord
    if brain_map.pattern:
        images |= {"": values, "_agreement": brain_map.pattern.agreement}
        record = PatternRecord(**common, fold_correlation=brain_map.pattern.correlation)
    else:
        threshold = float(np.percentile(np.abs(values), percentile))
        images |= {"": values * (np.abs(values) >= threshold), "_unthresholded": values}
        record = DifferenceRecord(**common, threshold=threshold, is_decoded=brain_map.is_decoded)
    for suffix, image in images.items():
        space.save_image(image, directory / f"{brain_map.stem}{suffix}")
    return record


def write_maps(
    study: Study,
    store: Store,
    model: Model,
    latents: Latents,
    targets: list[Variable],
    directory: Path,
    *,
    subdirectory: str = "",
    pattern_inputs: PatternInputs | None = None,
) -> tuple[list[DifferenceRecord], list[PatternRecord]]:
    """Compute and test the maps of `targets`, and write them with peaks.tsv.

    Args:
        study: Provides the recipe and the confounds.
        store: Provides the mean images.
        model, latents: Those of the first fold.
        targets: The variables whose difference maps are computed.
        directory: Receives peaks.tsv.
        subdirectory: Of `directory`, for the maps' files.
        pattern_inputs: If given, activation patterns are also computed from them.

    Returns:
        The manifest's records of the difference maps, and of the patterns.
    """
    permutation_count = get_permutation_count(study.recipe.maps.permutations, len(targets))
    contrasts = {
        target: Contrast.build_all(study.get_permutation_scheme(target), permutation_count)
        for target in targets
    }
    predictions = (
        _build_prediction_contrasts(study, pattern_inputs, permutation_count)
        if pattern_inputs
        else {}
    )
    generator = _MapGenerator(study, model, latents, store, contrasts, predictions)
    families = defaultdict(list)  # each family shares one familywise error correction
    for brain_map in generator.iterate_maps():
        families[targets.index(brain_map.target), brain_map.pattern is not None].append(brain_map)
    records = []
    peak_rows = []
    for _, family_maps in iterate_with_progress(sorted(families.items()), "maps", "sets"):
        for brain_map, p_values in zip(
            family_maps,
            compute_corrected_p_values([brain_map.difference for brain_map in family_maps]),
            strict=True,
        ):
            is_significant = p_values * len(targets) <= ALPHA + 1e-9
            space = model.space.get_modality(brain_map.modality_index)
            records.append(
                _write_map(
                    brain_map,
                    is_significant,
                    study.recipe.maps.percentile,
                    space,
                    directory / subdirectory,
                )
            )
            values = brain_map.difference.values
            signed = brain_map.difference.statistic * np.sign(values) * is_significant
            map_columns = {
                "target": brain_map.target.name,
                "map": brain_map.stem,
                "meaning": brain_map.description,
            }
            p_corrected = np.minimum(p_values * len(targets), 1)
            atlas = study.recipe.baselines.atlas
            clusters = find_clusters(space, signed, values, atlas, p_corrected)
            peak_rows += [map_columns | cluster for cluster in clusters]
    columns = ["target", "map", "meaning", *list_peak_columns(model.space)]
    io.write_table(directory / "peaks.tsv", pd.DataFrame(peak_rows, columns=columns))
    return (
        [record for record in records if isinstance(record, DifferenceRecord)],
        [record for record in records if isinstance(record, PatternRecord)],
    )
