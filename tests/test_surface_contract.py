"""The input contract on surfaces: other spaces are refused, and unlike scans withheld."""

import numpy as np
import pytest

import gpuvae as gv
from gpuvae.errors import CohortError
from gpuvae.store.contract import InputContract, validate_inputs
from gpuvae.store.space.meshes import load_fsaverage_mesh
from tests.support import make_brain, make_cohort
from tests.surface_support import (
    VERTEX_COUNT,
    get_medial_wall,
    make_series,
    make_surface_cohort,
    make_thickness,
)


def fit_contract(directory, cohort):
    """Prepare `cohort`, and return its contract as it is after saving and loading."""
    store = gv.prepare(cohort, directory / "store")
    contract = InputContract.fit(store, store.roster.people, store.recipe)
    return InputContract.load(contract.to_arrays(), contract.recipe, contract.to_saved())


def find_rejections(contract, directory, file_format, scans):
    cohort = make_surface_cohort(directory, file_format, scans)
    return validate_inputs(contract, cohort, directory / "store").rejection_reasons


def smooth(values, step_count):
    """Average `values` (..., n_vertices) over neighbours outside the medial wall."""
    weights = np.eye(2 * VERTEX_COUNT)
    for index, hemisphere in enumerate(("left", "right")):
        weights[*load_fsaverage_mesh(hemisphere, VERTEX_COUNT).edges + index * VERTEX_COUNT] = 1
    weights *= np.outer(~get_medial_wall(), ~get_medial_wall())
    weights /= np.maximum(weights.sum(axis=0), 1)
    return values @ np.linalg.matrix_power(weights, step_count)


def make_demeaned_series(seed):
    values = make_series(20, seed)
    return values - values.mean(axis=0)


@pytest.fixture(scope="module")
def thickness_contract(tmp_path_factory):
    directory = tmp_path_factory.mktemp("thickness")
    scans = [make_thickness(seed) for seed in range(20)]
    return fit_contract(directory, make_surface_cohort(directory, "mgh", scans))


@pytest.mark.parametrize("file_format", ["mgh", "shape.gii"])
def test_sound_maps_pass_in_any_format(thickness_contract, tmp_path, file_format):
    scans = [make_thickness(seed, effect=-0.5) for seed in range(100, 120)]
    scans[0] = np.where(get_medial_wall(), np.nan, scans[0])
    scans[1] *= 0.8  # global atrophy
    assert not any(find_rejections(thickness_contract, tmp_path, file_format, scans))


def test_unlike_maps_are_withheld(thickness_contract, tmp_path):
    sound = make_thickness(100)
    cases = {
        "smoother": smooth(sound, 3),
        "another scale": sound / 2,
        "correlation": (5 - sound) * ~get_medial_wall(),
    }
    reasons = find_rejections(thickness_contract, tmp_path, "mgh", [*cases.values(), sound])
    assert [word in reason for word, reason in zip(cases, reasons, strict=False)] == [True] * 3
    assert not reasons[-1]


def test_demeaned_series_with_other_smoothing_or_a_mean_are_withheld(tmp_path):
    cohort = make_surface_cohort(tmp_path, "mgh", [make_demeaned_series(n) for n in range(12)])
    sound = [make_demeaned_series(seed) for seed in range(100, 106)]
    scans = [smooth(sound[0], 3), make_series(20, 99), *sound[1:]]
    reasons = find_rejections(fit_contract(tmp_path, cohort), tmp_path / "new", "mgh", scans)
    assert "smoother" in reasons[0]
    assert "not demeaned" in reasons[1]
    assert not any(reasons[2:])


def test_a_series_that_lacks_many_parcels_is_withheld(tmp_path):
    cohort = make_surface_cohort(tmp_path, "ptseries", [make_series(20, n) for n in range(12)])
    scans = [make_series(20, 100), make_series(20, 101)]
    scans[0][:, VERTEX_COUNT:] = 0
    reasons = find_rejections(fit_contract(tmp_path, cohort), tmp_path / "new", "ptseries", scans)
    assert reasons == ["has no data in 50% of the training scans' parcels", ""]


def test_other_spaces_are_refused_as_cohorts_and_as_stores(thickness_contract, tmp_path):
    finer = make_surface_cohort(tmp_path / "finer", "mgh", [make_thickness(vertex_count=2562)])
    parcels = make_surface_cohort(tmp_path / "parcels", "pscalar", [make_thickness()])
    volumes = make_cohort(tmp_path / "volumes", [make_brain(seed=seed) for seed in range(3)])
    volume_contract = fit_contract(tmp_path / "volumes", volumes)
    for contract, cohort, message in [
        (thickness_contract, finer, "2,562 vertices"),
        (thickness_contract, parcels, "24 parcels"),
        (thickness_contract, volumes, "volume|voxels"),
        (volume_contract, finer, "surface|vertices"),
    ]:
        for data in (cohort, gv.prepare(cohort, cohort.root.parent / "store")):
            with pytest.raises(CohortError, match=f"model's.*({message})|({message}).*model's"):
                validate_inputs(contract, data, tmp_path / "new")
