"""Print the accuracy, robustness and speed of registration on IXI, beside SimpleITK's.

DATA holds `ixi-raw` (whole heads), `ixi-labels` (label maps of some) and `ixi` (registered).
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import SimpleITK as sitk  # noqa: N813
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import gpuvae as gv
from benchmarks import simpleitk_peer
from gpuvae.indexing import sample_evenly
from gpuvae.registration.icbm152 import load_icbm152
from gpuvae.registration.nonlinear import register_nonlinear
from gpuvae.registration.pipeline import Registrar, Registration
from gpuvae.registration.template import build_template
from gpuvae.registration.template_grid import build_template_grid
from gpuvae.registration.volumes import Volume, interpolate_volume, resample_volume
from gpuvae.runtime.backend import select_backend

PARTS = ("scores", "perturbed", "mask", "overlap", "speed")
_MAX_DEGREES = 20
_MAX_SHIFT_MM = 15
_SHADING = 0.2  # at the edges of the head, relative to its centre
_HEAD_RADIUS_MM = 90
_CLOSING_VOXELS = 3
_GPU_BATCH_SIZE = 8
_SHAPE, _AFFINE = build_template_grid(3)

type Row = tuple[str, str, float]  # the measure, the tool and the value


def perturb_head(image: nib.Nifti1Image, rng: np.random.Generator) -> nib.Nifti1Image:
    """Return `image` rotated about every axis, moved and shaded, by resampling its voxels."""
    values = np.pad(image.get_fdata(dtype=np.float32), 12)
    voxel_mm = np.mean(image.header.get_zooms())
    angles = rng.uniform(-_MAX_DEGREES, _MAX_DEGREES, 3)
    matrix = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    centre = (np.array(values.shape) - 1) / 2
    shift = rng.uniform(-_MAX_SHIFT_MM, _MAX_SHIFT_MM, 3) / voxel_mm
    moved = ndimage.affine_transform(values, matrix, centre - matrix @ centre + shift).clip(0)
    direction = Rotation.random(rng=rng).apply([1, 0, 0])
    positions = (np.moveaxis(np.indices(values.shape), 0, -1) - centre) @ direction
    shaded = moved * (1 + _SHADING * positions * voxel_mm / _HEAD_RADIUS_MM)
    return nib.Nifti1Image(shaded.astype(np.float32), image.affine)


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def compute_label_overlap(label_maps: list[np.ndarray]) -> float:
    """Return the Dice coefficient of each label, averaged over labels and pairs of participants."""
    size = max(labels.max() for labels in label_maps) + 1
    scores = []
    for first, second in itertools.combinations(label_maps, 2):
        counts = np.bincount(first.ravel(), minlength=size) + np.bincount(
            second.ravel(), minlength=size
        )
        shared = np.bincount(first[first == second], minlength=size)
        scores.append(np.mean(2 * shared[1:][counts[1:] > 0] / counts[1:][counts[1:] > 0]))
    return float(np.mean(scores))


class Benchmark:
    """Measures each part, and shares runs and registrations between the parts."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options = options
        self.directory = directory
        self.device = select_backend(options.device).device
        paths = np.array(sorted((options.data / "ixi-labels").glob("*_dseg.nii*")))
        self.label_paths = list(sample_evenly(paths, options.scans))
        self.head_paths = [
            options.data / "ixi-raw" / path.name.replace("dseg", "T1w") for path in self.label_paths
        ]

    def run_cohort(self, name: str, seed: int) -> gv.Run:
        return gv.run(
            gv.read_cohort(self.options.data / name),
            self.directory / f"{name}-{seed}",
            ["age", "sex"],
            settings={"seed": seed},
            device=self.options.device,
            store=self.directory / f"{name}-store",
            scores_only=True,
        )

    def load_volume(self, path: Path) -> Volume:
        image = nib.load(path)
        values = np.ascontiguousarray(image.get_fdata(dtype=np.float32))
        return Volume(torch.from_numpy(values).to(self.device), image.affine)

    def read_clock(self) -> float:
        """Return CPU seconds, or on a GPU elapsed seconds once its work is done."""
        if self.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    @cached_property
    def gpuvae_results(self) -> tuple[list[Registration], torch.Tensor, dict[str, float]]:
        """Each head's registration and displacement, and the seconds a scan of each step."""
        registrar = Registrar(2.0, self.device)
        size = 1 if self.device.type == "cpu" else _GPU_BATCH_SIZE
        registrar.register_scans([self.load_volume(self.head_paths[0])])  # loads lazy libraries
        start = self.read_clock()
        registrations = [
            result
            for paths in itertools.batched(self.head_paths, size, strict=False)
            for result in registrar.register_scans(list(map(self.load_volume, paths)))
        ]
        middle = self.read_clock()
        brains = torch.stack([resample_volume(r.image, _AFFINE, _SHAPE) for r in registrations])
        brains = brains.clamp(min=0)
        template = build_template(brains, batch_size=size)
        fields = torch.cat([register_nonlinear(batch, template) for batch in brains.split(size)])
        seconds = {"affine": middle - start, "deformation": self.read_clock() - middle}
        return registrations, fields, {step: s / len(brains) for step, s in seconds.items()}

    @cached_property
    def simpleitk_results(self) -> tuple[sitk.Image, list[sitk.Transform], dict[str, float]]:
        """The template, each head's transform, and the CPU seconds a scan of each step."""
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)  # more would add to its CPU time
        values = resample_volume(load_icbm152(torch.device("cpu")), _AFFINE, _SHAPE).clamp(min=0)
        template = simpleitk_peer.convert_to_itk(values.numpy(), _AFFINE)
        transforms = []
        seconds = {"affine": 0.0, "deformation": 0.0}
        for path in self.head_paths:
            start = time.process_time()
            head = sitk.ReadImage(path, sitk.sitkFloat32)
            affine = simpleitk_peer.register_affine(template, head)
            middle = time.process_time()
            transforms.append(simpleitk_peer.register_demons(template, head, affine))
            seconds["affine"] += middle - start
            seconds["deformation"] += time.process_time() - middle
        return template, transforms, {step: s / len(transforms) for step, s in seconds.items()}

    def measure_scores(self) -> Iterator[Row]:
        for name in ("ixi-raw", "ixi"):
            scores = pd.concat(self.run_cohort(name, s).table("scores") for s in self.options.seeds)
            means = scores[scores["primary"]].groupby(["target", "metric"])["value"].mean()
            yield f"{name}: age MAE", "gpuvae", means["age", "mae"]
            yield f"{name}: sex AUC", "gpuvae", means["sex", "auc"]

    def measure_perturbed(self) -> Iterator[Row]:
        predictor = self.run_cohort("ixi-raw", self.options.seeds[0]).predictor
        rng = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as directory:
            moved_paths = [Path(directory, path.name) for path in self.head_paths]
            for path, moved_path in zip(self.head_paths, moved_paths, strict=True):
                nib.save(perturb_head(nib.load(path), rng), moved_path)
            before, after = (
                gv.predict(
                    predictor, gv.read_cohort(paths, skip_bad=True), device=self.options.device
                )
                .query("target == 'age'")
                .set_index("participant_id")["predicted"]
                .astype(float)
                for paths in (self.head_paths, moved_paths)
            )
        changes = (after - before).dropna()
        yield "perturbed heads: failed or withheld", "gpuvae", len(moved_paths) - len(changes)
        yield "perturbed heads: mean change of age, years", "gpuvae", changes.abs().mean()

    def measure_mask(self) -> Iterator[Row]:
        scores = []
        for path, registration in zip(self.label_paths, self.gpuvae_results[0], strict=True):
            labels = nib.load(path)
            margin = _CLOSING_VOXELS + 1
            padded = np.pad(labels.get_fdata() > 0, margin)
            closed = ndimage.binary_fill_holes(
                ndimage.binary_closing(padded, None, _CLOSING_VOXELS)
            )
            to_template = np.linalg.inv(registration.transform) @ labels.affine
            mask = interpolate_volume(registration.mask, to_template, labels.shape).cpu().numpy()
            scores.append(compute_dice(mask > 0.5, closed[(slice(margin, -margin),) * 3]))
        yield "brain mask: mean Dice", "gpuvae", np.mean(scores)
        yield "brain mask: lowest Dice", "gpuvae", np.min(scores)

    def measure_overlap(self) -> Iterator[Row]:
        registrations, fields, _ = self.gpuvae_results
        indices = np.indices(_SHAPE)
        label_maps = []
        for path, registration, field in zip(self.label_paths, registrations, fields, strict=True):
            # Both transforms are composed, so that labels are resampled once, as SimpleITK's are.
            labels = nib.load(path)
            to_voxels = np.linalg.inv(labels.affine) @ registration.transform @ _AFFINE
            positions = np.moveaxis(indices + field.cpu().numpy(), 0, -1)
            voxels = np.moveaxis(nib.affines.apply_affine(to_voxels, positions), -1, 0)
            label_maps.append(ndimage.map_coordinates(labels.get_fdata(), voxels, int, order=0))
        yield "warped labels: mean Dice", "gpuvae", compute_label_overlap(label_maps)
        template, transforms, _ = self.simpleitk_results
        label_maps = [
            simpleitk_peer.warp_labels(sitk.ReadImage(path), template, transform)
            for path, transform in zip(self.label_paths, transforms, strict=True)
        ]
        yield "warped labels: mean Dice", "SimpleITK", compute_label_overlap(label_maps)

    def measure_speed(self) -> Iterator[Row]:
        unit = "CPU seconds" if self.device.type == "cpu" else "seconds (gpuvae on a GPU)"
        seconds = {"gpuvae": self.gpuvae_results[2], "SimpleITK": self.simpleitk_results[2]}
        totals = {tool: sum(steps.values()) for tool, steps in seconds.items()}
        for tool, steps in seconds.items():
            for step, value in (steps | {"affine and deformation": totals[tool]}).items():
                yield f"{step}: {unit} a scan", tool, value
        yield "speed over SimpleITK's", "gpuvae", totals["SimpleITK"] / totals["gpuvae"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.registration", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("../shared/data"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scans", type=int, default=20, help="labelled heads, for all but scores")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--keep", type=Path, help="a directory in which to keep and resume the runs"
    )
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(options, options.keep or Path(directory))
        for part in sorted(options.parts, key=PARTS.index):
            if part not in ("scores", "perturbed"):
                torch.set_num_threads(1)  # idle threads would add to the CPU time
            rows += getattr(benchmark, f"measure_{part}")()
    table = pd.DataFrame(rows, columns=["measure", "tool", "value"])
    print(table.pivot_table("value", "measure", "tool", sort=False).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
