"""The study design: column roles, groups, confounds, visits and sessions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import gpuvae as gv
from gpuvae.cohort.design import StudyDesign, build_scan_table
from gpuvae.cohort.roles import Role
from gpuvae.cohort.table_reader import read_text_table
from gpuvae.cohort.variables import Variable, read_target
from gpuvae.errors import CohortError, RecipeError
from gpuvae.evaluation.age_gap import compare_age_gaps
from gpuvae.evaluation.confounds import build_confound_matrix as build_design_matrix
from gpuvae.evaluation.study import Study
from gpuvae.evaluation.unused_columns import find_predictive_columns
from gpuvae.io.migration import upgrade_format_2
from gpuvae.store.metadata import SavedScanMetadata, ScanMetadata
from tests.support import SHARED, make_brain, make_cohort, needs_shared, save_scan

PARTICIPANT_COUNT = 60
IDS = [f"p{index:02d}" for index in range(PARTICIPANT_COUNT)]
RNG = np.random.default_rng(0)
AGES = RNG.uniform(20, 80, PARTICIPANT_COUNT).round(1)
CODES = RNG.integers(2, size=PARTICIPANT_COUNT)
TRIPLE_INDICES = np.arange(PARTICIPANT_COUNT) // 3
UNEVEN_GROUPS = np.sort(RNG.integers(30, size=PARTICIPANT_COUNT))


def build_design(columns, settings=(), **measurements):
    table = pd.DataFrame({"participant_id": IDS} | columns).astype("string")
    scans = build_scan_table({"person": name, "visit": 0} for name in IDS).assign(**measurements)
    return StudyDesign(table, scans, gv.load_recipe(settings=settings))


def list_confounds(design, target):
    return [confound.name for confound in design.get_confounds(target)]


@pytest.mark.parametrize(
    ("role", "values", "headers"),
    [
        (Role.AGE, AGES, "interview_age, AGE_AT_SCAN, Age_in_Yrs, AgeMonths, Alter, 21003-2.0"),
        (Role.AGE, AGES, "f.21003.2.0, p21003_i2, Current Age, year_of_birth"),
        (Role.SEX, CODES, "PTGENDER, Gender, demo_sex_v2, is_male, 31-0.0, p31"),
        (Role.SEX, np.where(CODES, "M", "F"), "column 3"),
        (Role.SITE, CODES, "site_id_l, SITE, ScanSite, recruiting_centre, 54-2.0, InstitutionName"),
        (Role.EQUIPMENT, CODES, "mri_info_deviceserialnumber, FLDSTRENG, ScannerSerialNumber"),
        (Role.EQUIPMENT, np.where(CODES, "Prisma_fit", "TrioTim"), "model"),
        (Role.MOTION, AGES / 100, "func_mean_fd, rsfmri_meanmotion, Movement_RelativeRMS_mean"),
        (Role.HEAD_SIZE, AGES * 20, "eTIV, ICV, FS_IntraCranial_Vol, smri_vol_scs_intracranialv"),
        (Role.HEAD_SIZE, AGES * 20, "EstimatedTotalIntraCranialVol, 25000-2.0"),
        (Role.SESSION, CODES, "eventname, VISCODE, session_id, Visit"),
        (Role.ID, np.arange(PARTICIPANT_COUNT), "Image Data ID"),
        (Role.NONE, AGES, "age_at_onset, mother_age, brain_age_gap, stage, image, center_x"),
        (Role.NONE, CODES, "lesion_site, sex_of_partner, event, composite, Subject Type, group_id"),
        (Role.NONE, np.where(CODES, AGES, np.nan), "age_first_episode"),
    ],
)
def test_roles_are_inferred_from_headers_and_values(role, values, headers):
    roles = build_design(dict.fromkeys(headers.split(", "), values)).roles
    assert roles == {"participant_id": Role.ID} | dict.fromkeys(headers.split(", "), role)


@needs_shared
def test_abide_table_has_its_published_roles_and_no_groups():
    table = read_text_table(SHARED / "data/tables/abide1_Phenotypic_V1_0b_preprocessed1.csv")
    table.insert(0, "participant_id", table.pop("SUB_ID"))
    table = table[table["FILE_ID"] != "no_filename"]
    scans = build_scan_table({"person": name} for name in table["participant_id"])
    design = StudyDesign(table, scans, gv.load_recipe())
    assert list_confounds(design, "DX_GROUP") == ["SITE_ID", "func_mean_fd", "AGE_AT_SCAN", "SEX"]
    assert design.group_columns == []


@pytest.mark.parametrize(
    ("header", "values", "expected_groups"),
    [
        ("Subject", np.arange(PARTICIPANT_COUNT) // 15, np.arange(PARTICIPANT_COUNT) // 15),
        ("RID", UNEVEN_GROUPS, UNEVEN_GROUPS),
        (
            "Mother_ID",
            np.where(TRIPLE_INDICES < 10, TRIPLE_INDICES + 1, 0),
            np.r_[TRIPLE_INDICES[:30], 30:60],
        ),
        ("proband", [f"NDAR_INV{code}X" for code in UNEVEN_GROUPS], UNEVEN_GROUPS),
        ("nummer", 100_003 + 7 * UNEVEN_GROUPS**2, UNEVEN_GROUPS),
        ("case", TRIPLE_INDICES, TRIPLE_INDICES),
        ("iq", RNG.integers(85, 115, PARTICIPANT_COUNT), np.arange(PARTICIPANT_COUNT)),
        ("hippocampus", RNG.integers(3000, 3060, PARTICIPANT_COUNT), np.arange(PARTICIPANT_COUNT)),
        (
            "scanned",
            [f"2020-03-{code + 1:02d}" for code in UNEVEN_GROUPS],
            np.arange(PARTICIPANT_COUNT),
        ),
        ("family", np.where(CODES, "yes", "no"), np.arange(PARTICIPANT_COUNT)),
    ],
)
def test_only_id_like_columns_that_repeat_form_groups(header, values, expected_groups):
    actual = list(build_design({header: values}).group_ids.values())
    np.testing.assert_array_equal(
        pd.factorize(np.array(actual))[0], pd.factorize(expected_groups)[0]
    )


def test_crossed_factors_do_not_merge_groups_and_group_none_disables_inference():
    columns = {"block_id": TRIPLE_INDICES, "slot_id": np.arange(PARTICIPANT_COUNT) % 20}
    assert build_design(columns).group_columns == ["block_id"]
    design = build_design(columns, {"split.group": "none"}, duplicate_set=TRIPLE_INDICES)
    assert len(set(design.group_ids.values())) == PARTICIPANT_COUNT


def test_default_confounds_exclude_the_target_and_its_equivalent_columns():
    columns = {
        "age": AGES,
        "age_months": AGES * 12,
        "birth_age": AGES / 10 + RNG.uniform(25, 40, PARTICIPANT_COUNT),
        "sex": CODES,
        "TIV": RNG.normal(1500, 100, PARTICIPANT_COUNT),
        "site": TRIPLE_INDICES % 2,
        "scanner": TRIPLE_INDICES % 3,
        "dx": UNEVEN_GROUPS % 2,
    }
    design = build_design(columns, smoothness=RNG.normal(size=PARTICIPANT_COUNT))
    all_confounds = ["site", "scanner", "age", "sex", "TIV", "smoothness"]
    assert list_confounds(design, "dx") == list_confounds(design, "birth_age") == all_confounds
    for target in ("age", "age_months"):
        assert list_confounds(design, target) == [name for name in all_confounds if name != "age"]


def test_not_confounds_accepts_names_and_roles_and_rejects_unknown_names():
    columns = {"interview_age": AGES, "PTGENDER": CODES, "eTIV": AGES[::-1] * 20}
    excluded = "age,etiv,smoothness,lesion_volume"
    design = build_design(columns, {"probe.not_confounds": excluded}, smoothness=AGES)
    assert list_confounds(design, "") == ["PTGENDER"]
    with pytest.raises(RecipeError, match="names smothness"):
        build_design(columns, {"probe.not_confounds": "smothness"}).get_confounds()


def test_unparsable_default_confound_error_names_the_option():
    with pytest.raises(CohortError, match=r"'4O'.*probe.not_confounds=age"):
        build_design({"age": [*AGES[1:], "4O"]}).get_confounds()


@pytest.mark.parametrize(
    "columns",
    [
        [np.r_[0.9996, np.ones(PARTICIPANT_COUNT - 2), 0.9908]],
        [np.r_[1 - np.arange(8) / 1e5, np.ones(PARTICIPANT_COUNT - 9), 0.5]],
        [AGES, np.r_[AGES[:-1] + RNG.normal(0, 1e-3, PARTICIPANT_COUNT - 1), 50]],
    ],
)
def test_nearly_constant_or_collinear_confounds_are_not_extrapolated(columns):
    confounds = [Variable("x", tuple(IDS), values, (), 0) for values in columns]
    matrix = build_design_matrix(confounds, IDS, np.arange(PARTICIPANT_COUNT - 1))
    noise = np.random.default_rng(1).normal(size=(PARTICIPANT_COUNT - 1, 500))
    assert (matrix[-1] @ np.linalg.lstsq(matrix[:-1], noise)[0]).std() < 2.2


def test_predictive_unused_columns_are_detected_among_noise():
    rng = np.random.default_rng(1)
    columns = {f"noise {index}": rng.normal(size=PARTICIPANT_COUNT) for index in range(30)}
    columns |= {"dx": CODES, "ward": np.where(CODES ^ (TRIPLE_INDICES == 0), "north", "south")}
    columns |= {"dose": rng.normal(2 * CODES), "site": CODES ^ (TRIPLE_INDICES < 2), "row": IDS}
    study = Study.from_design(build_design(columns, {"probe.targets": "dx"}))
    assert list(find_predictive_columns(study, study.targets[0])) == ["ward", "dose"]


def test_check_prints_roles_groups_and_predictive_unused_columns(tmp_path):
    columns = {
        "Subject": TRIPLE_INDICES,
        "interview_age": AGES,
        "dx": TRIPLE_INDICES % 2,
        "ward": TRIPLE_INDICES % 2,
    }
    details = gv.check(
        make_cohort(tmp_path, [make_brain()] * PARTICIPANT_COUNT, **columns), "dx"
    ).details
    assert (
        details["roles"] == "id: participant_id; group: Subject; age: interview_age; none: dx, ward"
    )
    assert details["folds"] == "5, keeping those who share 'Subject' together"
    assert details["dx by unused columns"].startswith("ward (R\u00b2 1.00)")


def test_gap_comparison_treats_families_as_clusters_and_adjusts_for_scanners():
    rng = np.random.default_rng(0)
    is_prisma = (TRIPLE_INDICES % 2 == 1) ^ (TRIPLE_INDICES < 4)
    design = build_design(
        {"fam": TRIPLE_INDICES, "arm": TRIPLE_INDICES % 2, "site": "A", "scanner": is_prisma}
    )
    gaps = pd.DataFrame({"participant_id": IDS, "target": "age", "observed": AGES})

    def compute_p_value(effect):
        noise = rng.normal(0, 5, 20)[TRIPLE_INDICES] + rng.normal(size=PARTICIPANT_COUNT)
        values = noise + 10 * is_prisma + effect * (TRIPLE_INDICES % 2)
        return compare_age_gaps(gaps.assign(corrected_gap=values), design, "arm")["p_value"][0]

    assert sum(compute_p_value(0) <= 0.05 for _ in range(60)) <= binom.ppf(0.99, 60, 0.05)
    assert compute_p_value(20) < 0.01


def write_visits(directory, sessions, column, labels):
    rows = []
    for number in range(4):
        for index, (session, label) in enumerate(zip(sessions, labels, strict=True)):
            save_scan(
                directory / f"sub-{number}_ses-{session}_T1w.nii",
                make_brain(seed=2 * number + index),
            )
            rows.append({"id": number, column: label, "age": 20.5 + number + 10 * index})
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("sessions", "column", "labels"),
    [
        (
            ["baselineYear1Arm1", "2YearYArm1"],
            "eventname",
            ["baseline_year_1_arm_1", "2_year_y_arm_1"],
        ),
        (["M00", "M12"], "VISCODE", ["bl", "m12"]),
        (["01", "02"], "wave", ["1", "2"]),
        (["preOp", "postOp"], "when", ["pre-op", "post-op"]),
    ],
)
def test_selecting_one_visits_rows_selects_its_scans(tmp_path, sessions, column, labels):
    table = write_visits(tmp_path, sessions, column, labels)
    cohort = gv.read_cohort(tmp_path, table, where=f"{column} == '{labels[1]}'")
    assert [scan.path.name for scan in cohort.scans] == [
        f"sub-{number}_ses-{sessions[1]}_T1w.nii" for number in range(4)
    ]
    assert cohort.participants["age"].tolist() == [30.5, 31.5, 32.5, 33.5]


@pytest.mark.parametrize(
    ("column", "labels"), [("visit", ["first", "later"]), ("time", ["0", "1"])]
)
def test_selecting_rows_that_match_no_session_is_refused(tmp_path, column, labels):
    table = write_visits(tmp_path, ["1", "2"], column, labels)
    where = f"{column} == '{labels[0]}'"
    with pytest.raises(CohortError, match="--session"):
        gv.read_cohort(tmp_path, table, where=where)


def test_store_keeps_one_row_per_visit_and_preserves_arrows_in_labels(tmp_path):
    table = write_visits(tmp_path / "scans", ["1", "2"], "session", ["1", "2"])
    table["course"] = np.repeat(["MCI \u2192 AD", "MCI \u2260 AD"], 4)
    cohort = gv.read_cohort(tmp_path / "scans", table)
    assert cohort.visits["age"].tolist() == table["age"].tolist()
    scan_metadata = gv.prepare(cohort, tmp_path / "store").roster
    course, age = (
        read_target(scan_metadata.table, n, 2, scans=scan_metadata.scan_table)
        for n in ("course", "age")
    )
    assert (course.classes, course.by_visit) == (("MCI \u2192 AD", "MCI \u2260 AD"), False)
    assert (age.values.tolist(), age.by_visit) == (table["age"].tolist(), True)


def test_packed_table_of_format_2_is_read_as_rows(tmp_path):
    table = write_visits(tmp_path / "scans", ["1", "2"], "session", ["1", "2"])
    saved_metadata = (
        gv.prepare(gv.read_cohort(tmp_path / "scans", table), tmp_path / "store")
        .roster.to_saved()
        .model_dump()
    )
    del saved_metadata["visits"]
    cells = [[f"{n}", f"2{n}.5 \u2192 n/a", "F", "1 \u2260 2", None] for n in range(4)]
    saved_metadata["table"] = {
        "columns": ["participant_id", "age", "sex", "mood", "iq"],
        "data": cells,
    }
    upgrade_format_2(tmp_path, "store", {"roster": saved_metadata})
    scan_metadata = ScanMetadata.from_saved(SavedScanMetadata.model_validate(saved_metadata))
    age = read_target(scan_metadata.table, "age", 2, scans=scan_metadata.scan_table)
    assert (age.values.tolist(), age.by_visit, age.missing_count) == (
        [20.5, 21.5, 22.5, 23.5],
        True,
        4,
    )
    assert scan_metadata.table["sex"].tolist() == ["F"] * 8
    with pytest.raises(CohortError, match="'mood' has conflicting values"):
        read_target(scan_metadata.table, "mood", 2)
