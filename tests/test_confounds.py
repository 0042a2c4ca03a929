"""False-positive control for acquisition differences, confounds, relatives, visits and classes."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.signal import detrend, lfilter
from scipy.stats import ttest_ind, zscore
from sklearn.metrics import recall_score

import gpuvae as gv
from gpuvae.config.recipe import ProbeSettings
from gpuvae.errors import CohortError, ScanError
from gpuvae.feature_extractors.base import ViewLatents
from gpuvae.feature_extractors.tangent import (
    TangentExtractor,
    compute_segment_tangent_features,
    compute_tangent_features,
)
from tests.support import (
    MINIMAL_SETTINGS,
    get_primary_row,
    make_brain,
    make_cohort,
    prepare_store,
    save_scan,
)

SETTINGS = MINIMAL_SETTINGS | {"model.latent_dim": "auto", "baselines.models": "chance,confounds"}
BRAIN_MASK = make_brain() > 0
SPOT = np.zeros(BRAIN_MASK.shape)
SPOT[3:6, 4:7, 3:6] = 1


def run_study(directory, cohort, targets, **settings):
    """Run `cohort` into `directory/run`. In `settings`, `__` stands for the dot in a key."""
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return gv.run(cohort, directory / "run", targets, settings=SETTINGS | settings, device="cpu")


def get_first_verdict(run):
    return run.table("verdicts").iloc[0]


def load_brain_map(run, name):
    return nib.load(run.path / "maps" / f"{name}.nii.gz").get_fdata()


@pytest.mark.parametrize(("size", "reduction_factor"), [(6, 2), (40, 8)])
def test_segmenting_reduces_the_effect_of_scan_length_on_features(size, reduction_factor):
    rng, lengths = np.random.default_rng(0), np.repeat([30, 95], 150)
    series = [
        lfilter([1], [1, -0.6], rng.normal(size=(n + 20, size)), axis=0)[20:] for n in lengths
    ]
    rows = np.vstack([zscore(detrend(scan_series, axis=0)) for scan_series in series])
    view_latents = ViewLatents(rows, np.c_[lengths.cumsum() - lengths, lengths])
    diagonal = np.equal(*np.tril_indices(size))

    def compute_length_t_statistic(frames):
        features = TangentExtractor.fit(view_latents, ProbeSettings(segment_frames=frames))(
            view_latents
        )[""]
        return abs(ttest_ind(*np.split(features[:, diagonal].sum(axis=1), 2)).statistic)

    assert compute_length_t_statistic("auto") < compute_length_t_statistic(0) / reduction_factor


@pytest.mark.parametrize("frames", [9, 50])
def test_single_segment_equals_unsegmented_tangent_features(frames):
    rows = detrend(np.random.default_rng(0).normal(size=(frames, 20)), axis=0)
    spans, whitening = np.array([[0, frames]]), np.eye(20)
    actual = compute_segment_tangent_features(
        rows, spans, whitening, frames, total_variance=np.square(rows).sum() / frames
    )
    np.testing.assert_allclose(actual, compute_tangent_features(rows, spans, whitening), atol=1e-8)


@pytest.mark.parametrize(
    "truncate", [lambda s: s[:, :-3], lambda s: s * (np.arange(12) < 9)[:, None]]
)
def test_missing_slices_are_removed_from_the_mask(tmp_path, truncate):
    for n in range(5):
        save_scan(
            tmp_path / f"sub-{n}_T1w.nii",
            make_brain(seed=n) if n else truncate(make_brain()).astype("f4"),
        )
    store = prepare_store(tmp_path, tmp_path / "store")
    np.testing.assert_array_equal(store.space.mask, BRAIN_MASK & (np.arange(12) < 9)[:, None])
    assert store.scans[0].coverage < store.scans[1].coverage == 1
    save_scan(tmp_path / "sub-0_T1w.nii", make_brain()[:, :-5])
    with pytest.raises(ScanError, match=r"sub-0.*lacks \d+% of the brain"):
        prepare_store(tmp_path, tmp_path / "store")


def test_check_detects_confounds_and_reports_confound_only_scores(tmp_path):
    for n in range(30):
        save_scan(tmp_path / f"sub-{n}_bold.nii", make_brain(frames=5 + n % 3), tr=2 + n % 2)
    table = pd.DataFrame({"participant_id": range(30), "Manufacturer": ["GE", "GE", "Canon"] * 10})
    table = table.assign(dx=["a", "b"] * 15, iq=np.random.default_rng(0).normal(100, 9, 30))
    details = gv.check(gv.read_cohort(tmp_path, table), ["dx", "iq"]).details
    assert details["confounds"] == "Manufacturer, frames, TR"
    assert details["dx by confounds alone"].startswith("AUC 1, where chance is 0.5; it can hardly")
    assert "hardly" not in details["iq by confounds alone"]
    without_tr = gv.check(gv.read_cohort(tmp_path, table), settings={"probe.not_confounds": "tr"})
    assert without_tr.details["confounds"] == "Manufacturer, frames"


@pytest.mark.draws
def test_target_collinear_with_a_confound_is_inseparable(tmp_path):
    is_patient = np.arange(24) % 2
    scans = [make_brain(seed=n) + 300 * SPOT * is_patient[n] for n in range(24)]
    run = run_study(
        tmp_path, make_cohort(tmp_path, scans, dx=is_patient, coil=8 + 24 * is_patient), "dx"
    )
    assert get_primary_row(run.scores, "dx", "auc")["value"] > 0.9
    assert (get_first_verdict(run)["verdict"], get_first_verdict(run)["p_value"]) == (
        "inseparable",
        1,
    )
    assert not load_brain_map(run, "dx_mean_significant").any()
    assert "cannot be separated from coil" in gv.report(run).read_text()


def test_nonlinear_motion_effect_is_reported_as_confounded(tmp_path):
    rng = np.random.default_rng(0)
    motion = np.exp(rng.normal(-2, 0.6, 70)).round(4)
    ages = 40 - 9 * np.log(motion) + rng.normal(0, 4, 70)
    scans = [make_brain(seed=n) + 60 * SPOT * np.log(motion[n]) for n in range(70)]
    run = run_study(tmp_path, make_cohort(tmp_path, scans, age=ages, mean_fd=motion), "age")
    assert get_primary_row(run.scores, "age", "r")["value"] > 0.6
    assert get_first_verdict(run)["verdict"] == "confounded"
    assert not load_brain_map(run, "age_mean_significant").any()


@pytest.mark.parametrize(("positive", "sign"), [([], 1), (["Healthy"], -1)])
def test_site_adjusted_scores_and_maps_follow_the_positive_class(tmp_path, positive, sign):
    site, is_patient = np.arange(48) >= 24, np.r_[np.arange(24) < 6, np.arange(24) < 18]
    scans = [make_brain(seed=n) + SPOT * (90 * is_patient[n] - 400 * site[n]) for n in range(48)]
    cohort = make_cohort(tmp_path, scans, dx=np.where(is_patient, "AD", "Healthy"), centre=site)
    run = run_study(tmp_path, cohort, "dx", train__max_steps=60, probe__positive=positive)
    assert run.get_target("dx").classes[::sign] == ("Healthy", "AD")
    assert get_first_verdict(run)["verdict"] == "predicted"
    assert (sign * load_brain_map(run, "dx_mean_significant")[SPOT > 0] > 0).mean() > 0.8
    rows = run.table("predictions").query("model == 'vae' and probe == 'ridge'")
    is_positive, is_predicted_positive = (
        rows["observed"] == run.get_target("dx").classes[1],
        rows["predicted"].astype(float) > 0,
    )
    for metric, label in (("sensitivity", True), ("specificity", False)):
        expected = recall_score(is_positive, is_predicted_positive, pos_label=label)
        assert get_primary_row(run.scores, "dx", metric)["value"] == pytest.approx(expected)


def test_family_column_keeps_relatives_in_one_fold(tmp_path):
    scans = [make_brain(seed=n) for n in range(24)]
    cohort = make_cohort(tmp_path, scans, iq=np.arange(24) + 90, FamID=np.arange(24) // 3)
    for fold in run_study(tmp_path, cohort, "iq").folds:
        assert set(np.bincount([int(participant_id[4:]) // 3 for participant_id in fold.test])) <= {
            0,
            3,
        }


def test_time_varying_labels_are_predicted_per_visit(tmp_path):
    rows = []
    for participant_index in range(16):
        for visit, state in (("a", "pre"), ("b", "post")):
            noise = np.random.default_rng([participant_index, ord(visit)]).normal(
                0, 10, BRAIN_MASK.shape
            )
            scan = (
                make_brain(seed=participant_index)
                + BRAIN_MASK * noise
                + 150 * SPOT * (state == "post")
            )
            save_scan(tmp_path / f"scans/sub-{participant_index}_ses-{visit}_T1w.nii", scan)
            rows.append(
                {
                    "id": participant_index,
                    "session": visit,
                    "state": state,
                    "hand": participant_index % 2,
                }
            )
    run = run_study(
        tmp_path, gv.read_cohort(tmp_path / "scans", pd.DataFrame(rows)), ["state", "hand"]
    )
    table = run.table("predictions").query("model == 'vae' and probe == 'ridge'")
    by_visit = table.query("target == 'state'")
    assert by_visit.groupby("session")["observed"].agg(set).tolist() == [{"pre"}, {"post"}]
    assert (len(by_visit), len(table)) == (32, 48)
    assert (table.groupby("participant_id")["fold"].nunique() == 1).all()
    assert set(run.scores["n"]) == {16}
    assert (get_first_verdict(run)["p_value"], get_first_verdict(run)["p_corrected"]) == (
        0.01,
        0.02,
    )
    assert load_brain_map(run, "state_mean_unthresholded")[SPOT > 0].mean() > 0
    predictions = gv.predict(run, gv.read_cohort(tmp_path / "scans")).query("target == 'state'")
    assert len(predictions) == 32


def test_the_svm_has_a_p_value_and_a_fitted_threshold(tmp_path):
    is_patient = np.arange(40) % 4 == 0
    scans = [make_brain(seed=n) + 40 * SPOT * is_patient[n] for n in range(40)]
    settings = {"probe__probes": "msvm", "split__stratify": "dx"}
    run = run_study(tmp_path, make_cohort(tmp_path, scans, dx=is_patient), "dx", **settings)
    assert get_first_verdict(run)["verdict"] == "predicted"
    scores = run.table("predictions").query("probe == 'msvm'").astype({"predicted": float})
    assert (scores.groupby("fold")["predicted"].min() < 0).all()
    assert (scores.groupby("fold")["predicted"].max() > 0).all()


@pytest.mark.parametrize(
    ("labels", "message"), [("aabb", "Each site has only one class"), ("abbb", "have no 'a'")]
)
def test_unscorable_site_split_is_rejected_before_training(tmp_path, labels, message):
    cohort = make_cohort(tmp_path, [make_brain()] * 20, site=list("PQRS") * 5, dx=list(labels) * 5)
    with pytest.raises(CohortError, match=message):
        run_study(tmp_path, cohort, "dx", split__leave_site_out=True)
    assert not (tmp_path / "run").exists()
