"""Measure the familywise error and the power of the test of deviation overlap maps.

Each simulated study has smooth noise images with effects of age, site, family and participant. They
pass through the norm's own regression and site variances, so held-out maps have their real
dependence. With --denoiser they pass through the whole model, which is much slower.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter

import gpuvae as gv
from gpuvae.evaluation.permutation_tests import ALPHA
from gpuvae.normative.bounding_box import BoundingBox
from gpuvae.normative.covariates import CovariateModel, Sites
from gpuvae.normative.fitting import fit_measure
from gpuvae.normative.overlap import compute_overlaps
from gpuvae.normative.regression import fit_voxelwise_regression
from gpuvae.normative.samples import Samples
from gpuvae.normative.site_effects import equalize_site_variance
from gpuvae.runtime.backend import select_backend

SHAPE = (10, 10, 10)
PERMUTATION_COUNT = 99
PLANTED_Z = -3
IS_PLANTED = np.pad(np.ones((3, 3, 3), bool), (2, 5)).ravel()


@dataclass(frozen=True)
class Design:
    """A simulated study of a reference group and one other group.

    Attributes:
        age_shift: Of the other group, in standard deviations.
        family_size: The samples in each family, which are all in one group unless `is_mixed`.
        has_visits: Whether a family's samples are one participant's visits.
        planted_fraction: Of the other group, whose images are lowered at `IS_PLANTED`.
    """

    reference_count: int = 60
    group_count: int = 40
    site_count: int = 1
    age_shift: float = 0
    family_size: int = 1
    is_mixed: bool = False
    has_visits: bool = False
    planted_fraction: float = 0


DESIGNS = {
    "one site": Design(),
    "group of 8": Design(group_count=8),
    "20 controls, 100 others": Design(20, 100),
    "300 in each group": Design(300, 300),
    "six unbalanced sites": Design(60, 120, site_count=6),
    "4 controls per site": Design(40, 120, site_count=10),
    "older group": Design(60, 100, age_shift=1.5),
    "families": Design(90, 60, family_size=3),
    "families across groups": Design(90, 60, family_size=3, is_mixed=True),
    "visits": Design(120, 80, family_size=2, has_visits=True),
    "planted in 30%": Design(planted_fraction=0.3),
    "planted in 50%": Design(planted_fraction=0.5),
    "planted in 30%, six sites": Design(60, 120, site_count=6, planted_fraction=0.3),
    "planted in 50%, families": Design(90, 60, family_size=3, planted_fraction=0.5),
}


def simulate_study(design: Design, seed: int) -> tuple[torch.Tensor, Samples]:
    """Return the images (n, n_voxels) and the samples of a study of `design`."""
    rng = np.random.default_rng(seed)
    count = design.reference_count + design.group_count
    indices = np.arange(count)
    families = indices // design.family_size
    is_reference = (rng.permutation(count) if design.is_mixed else indices) < design.reference_count
    # The reference group is spread evenly over the sites, and the other group is not.
    weights = np.arange(1.0, 1 + design.site_count) ** 2
    uneven_sites = rng.choice(design.site_count, count, p=weights / weights.sum())
    sites = np.where(is_reference, families % design.site_count, uneven_sites)
    ages = rng.normal(size=count)[families] + design.age_shift * ~is_reference

    def draw_fields(field_count: int) -> np.ndarray:
        noise = gaussian_filter(rng.normal(size=(field_count, *SHAPE)), (0, 1, 1, 1), mode="wrap")
        return noise.reshape(field_count, -1) / noise.std()

    images = 0.6 * draw_fields(count) + 0.8 * draw_fields(families.max() + 1)[families]
    is_affected = ~is_reference & (rng.random(count) < design.planted_fraction)
    images += PLANTED_Z * np.outer(is_affected, IS_PLANTED)
    images *= np.linspace(1, 1.5, design.site_count)[sites, None]
    images += draw_fields(design.site_count)[sites] + 0.5 * ages[:, None] * draw_fields(1)
    columns = np.c_[np.eye(design.site_count)[sites], ages - ages[is_reference].mean()]
    participant_ids = families if design.has_visits else indices
    samples = Samples(columns, sites, np.ones(count), participant_ids, families, is_reference)
    return torch.tensor(images).float(), samples


class _AgeModel(CovariateModel):
    """The sites of a simulated study, and its linear effect of age."""

    @property
    def penalties(self) -> np.ndarray:
        return np.r_[super().penalties, 4]


def compute_p_map(design: Design, seed: int, uses_denoiser: bool = False) -> np.ndarray:
    """Return the corrected p-values (2, n_voxels) of one simulated study."""
    images, samples = simulate_study(design, seed)
    geometry = BoundingBox(np.ones(SHAPE, bool), torch.device("cpu"))
    ones = np.ones((design.site_count, 2))
    covariates = _AgeModel(Sites((), ones[:, :0], ones[:, 0], ones), ())
    if uses_denoiser:
        z = fit_measure(
            images,
            modality_index=0,
            samples=samples,
            covariates=covariates,
            geometry=geometry,
            recipe=gv.load_recipe(settings={"deviations.steps": 100, "seed": seed}),
            backend=select_backend("cpu"),
        )[1].focal_z
    else:
        plain_z = fit_voxelwise_regression(images, covariates.penalties, samples)[1]
        equalize_site_variance(plain_z, samples, geometry)
        z = plain_z.numpy()
    groups = {"group": ~samples.is_reference}
    overlaps = compute_overlaps({"mean": z}, samples, groups, PERMUTATION_COUNT, seed)
    return overlaps.maps["group"]["mean"].p_values


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.overlap_calibration", description=__doc__
    )
    parser.add_argument("--studies", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=DESIGNS, default=DESIGNS, metavar="DESIGN")
    parser.add_argument("--denoiser", action="store_true")
    options = parser.parse_args()
    rows = {}
    for name in options.only:
        design = DESIGNS[name]
        p_maps = [compute_p_map(design, seed, options.denoiser) for seed in range(options.studies)]
        is_significant = np.array(p_maps) <= ALPHA
        is_true = np.outer([False, design.planted_fraction > 0], IS_PLANTED)
        rows[name] = {
            "false finding": is_significant[:, ~is_true].any(axis=1).mean(),
            "power": is_significant[:, is_true].any(axis=1).mean() if is_true.any() else np.nan,
        }
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
