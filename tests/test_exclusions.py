"""Exclusion reasons, file problems, and the store plan that records them."""

import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd

import gpuvae as gv
from gpuvae.cohort.exclusions import REASON_LABELS, ExclusionReason
from gpuvae.errors import FileProblem, ScanFileError, group_messages_by_cause
from gpuvae.io.migration import upgrade_exclusions
from gpuvae.store.plan import make_plan
from tests.support import make_brain, save_scan


def test_table_motion_excludes_only_the_visit_that_exceeds_the_limit(tmp_path):
    # The means over visits, 0.45 and 0.8, would keep or exclude both scans of a participant.
    mean_fds = {(1, 1): 0.1, (1, 2): 0.8, (2, 1): 1.4, (2, 2): 0.2}
    for number, session in mean_fds:
        save_scan(tmp_path / f"sub-{number}_ses-{session}_T1w.nii", make_brain())
    rows = [(f"sub-{number}", session, fd) for (number, session), fd in mean_fds.items()]
    table = pd.DataFrame(rows, columns=["participant_id", "session", "mean_fd"])
    recipe = gv.load_recipe(settings={"clean.max_mean_fd": 0.5})
    plan = make_plan(gv.read_cohort(tmp_path, table), recipe)
    assert [(Path(name).name, message, reason) for name, message, reason in plan.exclusions] == [
        ("sub-1_ses-2_T1w.nii", "mean displacement 0.80 mm", ExclusionReason.MOTION),
        ("sub-2_ses-1_T1w.nii", "mean displacement 1.40 mm", ExclusionReason.MOTION),
    ]


def test_files_with_one_cause_are_grouped_even_if_their_paths_contain_a_colon():
    problems = [FileProblem(Path(f"/a: {name}/{name}.nii"), "has 3 frames.") for name in "xy"]
    assert group_messages_by_cause([*problems, "No table."]) == [
        "/a: x/x.nii: has 3 frames. In all, 2 files have this fault. The others: y.nii.",
        "No table.",
    ]


def test_scan_file_error_keeps_its_problem_when_sent_to_another_rank():
    error = pickle.loads(pickle.dumps(ScanFileError(Path("/a.nii"), "blank.")))
    assert (error.problem, str(error)) == (FileProblem(Path("/a.nii"), "blank."), "/a.nii: blank.")


def test_exclusions_saved_as_text_are_upgraded_to_reasons():
    expected = {label: reason for reason, label in REASON_LABELS.items()}
    del expected["too much head motion"]
    expected |= {
        "mean displacement 0.73 mm": ExclusionReason.MOTION,
        "lacks one of the kinds of image": ExclusionReason.MISSING_MODALITY,
        "a copy of another of this person's scans": ExclusionReason.COPY,
        "/data/no scan.nii: truncated or corrupt.": ExclusionReason.UNUSABLE,
    }
    rows = [["sub-1", message] for message in expected]
    upgrade_exclusions(rows)
    assert {message: reason for _, message, reason in rows} == expected


def test_planning_a_store_does_not_import_torch(tmp_path):
    script = """
import sys
import gpuvae.store.contract
from gpuvae.cohort.cohort import read_cohort
from gpuvae.config.recipe import load_recipe
from gpuvae.store.plan import make_plan
assert make_plan(read_cohort(sys.argv[1]), load_recipe()).scans
assert "torch" not in sys.modules
"""
    path = save_scan(tmp_path / "sub-1_T1w.nii", make_brain())
    subprocess.run([sys.executable, "-c", script, path], check=True)
