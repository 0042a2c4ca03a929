"""`read_cohort` takes a DataFrame or a list of paths, as well as a table file."""

import pandas as pd
import pytest

import gpuvae as gv
from gpuvae.errors import CohortError
from tests.support import write_cohort


def list_scans(cohort):
    return [(scan.person, scan.path) for scan in cohort.scans]


def test_a_dataframe_gives_the_same_cohort_as_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [path.relative_to(tmp_path) for path in write_cohort(tmp_path / "scans")]
    rows = pd.DataFrame({"subject": list("abc"), "Path": paths, "age": [30.5, None, 50]}).iloc[::-1]
    rows.to_csv("scans.csv", index=False)
    expected = gv.read_cohort("scans.csv")
    for data in (rows, rows.set_index("subject")):
        actual = gv.read_cohort(data)
        assert list_scans(actual) == list_scans(expected)
        pd.testing.assert_frame_equal(actual.participants, expected.participants)


def test_a_list_of_paths_is_joined_to_the_participants_by_id(tmp_path):
    paths = write_cohort(tmp_path)
    participants = pd.DataFrame({"participant_id": ["sub-03", "sub-01"], "age": [50, 30]})
    cohort = gv.read_cohort([paths[2], str(paths[0])], participants)
    assert list_scans(cohort) == [("sub-01", paths[0]), ("sub-03", paths[2])]
    assert cohort.participants["age"].tolist() == [30, 50]
    assert len(gv.read_cohort(tmp_path.glob("*.nii.gz")).scans) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "lists no scan"),
        ([1, 2], "must list the scans. paths"),
        (None, "a path, a list of paths or a DataFrame"),
        (pd.DataFrame({"age": [1]}), "no `path` column"),
    ],
)
def test_an_invalid_listing_is_refused(data, message):
    with pytest.raises(CohortError, match=message):
        gv.read_cohort(data)
