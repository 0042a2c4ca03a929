"""One fold's probe results, saved so that a resumed run does not recompute them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuvae import io
from gpuvae.evaluation.out_of_fold import FoldPredictions, PredictionKey
from gpuvae.predictor.head import FoldPredictor
from gpuvae.runtime.arrays import to_host
from gpuvae.runtime.backend import Backend

_ARRAY_FIELDS = ("predicted", "smoother", "antisymmetric")


@dataclass(eq=False)
class FoldResult:
    """One fold's results of the VAE, the baselines or both. The field names are saved keys."""

    outcomes: list[FoldPredictions] = field(default_factory=list)
    reconstruction: list[dict[str, Any]] = field(default_factory=list)
    identification: list[dict[str, Any]] = field(default_factory=list)
    head: FoldPredictor | None = None

    def merge(self, baselines: "FoldResult") -> "FoldResult":
        """Return these results of the VAE, followed by those of the `baselines`."""
        return FoldResult(
            self.outcomes + baselines.outcomes,
            self.reconstruction + baselines.reconstruction,
            self.identification + baselines.identification,
            self.head,
        )


def save_fold_result(path: Path, result: FoldResult, fingerprint: str) -> None:
    """Save `result` as a safetensors file, with the `fingerprint` of its inputs."""
    arrays = {
        f"{index}/{name}": to_host(array)
        for index, predictions in enumerate(result.outcomes)
        for name in _ARRAY_FIELDS
        if (array := getattr(predictions, name)) is not None
    }
    records = [
        {k: v for k, v in vars(item).items() if k not in _ARRAY_FIELDS} for item in result.outcomes
    ]
    metadata = vars(result) | {"outcomes": records}
    if result.head:
        metadata["head"] = result.head.to_metadata()
        arrays |= io.flatten_groups({"head": result.head.to_arrays()})
    io.save_arrays(path, arrays, inputs=fingerprint, **metadata)


def load_fold_result(
    path: Path, backend: Backend, fingerprint: str | None = None
) -> FoldResult | None:
    """Load a fold's result, or return None if it is absent or a given `fingerprint` differs."""
    if not path.exists():
        return None
    arrays, metadata = io.load_arrays(path)
    if fingerprint not in (None, metadata.pop("inputs")):
        return None
    fold_predictions = [
        FoldPredictions(
            **record | {"row": PredictionKey(*record["row"])},
            **{
                name: backend.xp.asarray(arrays[key])
                for name in _ARRAY_FIELDS
                if (key := f"{index}/{name}") in arrays
            },
        )
        for index, record in enumerate(metadata.pop("outcomes"))
    ]
    if head := metadata.pop("head"):
        head = FoldPredictor.from_saved(head, io.extract_group("head", arrays), backend)
    return FoldResult(fold_predictions, head=head, **metadata)
