"""Parsing of participants tables: file formats, ids, numbers, classes and sessions."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuvae as gv
from gpuvae import io
from gpuvae.cohort import table_reader as tables
from gpuvae.cohort.id_matching import match_ids, read_ids
from gpuvae.cohort.variables import read_target
from gpuvae.config.recipe import ProbeSettings
from gpuvae.errors import CohortError
from tests.support import SHARED, make_brain, needs_shared, save_scan, write_cohort

CLEAN_TABLE = """participant_id\tage\tsex
sub-01\t20.5\tF
sub-02\t31.25\tM
sub-03\t47.5\tF
sub-04\t55.5\tM
"""
SEMICOLON_TABLE = CLEAN_TABLE.replace("\t", ";").replace(".", ",")
TABLE_VARIANTS = {
    "comma": CLEAN_TABLE.replace("\t", ","),
    "comma and space": CLEAN_TABLE.replace("\t", ", "),
    "semicolon with decimal commas": SEMICOLON_TABLE,
    "tab with decimal commas": CLEAN_TABLE.replace(".", ","),
    "BOM": "\ufeff" + CLEAN_TABLE,
    "CRLF": CLEAN_TABLE.replace("\n", "\r\n"),
    "title": "Our study, 2026\n\n" + CLEAN_TABLE,
    "padded title": "Our study;;\n" + SEMICOLON_TABLE,
    "empty rows": CLEAN_TABLE.replace("\n", "\n\t\t\n\n"),
    "headers": CLEAN_TABLE.replace("participant_id\tage\tsex", " Participant ID \tAge\t SEX"),
    "other id name": CLEAN_TABLE.replace("participant_id", "Subject").replace("sub-0", ""),
    "unknown id name": CLEAN_TABLE.replace("participant_id", "Kennung"),
    "no id name": CLEAN_TABLE.replace("participant_id", ""),
    "reversed": "\n".join([CLEAN_TABLE.split("\n")[0], *CLEAN_TABLE.split("\n")[:0:-1]]),
    "repeated row": CLEAN_TABLE + "sub-04\t55.5\tM\n",
}


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("scans"), participant_count=4)[0].parent


def read_cohort_with_table(scan_directory, tmp_path, text, **selection):
    (tmp_path / "participants_file.csv").write_bytes(text.encode())
    return gv.read_cohort(scan_directory, tmp_path / "participants_file.csv", **selection)


def get_values_by_scan(cohort, name):
    target = read_target(cohort.table, name, folds=2)
    return target.decode_values(target.get_values([scan.person for scan in cohort.scans]))


def make_target(cells, name="x", **settings):
    table = pd.DataFrame({"participant_id": [f"p{i}" for i in range(len(cells))], name: cells})
    return read_target(tables.to_text_table(table), name, 2, ProbeSettings(**settings))


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_format_variants_give_the_same_values(scan_directory, tmp_path, variant):
    cohort = read_cohort_with_table(scan_directory, tmp_path, TABLE_VARIANTS[variant])
    assert get_values_by_scan(cohort, "age") == [20.5, 31.25, 47.5, 55.5]
    assert get_values_by_scan(cohort, "sex") == ["F", "M", "F", "M"]


def test_workbook_and_data_frame_give_the_same_values(scan_directory, tmp_path):
    frame = pd.read_csv(StringIO(CLEAN_TABLE), sep="\t")
    frame.to_excel(tmp_path / "participants_file.xlsx", index=False, startrow=2, startcol=1)
    for source in (tmp_path / "participants_file.xlsx", frame, frame.set_index("participant_id")):
        assert (
            gv.read_cohort(scan_directory, source).participants["age"].tolist()
            == frame["age"].tolist()
        )


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8"])
def test_excel_encodings_preserve_non_ascii_characters(scan_directory, tmp_path, encoding):
    text = CLEAN_TABLE.replace("\tF", "\tf\u00e9minin").replace("\n", "\r\n")
    (tmp_path / "participants_file.tsv").write_bytes(text.encode(encoding))
    cohort = gv.read_cohort(scan_directory, tmp_path / "participants_file.tsv")
    assert get_values_by_scan(cohort, "sex") == ["f\u00e9minin", "M"] * 2


def test_workbook_error_cells_are_missing_values(scan_directory, tmp_path):
    frame = pd.DataFrame({"id": range(1, 5), "iq": ["#REF!", 101, "#NAME?", 97]})
    frame.to_excel(tmp_path / "participants_file.xlsx", index=False)
    actual = gv.read_cohort(scan_directory, tmp_path / "participants_file.xlsx").participants["iq"]
    assert actual.fillna(0).tolist() == [0, 101, 0, 97]


def test_oversized_table_is_rejected_before_parsing(scan_directory, tmp_path):
    with (tmp_path / "participants_file.tsv").open("wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(CohortError, match="past the limit"):
        gv.read_cohort(scan_directory, tmp_path / "participants_file.tsv")


ID_FORMATS = st.sampled_from(["{}", "{:07d}", "sub-{:07d}", "sub-{}", "SUB_{:06d}", "{}.0"])


@given(
    st.lists(st.integers(0, 99_999), min_size=1, max_size=20, unique=True), ID_FORMATS, ID_FORMATS
)
def test_ids_match_across_formats(numbers, path_format, table_format):
    expected = {path_format.format(n): table_format.format(n) for n in numbers}
    assert match_ids(expected, reversed(expected.values())) == expected


def test_exact_id_matches_take_precedence_and_normalised_matches_must_be_unique():
    assert match_ids(["sub-01", "sub-1"], ["01", "1"]) == {"sub-01": "01", "sub-1": "1"}
    assert match_ids(["sub-001"], ["01", "1"]) == {}


def test_unmatched_scans_and_rows_are_logged(scan_directory, tmp_path, caplog):
    cohort = read_cohort_with_table(
        scan_directory, tmp_path, CLEAN_TABLE.replace("sub-04", "sub-09")
    )
    assert len(cohort.scans) == len(cohort.participants) == 3
    assert "sub-04_bold.nii.gz" in caplog.text
    assert "sub-09" in caplog.text


def test_ambiguous_id_columns_require_the_id_column_option(scan_directory, tmp_path):
    text = "id,subject,age\n1,4,20.5\n2,3,30.5\n3,2,40.5\n4,1,50.5\n"
    with pytest.raises(CohortError, match="--id-column"):
        read_cohort_with_table(scan_directory, tmp_path, text)
    cohort = read_cohort_with_table(scan_directory, tmp_path, text, id_column="subject")
    assert get_values_by_scan(cohort, "age") == [50.5, 40.5, 30.5, 20.5]


@pytest.mark.parametrize("cell", ["n/a", "", "NA", "-9999", "-999", "-999.0", "Disenrolled"])
def test_missing_value_affects_only_its_column(scan_directory, tmp_path, cell):
    cohort = read_cohort_with_table(scan_directory, tmp_path, CLEAN_TABLE.replace("47.5", cell))
    assert cohort.participants["age"].isna().tolist() == [False, False, True, False]
    assert cohort.participants["sex"].count() == 4
    target = make_target([20.5, 30, cell, 40, 50])
    assert (target.values.tolist(), target.missing_count) == ([20.5, 30, 40, 50], 1)
    assert "1 missing" in target.format_summary()


def test_capped_and_binned_ages_are_continuous_targets():
    assert make_target(["89+", "20-25", "30", ">90"]).values.tolist() == [89, 22.5, 30, 90]
    assert not make_target(["20-25", "25-30"] * 3).classes
    assert not make_target([1, 2, 3] * 2, measures=["x"]).classes
    assert not make_target([21, 22, 23] * 2, "age").classes


@pytest.mark.parametrize(
    ("cells", "name", "expected"),
    [
        (["2 weeks", "5 weeks", "9 wks", "12w"], "age", [2, 5, 9, 12]),
        (["18 months", "2y 6m", "3 years", "034Y"], "age", [1.5, 2.5, 3, 34]),
        (["1.234,5", "980,25", "1 100,5", "2.000.000"], "icv", [1234.5, 980.25, 1100.5, 2e6]),
        (["1.125", "2.250", "3", "4.500"], "ratio", [1.125, 2.25, 3, 4.5]),
        ([108, 119, 126, 133], "interview_age", [108, 119, 126, 133]),
        ([-9, -3.5, 2, 11], "age_gap", [-9, -3.5, 2, 11]),
        ([71, 85.5, 99, 90], "age", [71, 85.5, 99, 90]),
    ],
)
def test_numbers_with_units_and_locale_separators_are_parsed(cells, name, expected):
    assert make_target(cells, name).values.tolist() == expected


def test_ordinal_scales_are_continuous_when_declared():
    labels = ["Severe", "none", "mild", "None"]
    assert make_target(labels, order="none,mild,severe").values.tolist() == [2, 0, 1, 0]
    levels = ["3 = severe", "0 = none", "1 = mild", "0 = none"]
    assert make_target(levels, measures=["x"]).values.tolist() == [3, 0, 1, 0]
    assert "unordered" in make_target(["a", "b", "c"] * 2).format_summary()


@pytest.mark.parametrize(
    ("name", "code"), [("age", 212), ("age", -3), ("age", 0), ("iq", 888), ("iq", -9), ("iq", 9999)]
)
def test_missing_code_is_rejected_unless_declared(scan_directory, tmp_path, name, code):
    cells = [44.5, 61, code, 38, 57]
    with pytest.raises(CohortError, match=f"holds {code}, .*cohort.missing={code}"):
        make_target(cells, name)
    assert make_target(cells, name, verbatim=[name]).values.tolist() == cells
    table = pd.DataFrame({"participant_id": range(1, 5), name: cells[:4]})
    declared = gv.read_cohort(scan_directory, table, missing=code).participants[name]
    assert declared.isna().tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["M", "m", "Male", "M", "F", "female", "F"], ("F", "M")),
        (["1", "2", "2.0", "1", "2"], ("1", "2")),
        ([0, 1, 0, 1], ("0", "1")),
        (["l\u00e9ger", "le\u0301ger", "grave", "grave"], ("grave", "l\u00e9ger")),
        (["ADHD", "control", "bipolar", "None"] * 2, ("ADHD", "None", "bipolar", "control")),
    ],
)
def test_class_labels_are_normalised_and_ordered(cells, classes):
    target = make_target(cells)
    assert target.classes == classes
    assert (f"positive: {classes[-1]}" in target.format_summary()) == (len(classes) == 2)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a"] * 6, "two or more values"),
        (["a", "a", "a", "b"], "'b' has 1"),
        ([20.5, 30, 40, "3O"], "also holds '3O'"),
        (["1,234", "2,500", "987", "1,100"], "decimals or thousands"),
        (["1.480", "995", "1.020", "870"], "decimals or thousands"),
        ([1, 2, 99] * 2, "holds 99"),
        ([*range(7), "3 months"], "mixes units"),
    ],
)
def test_invalid_target_is_rejected(cells, message):
    with pytest.raises(CohortError, match=message):
        make_target(cells)


def test_rows_are_joined_on_participant_and_session(tmp_path):
    for name in ("sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-2"):
        save_scan(tmp_path / f"{name}_T1w.nii.gz", make_brain())
    rows = ["sub-01,ses-1,20.5", "sub-01,ses-2,22.5", "sub-02,ses-1,40.5", "sub-02,ses-2,44.5"]
    text = "\n".join(["participant_id,session,age", *rows])
    assert read_cohort_with_table(tmp_path, tmp_path, text, session="2").participants[
        "age"
    ].tolist() == [22.5, 44.5]
    assert read_cohort_with_table(tmp_path, tmp_path, text).participants["age"].tolist() == [
        21.5,
        44.5,
    ]


def test_sessions_tsv_overrides_only_the_default_participants_table(tmp_path):
    for participant_id, ages in {"sub-a": (60, 63), "sub-b": (70, 72)}.items():
        save_scan(
            tmp_path / participant_id / "ses-late" / f"{participant_id}_ses-late_FLAIR.nii",
            make_brain(),
        )
        rows = f"session_id\tAge\nses-early\t{ages[0]}\nses-late\t{ages[1]}\n"
        (tmp_path / participant_id / f"{participant_id}_sessions.tsv").write_text(rows)
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-a\t60\nsub-b\t70\n")
    assert gv.read_cohort(tmp_path).participants["age"].tolist() == [63, 72]
    explicit_table = pd.DataFrame({"participant_id": ["a", "b"], "age": [1, 2]})
    assert gv.read_cohort(tmp_path, explicit_table).participants["age"].tolist() == [1, 2]


def test_row_of_a_different_session_is_not_used(tmp_path):
    for name in ("sub-01_ses-1", "sub-02_ses-2"):
        save_scan(tmp_path / f"{name}_T1w.nii.gz", make_brain())
    cohort = read_cohort_with_table(tmp_path, tmp_path, "id,session,age\n1,1,20.5\n2,1,40.5\n")
    assert [scan.person for scan in cohort.scans] == ["1"]
    assert cohort.exclusions[0][1] == "no row for this session"


def test_redcap_events_are_merged_or_selected_and_never_averaged(scan_directory, tmp_path):
    rows = [f"{n},intake_arm_1,{20 + n}.5,{n}.5\n{n},year1_arm_1,,1{n}.5" for n in range(1, 5)]
    text = "\n".join(["record_id,redcap_event_name,age,mood", *rows])
    cohort = read_cohort_with_table(scan_directory, tmp_path, text)
    assert get_values_by_scan(cohort, "age") == [21.5, 22.5, 23.5, 24.5]
    with pytest.raises(CohortError, match=r"'mood' has conflicting values.*--where"):
        get_values_by_scan(cohort, "mood")
    follow_up_cohort = read_cohort_with_table(
        scan_directory, tmp_path, text, where="redcap_event_name == 'year1_arm_1'"
    )
    assert get_values_by_scan(follow_up_cohort, "mood") == [11.5, 12.5, 13.5, 14.5]


def test_conflicting_rows_error_names_the_participant(scan_directory, tmp_path):
    with pytest.raises(CohortError, match="Participant 'sub-04' has conflicting values"):
        read_cohort_with_table(scan_directory, tmp_path, CLEAN_TABLE + "sub-04\t12\tM\n")


def test_formulas_are_escaped_on_write_and_restored_on_read(tmp_path):
    cells = ["=SUM(A1)", "@x", "-1.5", "+cmd", "<script>", "tab\there"]
    io.write_table(tmp_path / "t.tsv", pd.DataFrame({"=name": 1, "cell": cells}))
    written = pd.read_csv(tmp_path / "t.tsv", sep="\t")
    assert written["cell"].tolist() == [
        "'=SUM(A1)",
        "'@x",
        "-1.5",
        "'+cmd",
        "<script>",
        "tab\there",
    ]
    assert written.columns[0] == "'=name"
    assert io.read_tsv(tmp_path / "t.tsv", ["cell"])["cell"].tolist() == cells


@pytest.mark.parametrize(
    "text", ["sub-01\r\n\r\nsub-02\r\n", "age\tparticipant_id\n3\tsub-01\n4\tsub-02\n"]
)
def test_read_ids_accepts_a_list_or_a_table(tmp_path, text):
    (tmp_path / "participants_file.txt").write_text(text)
    assert read_ids(tmp_path / "participants_file.txt") == ["sub-01", "sub-02"]


@needs_shared
@pytest.mark.parametrize(
    "name", ["sub-{}/anat/sub-{}_T1w.nii", "study_{}_rest_1.nii", "{}/session_1/rest.nii"]
)
@pytest.mark.parametrize(
    "path", sorted((SHARED / "data/tables").glob("*")), ids=lambda path: path.name[:22]
)
def test_published_tables_join_to_scans_named_after_their_ids(tmp_path, path, name):
    published = pd.read_csv(path, sep=None, engine="python", dtype=str, keep_default_na=False)
    id_column = "SUB_ID" if "SUB_ID" in published else published.columns[0]
    selected_rows = published[published[id_column].str.contains(r"\d")].iloc[::-3][:12]
    ids = [label.removeprefix("sub-").zfill(7) for label in selected_rows[id_column]]
    paths = [
        save_scan(tmp_path / name.format(label, label), make_brain((4, 4, 4))) for label in ids
    ]
    cohort = gv.read_cohort(tmp_path, path)
    ids_by_path = {scan.path: scan.person for scan in cohort.scans}
    table = cohort.table.set_index("participant_id").loc[
        [ids_by_path[scan_path] for scan_path in paths]
    ]
    value_column = published.columns[min(len(published.columns) - 1, 9)]
    is_present = table[value_column].notna().to_numpy()
    assert is_present.any()
    np.testing.assert_array_equal(
        table[value_column][is_present], selected_rows[value_column][is_present].str.strip()
    )
