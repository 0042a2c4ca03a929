"""Train, encode and evaluate a run's folds, reusing the saved work that is up to date."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpuvae import io
from gpuvae.cohort.splits import Fold
from gpuvae.evaluation.cross_validation import evaluate_baselines, evaluate_vae
from gpuvae.evaluation.fold_results import FoldResult, load_fold_result, save_fold_result
from gpuvae.evaluation.scoring import build_primary_scores
from gpuvae.evaluation.study import Study
from gpuvae.latents.baselines import UntrainedLatentCache, iterate_baseline_latents
from gpuvae.latents.encode import encode_with_model
from gpuvae.latents.latents import Latents
from gpuvae.results import FoldPaths, format_primary_metrics
from gpuvae.runtime import distributed
from gpuvae.runtime.allocator import retain_freed_memory
from gpuvae.runtime.backend import Backend
from gpuvae.runtime.resources import get_available_memory_bytes
from gpuvae.runtime.threads import run_tasks
from gpuvae.store.contract import InputContract
from gpuvae.store.store import Store
from gpuvae.training.model import Model, load_model
from gpuvae.training.train import fit_model
from gpuvae.workflow.stage_timer import StageTimer

log = logging.getLogger(__name__)

# An upper bound on the memory of one fold: a constant, and a term for each stored scan's voxels.
_FOLD_BYTES = 2 * 2**30
_FOLD_BYTES_PER_VOXEL = 64
_FOLD_BYTES_PER_SCAN_PAIR = 128  # the probe's kernels


@dataclass(frozen=True, eq=False)
class FoldRunner:
    """Runs the folds of `study` in `directory`, fine-tuning from `source` if it is given.

    Models and results stay in memory for the run's outputs. Latents are never saved.
    """

    directory: Path
    store: Store
    study: Study
    source: Model | None
    backend: Backend
    timer: StageTimer
    contract: InputContract  # of the whole cohort, as the mask is. It affects no score.
    _models: dict[int, Model] = field(default_factory=dict)
    _results: dict[Path, FoldResult] = field(default_factory=dict)
    _latents: dict[int, Latents] = field(default_factory=dict)  # only of the first fold
    _untrained_cache: UntrainedLatentCache = field(default_factory=UntrainedLatentCache)

    def get_model(self, fold: Fold) -> Model:
        """Return the trained model of `fold`, loading it if another rank trained it."""
        if fold.index not in self._models:
            path = FoldPaths(self.directory, fold.index).model
            self._models[fold.index] = load_model(path, self.backend.device.type)
        return self._models[fold.index]

    def get_latents(self, fold: Fold) -> Latents:
        """Encode the store with the model of `fold`. The first fold's are kept, for the maps."""
        if fold.index in self._latents:
            return self._latents[fold.index]
        with self.timer.time_stage("encode"):
            latents = encode_with_model(
                self.store,
                self.get_model(fold),
                self.study.recipe,
                self.backend,
                test_ids=fold.test,
                scratch_directory=self.directory,
            )
        if fold.index == 0:
            self._latents[0] = latents
        return latents

    def _get_result(self, path: Path) -> FoldResult:
        """Return the result at `path`, loading it if another rank computed it."""
        result = self._results.get(path) or load_fold_result(path, self.backend)
        assert result is not None
        return result

    def _reuse_result(self, path: Path, fingerprint: str) -> bool:
        """Load the saved result at `path` if it has `fingerprint`, and return whether it did."""
        if result := load_fold_result(path, self.backend, fingerprint):
            self._results[path] = result
        return result is not None

    def _evaluate(self, path: Path, fingerprint: str, evaluate: Callable[[], FoldResult]) -> None:
        """Call `evaluate`, and save its result at `path`."""
        with self.timer.time_stage("probe"):
            self._results[path] = evaluate()
            save_fold_result(path, self._results[path], fingerprint)

    def _compute_fingerprint(self, *inputs: object) -> str:
        """Return a digest of `inputs` and of what every evaluation depends on."""
        return io.compute_fingerprint(
            [io.compute_code_version(stage) for stage in ("latents", "scores")],
            self.store.fingerprint,
            [scan.path.name for scan in self.store.scans],
            self.study.fingerprint,
            self.backend.estimator_library,
            *inputs,
        )

    def _run_vae(self, fold: Fold) -> None:
        """Train the VAE of `fold`, and evaluate its latents."""
        paths = FoldPaths(self.directory, fold.index)
        log.info(
            "Fold %d of %d: %d training and %d test participants.",
            fold.index + 1,
            len(self.study.folds),
            len(fold.train),
            len(fold.test),
        )
        with self.timer.time_stage("train"):
            self._models[fold.index] = model = fit_model(
                self.store,
                paths.model,
                fold.train,
                self.study.recipe,
                self.source,
                self.backend.device.type,
                self.contract,
            )
        fingerprint = self._compute_fingerprint(model.fingerprint)
        if not distributed.run_on_rank_zero(
            lambda: self._reuse_result(paths.vae_result, fingerprint)
        ):
            evaluate = partial(evaluate_vae, self.study, fold, self.get_latents(fold))
            distributed.run_on_rank_zero(
                lambda: self._evaluate(paths.vae_result, fingerprint, evaluate)
            )

    def _iterate_baseline_latents(self, fold: Fold, model: Model) -> Iterator[Latents]:
        """Yield each baseline's latents, timing their computation as the "baselines" stage."""
        baseline_latents = iterate_baseline_latents(
            {view: network.latent_dim for view, network in model.networks.items()},
            self.store,
            fold,
            self.study.recipe,
            self.backend,
            model.get_initial_pcas(),
            self.directory,
            self._untrained_cache,
        )
        while True:
            with self.timer.time_stage("baselines"):
                latents = next(baseline_latents, None)
            if latents is None:
                return
            yield latents

    def _run_baselines(self, fold: Fold) -> None:
        """Evaluate the baselines of `fold`, whose VAE is trained."""
        recipe = self.study.recipe
        path = FoldPaths(self.directory, fold.index).baseline_result
        fingerprint = self._compute_fingerprint(
            recipe.model_dump(include={"model", "baselines"}),
            recipe.prepare.inferred_settings,
            recipe.train.precision,
            recipe.baselines.atlas and io.get_file_state(Path(recipe.baselines.atlas)),
        )
        if not self._reuse_result(path, fingerprint):
            latents = self._iterate_baseline_latents(fold, self.get_model(fold))
            evaluate = partial(evaluate_baselines, self.study, fold, self.backend, latents)
            self._evaluate(path, fingerprint, evaluate)

    def _count_concurrent_folds(self) -> int:
        """Return how many folds fit in memory at once, or 1 if one fold fills the device."""
        if self.backend.on_gpu or self.study.recipe.model.architecture == "resnet":
            return 1
        scan_count = len(self.store.scans)
        voxel_count = sum(store.space.n_voxels for store in (self.store, *self.store.others))
        fold_bytes = _FOLD_BYTES + scan_count * (
            _FOLD_BYTES_PER_VOXEL * voxel_count + _FOLD_BYTES_PER_SCAN_PAIR * scan_count
        )
        return max(1, get_available_memory_bytes() // fold_bytes)

    def _run_concurrently(self, run_fold: Callable[[Fold], None], folds: Sequence[Fold]) -> None:
        """Call `run_fold` on each of `folds`, side by side where that is faster."""
        max_concurrent = self._count_concurrent_folds()
        tasks = [partial(run_fold, fold) for fold in folds]
        with retain_freed_memory(max_concurrent > 1):
            run_tasks(tasks, max_concurrent)

    def _log_primary_scores(self) -> None:
        results = [
            self._get_result(FoldPaths(self.directory, fold.index).vae_result)
            for fold in self.study.folds
        ]
        scores = format_primary_metrics(build_primary_scores(self.study, results))
        log.info("Primary scores, not yet tested:\n%s", scores.to_string(index=False))

    def run_folds(self, log_scores: bool) -> None:
        """Evaluate every fold's VAE, log the primary scores if `log_scores`, then the baselines.

        Folds are sharded across ranks. With one fold, the ranks shard its batches.
        """
        folds = distributed.get_shard(self.study.folds)
        if len(self.study.folds) == 1:
            self._run_vae(self.study.folds[0])
        else:
            distributed.run_on_all_ranks(lambda: self._run_concurrently(self._run_vae, folds))
        if log_scores:
            distributed.run_on_rank_zero(self._log_primary_scores)
        distributed.run_on_all_ranks(lambda: self._run_concurrently(self._run_baselines, folds))
        self._untrained_cache.latents = None

    def get_results(self) -> list[FoldResult]:
        """Return each fold's results of the VAE and the baselines, after `run_folds`."""
        all_paths = (FoldPaths(self.directory, fold.index) for fold in self.study.folds)
        return [
            self._get_result(paths.vae_result).merge(self._get_result(paths.baseline_result))
            for paths in all_paths
        ]
