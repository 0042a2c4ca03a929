"""qc.tsv and qc.html list every scan, worst first."""

import base64
from io import BytesIO

import numpy as np
import pandas as pd
from bs4 import BeautifulSoup
from PIL import Image
from scipy.ndimage import gaussian_filter

import gpuvae as gv
from gpuvae.reporting.qc import write_run_qc
from tests.support import make_brain, make_cohort


def test_a_run_lists_every_scan_with_its_reconstruction_error(finished_run):
    table = pd.read_csv(finished_run.path / "qc.tsv", sep="\t")
    assert sorted(table["participant_id"]) == finished_run.scan_metadata.people
    assert table[["alignment", "smoothness", "coverage", "error"]].notna().all(axis=None)
    assert table["worst_z"].is_monotonic_decreasing


def test_displaced_and_blurred_scans_come_first_and_left_is_drawn_on_the_left(tmp_path):
    rng = np.random.default_rng(0)
    mask = make_brain((20, 24, 18)) > 0
    anatomy = 1000 + 1500 * gaussian_filter(rng.normal(size=mask.shape), 1)
    anatomy[:10] += 600
    scans = [anatomy + rng.normal(0, 40, mask.shape) for _ in range(12)]
    scans[3] = np.roll(scans[3], 2, axis=0)
    scans[7] = gaussian_filter(scans[7], 0.8)
    store = gv.prepare(
        make_cohort(tmp_path / "data", [mask * s for s in scans]), tmp_path / "store"
    )
    write_run_qc(tmp_path, store, pd.DataFrame())
    table = pd.read_csv(tmp_path / "qc.tsv", sep="\t").set_index("participant_id")
    ids = store.roster.people
    assert table["note"].dropna().to_dict() == {
        ids[3]: "unusual alignment",
        ids[7]: "unusual smoothness",
    }
    figures = BeautifulSoup((tmp_path / "qc.html").read_text(), "html.parser").select("figure")
    assert [figure.strong.text for figure in figures] == list(table.index)
    image = Image.open(BytesIO(base64.b64decode(figures[-1].img["src"].partition(",")[2])))
    axial = np.asarray(image.convert("L"), float)[8:18, -21:-1]
    assert axial[:, 4:10].mean() > 1.3 * axial[:, 10:16].mean()
