"""Time `prepare` on HCP-sized dtseries files against nibabel and nilearn, and measure its memory.

python -m benchmarks.cifti_loading [--scans 4] [--frames 1200] [--memory-scans 2 8 16]
"""

import argparse
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
from nibabel import cifti2

import gpuvae as gv
from benchmarks.harness import PeakMemory, time_repeatedly

_TR = 0.72
_MESH_VERTICES = 32_492
_CORTEX_VERTICES = {"cortex_left": 29_696, "cortex_right": 29_716}
_SUBCORTICAL_VOXELS = 31_870


def build_grayordinate_axis() -> cifti2.BrainModelAxis:
    """Return an axis with the sizes of HCP's 91,282 grayordinates."""
    left, right = (
        cifti2.BrainModelAxis.from_surface(np.arange(count), _MESH_VERTICES, name)
        for name, count in _CORTEX_VERTICES.items()
    )
    mask = np.zeros((91, 109, 91), bool)
    mask[30:62, 30:70, 20:50].flat[:_SUBCORTICAL_VOXELS] = True
    affine = nib.affines.from_matvec(np.diag([-2.0, 2, 2]), (90, -126, -72))
    return left + right + cifti2.BrainModelAxis.from_mask(mask, "thalamus_left", affine)


def write_scans(directory: Path, scan_count: int, frame_count: int) -> list[Path]:
    """Write float32 dtseries files of noise around a mean image, and return their paths."""
    rng = np.random.default_rng(0)
    axis = build_grayordinate_axis()
    noise = 100 * rng.standard_normal((len(axis), frame_count), np.float32).T
    paths = [directory / f"{100_000 + index}_rest.dtseries.nii" for index in range(scan_count)]
    for path in paths:
        values = noise + rng.uniform(8000, 12_000, len(axis)).astype(np.float32)
        image = nib.Cifti2Image(values, (cifti2.SeriesAxis(0, _TR, frame_count), axis))
        image.nifti_header.set_intent("ConnDenseSeries")
        nib.save(image, path)
    return paths


def compare_speed(paths: list[Path], scratch_directory: Path) -> None:
    """Print the seconds per scan. Both detrend and z-score, and gpuvae also writes the store."""
    from nilearn import signal

    def prepare_store() -> None:
        shutil.rmtree(gv.prepare(gv.read_cohort(paths), scratch_directory / "store").path)

    def clean_with_nilearn() -> None:
        for path in paths:
            values = nib.load(path).get_fdata(dtype=np.float32)
            signal.clean(values, detrend=True, standardize="zscore_sample", t_r=_TR)

    seconds, peer_seconds = time_repeatedly(prepare_store, clean_with_nilearn)
    print(f"prepare: {seconds / len(paths):.2f} s per scan")
    print(f"nibabel and nilearn's clean: {peer_seconds / len(paths):.2f} s per scan")
    print(f"ratio: {peer_seconds / seconds:.1f}x")


def measure_peak_memory_gb(paths: list[Path], scratch_directory: Path) -> float:
    """Return the peak private memory of `gpuvae prepare` on `paths`, in a new process."""
    listing = scratch_directory / "scans.tsv"
    listing.write_text("\n".join(["path", *map(str, paths)]))
    store_directory = scratch_directory / "store"
    command = [sys.executable, "-m", "gpuvae", "prepare", listing, "--out", store_directory]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with PeakMemory(process.pid) as memory:
        if process.wait():
            raise RuntimeError("gpuvae prepare failed")
    shutil.rmtree(store_directory)
    return memory.gigabytes


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cifti_loading", description=__doc__)
    parser.add_argument("--scans", type=int, default=4, help="to time, or 0 for none")
    parser.add_argument("--frames", type=int, default=1200)
    parser.add_argument("--memory-scans", nargs="*", type=int, default=[2, 8, 16])
    options = parser.parse_args()
    logging.getLogger("gpuvae").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        paths = write_scans(directory, max([options.scans, *options.memory_scans]), options.frames)
        if options.scans:
            compare_speed(paths[: options.scans], directory)
        for count in options.memory_scans:
            peak_gb = measure_peak_memory_gb(paths[:count], directory)
            print(f"peak memory with {count} scans: {peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
