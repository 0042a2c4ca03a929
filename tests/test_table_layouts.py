"""Headers and numbers as spreadsheets and data archives export them."""

import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.cohort.table_reader import read_text_table
from gpuvae.cohort.variables import read_column
from tests.support import make_brain, save_scan


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,450.25", "1,398", "987.5"], [1450.25, 1398, 987.5]),
        (["1.450,25", "1.398", "987,5"], [1450.25, 1398, 987.5]),
        (["1,450,000", "987,000", "1,002,500"], [1_450_000, 987_000, 1_002_500]),
        (["1,450.25", "1.398", "987.5"], [1450.25, 1.398, 987.5]),
    ],
)
def test_thousands_separator_is_inferred_per_column(tmp_path, cells, expected):
    path = tmp_path / "participants.csv"
    pd.DataFrame({"participant_id": list("abc"), "volume": cells}).to_csv(path, index=False)
    assert read_column(read_text_table(path), "volume", as_measure=True).values.tolist() == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Details,,,Values\nid,sex,site,age", ["id", "sex", "site", "age"]),
        (",,site,age", ["column 1", "column 2", "site", "age"]),
    ],
)
def test_group_labels_above_the_header_are_skipped(tmp_path, header, expected):
    (tmp_path / "table.csv").write_text(f"{header}\na,F,Oslo,20\nb,M,Rome,31\n")
    table = read_text_table(tmp_path / "table.csv")
    assert (list(table), table["age"].tolist()) == (expected, ["20", "31"])


def test_the_description_row_of_an_nda_export_is_not_a_participant(tmp_path):
    rows = [
        ["collection_id", "subjectkey", "src_subject_id", "interview_age"],
        ["collection_id", "The NDAR GUID, for a subject", "Subject ID", "Age in months"],
        ["2573", "NDAR_INVAB12", "NDAR_INVAB12", "120"],
        ["2573", "NDAR_INVCD34", "NDAR_INVCD34", "131"],
    ]
    lines = ("\t".join(f'"{cell}"' for cell in row) for row in rows)
    (tmp_path / "participants.txt").write_text("\n".join(lines))
    for key in ("AB12", "CD34"):
        save_scan(tmp_path / f"sub-NDARINV{key}_T1w.nii", make_brain())
    assert gv.read_cohort(tmp_path).participants["interview_age"].tolist() == [120, 131]
