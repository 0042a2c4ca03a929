"""Matching of files to participant ids, modality detection and participant selection."""

import re
import shutil

import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.cohort.id_matching import match_ids
from gpuvae.errors import CohortError
from tests.support import make_brain, prepare_store, save_scan

PARTICIPANT_NUMBERS = range(1, 26)


def make_named_cohort(directory, names, ids=PARTICIPANT_NUMBERS, frame_count=0, **selection):
    """Save a scan for each name template and id. Return the cohort and each path's id."""
    expected_ids = {
        save_scan(directory / name.format(n), make_brain((4, 4, 4), frame_count)): str(n)
        for n in ids
        for name in names
    }
    return gv.read_cohort(
        directory, pd.DataFrame({"participant_id": ids}), **selection
    ), expected_ids


def get_ids_by_path(cohort):
    return {scan.path: scan.person for scan in cohort.scans}


@pytest.mark.parametrize(
    "names",
    [
        ["s8mwc2{0}.nii"],
        ["mri/mwp1{0}_T1.nii"],
        ["mri/s6mwp1sub-{0:02d}_T1w.nii"],
        ["{0:03d}/stats/con_0003.nii"],
        ["s{0:02d}.feat/stats/cope2.nii.gz"],
        ["p{0}_struc_GM_to_template_GM_mod.nii.gz"],
        ["s{0}/pb04.s{0}.r01.scale.nii", "s{0}/pb04.s{0}.r02.scale.nii"],
        ["Results/ReHo_FunImgARW/zReHoMap_Sub_{0:03d}.nii"],
        ["FunImgARW/Sub_{0:03d}/wra.nii", "S2_FunImgARW/Sub_{0:03d}/wra.nii"],
        ["pipeline_a/{0:07d}_session_1/alff_2mm.nii", "pipeline_a/{0:07d}_session_2/alff_2mm.nii"],
        ["sub-{0}/ses-1/func/sub-{0}_ses-1_task-rest_reg-36Parameter_desc-preproc_bold.nii.gz"],
        ["sub-{0}/func/sub-{0}_task-rest_run-2_space-MNI_stat-reho_boldmap.nii.gz"],
        ["sub-{0}/func/task-nback/sub-{0}_task-nback_feature-a_stat-z_statmap.nii.gz"],
        ["study_{0}_rest_1.nii"],
        ["visit1/{0}.nii", "visit2/{0}.nii"],
    ],
    ids=lambda names: names[0],
)
def test_ids_are_matched_in_paths_from_common_tools(tmp_path, names):
    cohort, expected_ids = make_named_cohort(tmp_path, names)
    assert get_ids_by_path(cohort) == expected_ids
    assert f"{cohort.scans[0].path.name.partition('.nii')[0]} is 1" in repr(gv.check(cohort))


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["c1{0}.nii"], "c1{id}.nii"),
        (["fwhm8{0}.nii"], "fwhm8{id}.nii"),
        (["{0}_1.nii", "{0}_2.nii"], "{id}_{session}.nii"),
        (["{0}/scan1.nii", "{0}/scan2.nii"], "{id}/scan{run}.nii"),
    ],
)
def test_ambiguous_path_requires_a_pattern(tmp_path, names, pattern):
    with pytest.raises(CohortError, match=r"(more than one way|No scan matches).*--pattern"):
        make_named_cohort(tmp_path, names)
    cohort, expected_ids = make_named_cohort(tmp_path, names, pattern=pattern)
    assert get_ids_by_path(cohort) == expected_ids


def test_volume_number_is_not_matched_as_an_id(tmp_path):
    with pytest.raises(CohortError, match="No scan matches"):
        make_named_cohort(tmp_path, ["vol{0:04d}.nii"])


@pytest.mark.parametrize(
    "names",
    [
        ["wp1{0}.nii", "wp2{0}.nii", "wm{0}.nii"],
        ["{0}/zstat1.nii.gz", "{0}/zstat2.nii.gz"],
        ["fa/{0}.nii", "md/{0}.nii"],
        ["sub-{0}_run-1_dir-AP_bold.nii", "sub-{0}_run-1_dir-PA_bold.nii"],
        ["sub-{0}_label-GM_bold.nii", "sub-{0}_bold.nii", "ssub-{0}_bold.nii"],
    ],
    ids=lambda names: names[0],
)
def test_multiple_modalities_error_lists_a_pattern_for_each(tmp_path, names):
    with pytest.raises(CohortError, match=f"of {len(names)} modalities") as error:
        make_named_cohort(tmp_path, names, range(31, 35))
    selected_paths = []
    for pattern in re.findall(r"^  '(.*)' \(4\)$", str(error.value), re.MULTILINE):
        cohort, expected_ids = make_named_cohort(tmp_path, names, range(31, 35), pattern=pattern)
        assert get_ids_by_path(cohort).items() <= expected_ids.items()
        selected_paths += get_ids_by_path(cohort)
    assert sorted(selected_paths) == sorted(expected_ids)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["HC_07.nii", "SZ_07.nii"], "2 modalities"),
        (["07.nii", "7.nii"], "More than one name"),
        (["x/sub-07/sub-07_T2w.nii", "y/sub-07/sub-07_T2w.nii"], "more than one directory"),
        (["sub-07/sub-08_T2w.nii"], "more than one way"),
        (["swr07.nii", "wr08.nii"], "No participant has two"),
        ([f"07/f_{n:03d}.nii" for n in range(20, 28)], "one 4D file"),
    ],
)
def test_distinct_participants_and_modalities_are_never_merged(tmp_path, names, message):
    with pytest.raises(CohortError, match=message):
        make_named_cohort(tmp_path, names, [7, 8])


@pytest.mark.parametrize(
    "names", [["mwp1ann", "mwp2ann"], ["ann/reho", "ann/alff", "bo/reho", "bo/alff"]]
)
def test_multiple_modalities_are_detected_without_a_table(tmp_path, names):
    for name in names:
        save_scan(tmp_path / f"{name}.nii", make_brain())
    with pytest.raises(CohortError, match="2 modalities"):
        gv.read_cohort(tmp_path)


def test_directories_sites_and_dates_may_differ_between_participants(tmp_path):
    names = {"old/Oslo_41_20190305.nii": "41", "new/Bergen_52_20211130.nii": "52"}
    expected_ids = {
        save_scan(tmp_path / name, make_brain()): participant_id
        for name, participant_id in names.items()
    }
    table = pd.DataFrame({"subject": [41, 52], "site": ["Oslo", "Bergen"]})
    assert get_ids_by_path(gv.read_cohort(tmp_path, table)) == expected_ids


@pytest.mark.parametrize("selection", [{"pattern": "*WM_probseg*"}, {"suffix": "probseg"}])
def test_tissue_maps_are_selectable_by_pattern_or_suffix(tmp_path, selection):
    names = ["sub-{0}_desc-preproc_T1w.nii", "sub-{0}_label-WM_probseg.nii"]
    cohort, _ = make_named_cohort(tmp_path, names, [1, 2], **selection)
    assert [scan.path.name for scan in cohort.scans] == [names[1].format(n) for n in (1, 2)]


def test_concatenated_and_copied_runs_are_excluded(tmp_path):
    for seed, (run, frame_count) in enumerate(
        {"_run-1": 6, "_run-2": 7, "_run-3": 4, "": 17}.items()
    ):
        save_scan(
            tmp_path / f"sub-x_task-a{run}_bold.nii", make_brain(frames=frame_count, seed=seed)
        )
    shutil.copy(tmp_path / "sub-x_task-a_run-1_bold.nii", tmp_path / "sub-x_ses-2_task-a_bold.nii")
    assert sorted(scan.frames for scan in prepare_store(tmp_path, tmp_path / "store").scans) == [
        4,
        6,
        7,
    ]


TABLE = pd.DataFrame(
    {
        "participant_id": [f"sub-0{n}" for n in range(1, 7)],
        "group": ["control", "Control", "patient", None, "patient", "control"],
        "Age at scan": ["21", "89+", "45,5", "30", None, "64"],
        "sex": ["M", "Male", "F", "female", "m", "F"],
        "severity": [None, None, 3, 9, 8, None],
    }
)


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for participant_id in TABLE["participant_id"]:
        save_scan(directory / f"{participant_id}_T1w.nii", make_brain())
    return directory


def get_participant_numbers(cohort):
    return [int(scan.person[4:]) for scan in cohort.scans]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("group == 'control'", [1, 2, 6]),
        ("group != 'control'", [3, 5]),
        ("not group in ['patient']", [1, 2, 6]),
        ("30 <= `Age at scan` < 65 and sex == 'F'", [3, 4, 6]),
        ("(age_at_scan > 80) | (severity > 5)", [2, 4, 5]),
        ("sex == 'Male' and participant_id not in ['sub-01', 5]", [2]),
    ],
)
def test_where_selects_matching_participants(scan_directory, where, expected):
    assert get_participant_numbers(gv.read_cohort(scan_directory, TABLE, where=where)) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("group.to_csv('written') == 1", "only columns"),
        ("open('written', 'w')", "not a comparison"),
        ("severity > 9 ** 9 ** 9", "only columns"),
        ("group = 'control'", "invalid syntax"),
        ("group != 'contrl'", "Found: control, patient"),
        ("grup == 'control'", "Did you mean 'group'"),
        ("group == control", "If it is a value, write 'control'"),
        ("zzz == 1", r"table\. Columns"),
        ("severity > 100", "No participant"),
    ],
)
def test_invalid_where_is_rejected_without_executing_code(
    scan_directory, tmp_path, monkeypatch, where, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CohortError, match=message):
        gv.read_cohort(scan_directory, TABLE, where=where)
    assert not list(tmp_path.iterdir())


def test_exclude_accepts_a_file_or_a_list(scan_directory, tmp_path):
    (tmp_path / "out.txt").write_text("sub-02\r\n5\r\n")
    for source in (tmp_path / "out.txt", [2, "sub-05"]):
        cohort = gv.read_cohort(scan_directory, TABLE, exclude=source)
        assert get_participant_numbers(cohort) == [1, 3, 4, 6]
        assert [exclusion.message for exclusion in cohort.exclusions] == ["excluded by id"] * 2
    with pytest.raises(CohortError, match="No id that is to be excluded"):
        gv.read_cohort(scan_directory, TABLE, exclude=["sub-99"])


def test_where_rejects_a_suspected_missing_code_unless_compared_explicitly(scan_directory):
    table = TABLE.assign(dose=[10, 20, 30, 40, 50, 999][: len(TABLE)])
    for where in ("dose > 35", "35 < dose <= 999", "dose > 35 and severity != 999"):
        with pytest.raises(CohortError, match=r"holds 999.*or dose == 999"):
            gv.read_cohort(scan_directory, table, where=where)
    assert len(gv.read_cohort(scan_directory, table, where="dose > 35 or dose == 999").scans) == 3
    assert (
        len(gv.read_cohort(scan_directory, table, where="dose > 35 and `dose` != 999").scans) == 2
    )


def test_plus_sign_is_part_of_a_bids_label(tmp_path):
    cohort, _ = make_named_cohort(
        tmp_path, ["sub-{0}_ses-a+b_T1w.nii", "sub-{0}_ses-a+c_T1w.nii"], [1]
    )
    assert [scan.session for scan in cohort.scans] == ["a+b", "a+c"]
    save_scan(tmp_path / "sub-1+x_ses-a+b_T1w.nii", make_brain())
    assert get_ids_by_path(
        gv.read_cohort(tmp_path, pd.DataFrame({"participant_id": [1]}))
    ) == get_ids_by_path(cohort)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{0}/rest_{1}/rest_{1}_clean.nii", "rest_{run}/rest_{run}_clean.nii"),
        ("{0}/{1}/{0}_{1}.nii", "{id}/{session}/{id}_{session}.nii"),
        ("{0}/{1}/{0}_{1}_run-1.nii", "{id}/{session}/{id}_{session}.nii"),
    ],
)
def test_a_pattern_field_may_occur_several_times(tmp_path, name, pattern):
    names = [name.replace("{1}", label) for label in ("A_LR", "A_RL")]
    cohort, expected = make_named_cohort(tmp_path, names, [31, 32], pattern=pattern)
    assert get_ids_by_path(cohort) == expected


@pytest.mark.parametrize(
    ("ids", "labels"),
    [
        (["NDAR_INVAB12CD34", "NDAR_INV0EF56GH7"], ["sub-NDARINVAB12CD34", "sub-NDARINV0EF56GH7"]),
        (["NDARINVAB12", "NDARINVCD34"], ["NDAR_INVAB12", "NDAR_INVCD34"]),
        (["002_S_0295", "011_S_0002"], ["sub-002S0295", "sub-011S0002"]),
        (["002_S_0295", "011_S_0002"], ["sub-ADNI002S0295", "sub-ADNI011S0002"]),
        (["01-002", "02-001"], ["sub-01002", "sub-02001"]),
    ],
)
def test_ids_match_labels_without_their_punctuation(tmp_path, ids, labels):
    paths = [save_scan(tmp_path / f"{label}_T1w.nii", make_brain()) for label in labels]
    cohort = gv.read_cohort(tmp_path, pd.DataFrame({"src_subject_id": ids}))
    assert get_ids_by_path(cohort) == dict(zip(paths, ids, strict=True))


def test_punctuation_is_not_ignored_where_it_distinguishes_ids():
    assert match_ids(["12_3", "sub-ABC", "sub-456"], ["123", "A_BC", "AB_C", "4_56", "45_6"]) == {}


def test_visit_table_is_joined_on_the_unambiguous_id_column(tmp_path):
    ids = ["002_S_0295", "011_S_0002"]
    table = pd.DataFrame({"RID": [295, 2], "PTID": ids}).merge(
        pd.DataFrame({"visit": ["bl", "m06"]}), how="cross"
    )
    paths = [save_scan(tmp_path / f"{label}_ses-bl.nii", make_brain()) for label in ids]
    assert get_ids_by_path(gv.read_cohort(tmp_path, table)) == dict(zip(paths, ids, strict=True))
