"""Find surface scans in real layouts, pair their hemispheres, and refuse what is no scan."""

import gzip
import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2, gifti

import gpuvae as gv
from gpuvae.cohort.surface_names import infer_template
from gpuvae.errors import CohortError, ScanError
from tests.support import SHARED, make_brain, needs_shared, save_scan
from tests.surface_support import (
    TR,
    VERTEX_COUNT,
    build_dense_axis,
    get_medial_wall,
    make_series,
    make_surface_cohort,
    make_thickness,
    save_cifti,
    save_hemisphere,
    save_surface_scan,
)

IDS = ["100307", "100408", "101915"]
TABLE = pd.DataFrame({"Subject": IDS, "age": [22, 31, 35]})


def write_scans(directory, name, values=None, labels=None):
    """Write `values` under `name` for each of `IDS`, with `labels` for its `{h}` if given."""
    values = make_thickness() if values is None else values
    for participant_id in IDS:
        path = directory / name.replace("{id}", participant_id)
        if not labels:
            save_surface_scan(path, values)
        for label, half in zip(labels or (), np.split(values, 2, axis=-1), strict=False):
            save_hemisphere(directory / str(path).replace("{h}", label), half)


def list_file_names(cohort, index=0):
    return [path.name for path in cohort.scans[index].header.files]


@pytest.mark.parametrize(
    ("name", "labels", "pattern"),
    [
        ("{id}_{h}2fsaverage3_20.mgh", ("lh", "rh"), ""),
        ("{id}_{h}2fsaverage3_20.mgh", ("lh", "rh"), "{id}_{hemi}2fsaverage3_20.mgh"),
        ("{id}/surf/{h}.thickness.mgz", ("lh", "rh"), "rh.thickness.mgz"),
        ("{id}.{h}.thickness.32k_fs_LR.shape.gii", ("L", "R"), ""),
        ("sub-{id}_side-L_hemi-{h}_space-fsLR_curv.shape.gii", ("L", "R"), ""),
        ("sub-{id}_run-1_hemi-{h}_space-fsLR.shape.gii", ("L", "R"), "hemi-{hemi}_space-fsLR.*"),
        (
            "sub-{id}_run-1_hemi-{h}_space-fsLR.gii",
            ("L", "R"),
            "sub-{id}_hemi-{hemi}_space-fsLR.gii",
        ),
        ("{id}_thickness_{h}.gii.gz", ("left", "right"), ""),
        ("{h}/{id}.mgh", ("lh", "rh"), ""),
        ("{h}/{h}.{id}.mgh", ("lh", "rh"), ""),
        ("{id}_thick{h}.mgh", ("L", "R"), "{id}_thick{hemi}.mgh"),
    ],
)
def test_hemispheres_are_paired(tmp_path, name, labels, pattern):
    write_scans(tmp_path, name, labels=labels)
    cohort = gv.read_cohort(
        tmp_path, TABLE, pattern=f"*_{pattern}" if "hemi-" in pattern[:5] else pattern
    )
    assert [scan.person for scan in cohort.scans] == IDS
    expected = [tmp_path / name.replace("{id}", IDS[1]).replace("{h}", label) for label in labels]
    assert list(cohort.scans[1].header.files) == expected


@pytest.mark.parametrize("labels", [["lh"], ["rh"], ["{hemi}"], ["lh", "rh"]])
def test_a_listing_may_name_either_hemisphere_or_both(tmp_path, labels):
    write_scans(tmp_path, "{id}.{h}.mgh")
    rows = [(name, label, tmp_path / f"{name}.{label}.mgh") for name in IDS for label in labels]
    cohort = gv.read_cohort(pd.DataFrame(rows, columns=["participant_id", "hemi", "path"]))
    assert [scan.person for scan in cohort.scans] == IDS
    assert list_file_names(cohort) == ["100307.lh.mgh", "100307.rh.mgh"]


def test_freesurfer_subjects_directory(tmp_path):
    for name in ("thickness.fwhm10", "thickness.fwhm0", "curv.fwhm10"):
        write_scans(tmp_path, f"{{id}}/surf/{{h}}.{name}.fsaverage.mgh")
    for participant_id in IDS:
        (tmp_path / participant_id / "mri").mkdir()
        for name in ("norm.mgz", "lh.ribbon.mgz", "rh.ribbon.mgz"):
            nib.save(
                nib.MGHImage(make_brain(), np.eye(4)), tmp_path / participant_id / "mri" / name
            )
    patterns = [f"{{hemi}}.{name}.fwhm10.fsaverage.mgh" for name in ("thickness", "curv")]
    cohort = gv.read_cohort(tmp_path, TABLE, pattern=patterns)
    assert list_file_names(cohort.extra_modalities[0])[1] == "rh.curv.fwhm10.fsaverage.mgh"
    assert not gv.check(cohort).problems
    assert gv.prepare(cohort, tmp_path / "store").others[0].space.grid.template == "fsaverage"
    assert not gv.read_cohort(tmp_path, TABLE, pattern="lh.ribbon.mgz").scans[0].is_surface
    with pytest.raises(CohortError, match=r"3 modalities(?s:.*)lh\.thickness\.fwhm0"):
        gv.read_cohort(tmp_path, TABLE, pattern="surf/*")
    with pytest.raises(CohortError, match="recon-all -qcache"):
        gv.read_cohort(tmp_path, TABLE, pattern="{hemi}.thickness")


def test_hcp_runs_are_repeats_of_one_scan(tmp_path):
    for run in ("REST1_LR", "REST1_RL", "REST2_LR"):
        stem = f"{{id}}/MNINonLinear/Results/rfMRI_{run}/rfMRI_{run}"
        write_scans(tmp_path, f"{stem}_Atlas_MSMAll_hp2000_clean.dtseries.nii", make_series(9))
    save_scan(tmp_path / IDS[0] / "MNINonLinear/T1w.nii.gz", make_brain())
    write_scans(tmp_path, "{id}/MNINonLinear/fsaverage_LR32k/{id}.MyelinMap.32k_fs_LR.dscalar.nii")
    pattern = "*_Atlas_MSMAll_hp2000_clean.dtseries.nii"
    cohort = gv.read_cohort(tmp_path, TABLE, pattern=[pattern, "*.MyelinMap.32k_fs_LR.dscalar.nii"])
    assert [(scan.person, scan.tr) for scan in cohort.scans] == [
        (n, TR) for n in IDS for _ in "123"
    ]
    assert len(cohort.extra_modalities[0].scans) == 3
    assert len(gv.read_cohort(tmp_path, TABLE, pattern=f"*REST1_LR{pattern[1:]}").scans) == 3


@needs_shared
def test_real_fmriprep_tree_gives_surfaces_only_by_space(tmp_path):
    listing = gzip.decompress((SHARED / "data/fmriprep/ds000228_files.txt.gz").read_bytes())
    values = make_series(40)
    rng = np.random.default_rng(0)
    names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    confounds = pd.DataFrame(rng.normal(size=(40, 8)), columns=[*names, "csf", "white_matter"])
    confounds["cosine00"] = np.cos(np.linspace(0, np.pi, 40))
    for name in listing.decode().split():
        if "sub-pixar001" not in name or "/figures/" in name:
            continue
        path = tmp_path / "tree" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("hemi-L_space-fsaverage5_bold.func.gii"):
            save_surface_scan(path.with_name(path.name.replace("hemi-L", "hemi-{h}")), values)
        elif name.endswith("bold.dtseries.nii"):
            save_surface_scan(path, values)
        elif name.endswith("res-2_desc-preproc_bold.nii.gz"):
            save_scan(path, make_brain(frames=40))
        elif name.endswith("confounds_timeseries.tsv"):
            confounds.to_csv(path, sep="\t", index=False)
        elif name.endswith(".json"):
            path.write_text(json.dumps({"RepetitionTime": 2.5} if "bold.json" in name else {}))
        elif not path.exists():
            path.touch()
    assert not gv.read_cohort(tmp_path / "tree").scans[0].is_surface
    for space, extension in {"fsLR": ".nii", "fsaverage5": ".func.gii"}.items():
        store = gv.prepare(gv.read_cohort(tmp_path / "tree", space=space), tmp_path / space)
        assert (store.space.grid.extension, store.scans[0].tr) == (extension, 2.5)
        np.testing.assert_allclose(confounds.to_numpy().T @ store.frames, 0, atol=0.02)


def test_xcp_d_outputs_are_selected_by_entities(tmp_path):
    stem = "sub-{id}/func/sub-{id}_task-rest_space-fsLR"
    for name in (
        "den-91k_desc-denoised_bold",
        "den-91k_desc-denoisedSmoothed_bold",
        "den-170k_desc-denoised_bold",
    ):
        write_scans(tmp_path, f"{stem}_{name}.dtseries.nii", make_series(9))
    write_scans(
        tmp_path, f"{stem}_seg-Gordon_den-91k_stat-mean_timeseries.ptseries.nii", make_series(9)
    )
    write_scans(tmp_path, f"{stem}_den-91k_stat-alff_boldmap.dscalar.nii")
    with pytest.raises(
        CohortError, match=r"170k, 91k.*--resolution(?s:.*)denoisedSmoothed.*--desc"
    ):
        gv.read_cohort(tmp_path, space="fsLR")
    cohort = gv.read_cohort(tmp_path, space="fsLR", desc="denoised", resolution="91k")
    assert list_file_names(cohort)[0].endswith("den-91k_desc-denoised_bold.dtseries.nii")
    assert gv.read_cohort(tmp_path, suffix="timeseries").scans[0].header.grid.is_parcellated


@pytest.mark.parametrize(("label", "hemisphere"), [("lh", "left"), ("rh", "right")])
def test_a_missing_hemisphere_is_named(tmp_path, label, hemisphere):
    write_scans(tmp_path, "{id}/{h}.thickness.mgh")
    (tmp_path / IDS[1] / f"{label}.thickness.mgh").unlink()
    with pytest.raises(ScanError, match=rf"{hemisphere} hemisphere is missing.*100408/{label}\."):
        gv.read_cohort(tmp_path, TABLE)
    cohort = gv.read_cohort(tmp_path, TABLE, skip_bad=True)
    assert [scan.person for scan in cohort.scans] == [IDS[0], IDS[2]]


def test_native_surfaces_are_refused(tmp_path):
    write_scans(
        tmp_path / "named", "sub-{id}_hemi-{h}_space-fsnative_bold.func.gii", make_series(3)
    )
    write_scans(tmp_path / "hcp", "{id}.thickness.native.dscalar.nii")
    for index, participant_id in enumerate(IDS):
        save_surface_scan(tmp_path / f"sizes/{participant_id}.{{h}}.mgh", np.ones(200 + 2 * index))
        for label, count in {"lh": 100, "rh": 104}.items():
            save_hemisphere(tmp_path / f"sides/{participant_id}.{label}.mgh", np.ones(count))
    for name in ("named", "hcp", "sizes", "sides"):
        with pytest.raises(CohortError, match=r"native.space.*mri_surf2surf"):
            gv.check(gv.read_cohort(tmp_path / name, TABLE))


def test_mixed_meshes_and_forms_are_refused(tmp_path):
    scans = [make_thickness(0), make_thickness(1), make_thickness(vertex_count=2562)]
    cohort = make_surface_cohort(tmp_path, "mgh", scans)
    with pytest.raises(ScanError, match=r"sub-002.*2,562 vertices.*other scans'.*642 vertices"):
        gv.prepare(cohort, tmp_path / "store")
    paths = [scan.path for scan in cohort.scans[:2]]
    others = {
        "a volume, but": save_scan(tmp_path / "sub-9.nii", make_brain()),
        "an fs_LR mesh": save_surface_scan(tmp_path / "sub-9.{h}.fs_LR.shape.gii", scans[0])[0],
    }
    for message, path in others.items():
        (problem,) = gv.check(gv.read_cohort([*paths, path])).problems
        assert "sub-9" in problem
        assert message in problem


def test_swapped_hemispheres_are_refused(tmp_path):
    scans = [make_thickness(0), make_thickness(1), np.roll(make_thickness(2), VERTEX_COUNT)]
    with pytest.raises(ScanError, match=r"sub-002.*medial wall.*swapped"):
        gv.prepare(make_surface_cohort(tmp_path, "mgh", scans), tmp_path / "store")
    for label in "LR":
        meta = gifti.GiftiMetaData(AnatomicalStructurePrimary="CortexLeft")
        image = nib.GiftiImage(meta=meta, darrays=[gifti.GiftiDataArray(np.ones(9, "f4"))])
        nib.save(image, tmp_path / f"a.{label}.func.gii")
    with pytest.raises(ScanError, match=r"a\.R\.func\.gii: named as the right hemisphere"):
        gv.read_cohort(tmp_path / "a.L.func.gii")


def save_gifti_pair(path, *arrays):
    for label in "LR":
        image = nib.GiftiImage(darrays=[gifti.GiftiDataArray(*array) for array in arrays])
        nib.save(image, str(path).replace("{h}", label))


def save_dconn(path):
    axis = build_dense_axis()[:5]
    nib.save(nib.Cifti2Image(np.ones((5, 5), "f4"), (axis, axis)), path)


def save_spectrum(path):
    axes = cifti2.SeriesAxis(0, 1, 3, "HERTZ"), build_dense_axis()[:5]
    nib.save(nib.Cifti2Image(np.ones((3, 5), "f4"), axes), path)


def save_truncated(path):
    for file in save_surface_scan(path, make_series(20)):
        file.write_bytes(file.read_bytes()[:-500])


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.dconn.nii", save_dconn, "connectivity matrix"),
        ("a.dtseries.nii", save_dconn, "connectivity matrix"),
        ("a.dtseries.nii", save_spectrum, "unit hertz"),
        (
            "a.{h}.surf.gii",
            lambda p: save_gifti_pair(p, (np.eye(3, dtype="f4"), "pointset")),
            "prepare.mesh",
        ),
        ("a.{h}.label.gii", lambda p: save_gifti_pair(p, (np.ones(9, "i4"), "label")), "--atlas"),
        ("a.mgh", lambda p: save_hemisphere(p, np.ones(9)), r"no hemisphere.*\{hemi\}"),
        ("{h}.thickness.mgh", lambda p: save_surface_scan(p, np.ones((7, 18))), "stack of 7"),
        ("a.dtseries.nii", save_truncated, "truncated"),
        ("a.{h}.func.gii", save_truncated, "truncated"),
        ("{h}.a.mgh", save_truncated, "Copy it again"),
        ("a.dscalar.nii", lambda p: p.touch(), "not a readable CIFTI-2"),
    ],
)
def test_files_that_are_no_scans_get_a_clear_error(tmp_path, name, save, message):
    save(tmp_path / name)
    for data in (tmp_path, min(tmp_path.iterdir())):
        with pytest.raises(ScanError, match=message):
            gv.read_cohort(data)


@pytest.mark.parametrize("name", ["a.dscalar.nii", "lh.a.mgh", "a.L.func.gii"])
def test_unfetched_files_get_the_datalad_hint(tmp_path, name):
    (tmp_path / name).symlink_to("annex")
    with pytest.raises(ScanError, match="datalad get"):
        gv.read_cohort(tmp_path)


def test_other_grayordinates_are_refused(tmp_path):
    values, axis = make_thickness()[~get_medial_wall()], build_dense_axis()
    for name, columns in {"1": np.s_[1:], "2": np.s_[1:], "3": np.s_[:-1]}.items():
        save_cifti(tmp_path / f"sub-{name}.dscalar.nii", values[columns], axis[columns])
    with pytest.raises(ScanError, match=r"sub-3.*not the same ones as the other scans'"):
        gv.check(gv.read_cohort(tmp_path)).plan.raise_problems()


@pytest.mark.parametrize(
    ("name", "vertex_count", "expected"),
    [
        ("a.L.thickness.164k_fs_LR.shape.gii", 163_842, "fsLR"),
        ("fsaverage_LR32k/a.L.shape.gii", 32_492, "fsLR"),
        ("lh.thickness.164k_fs_LR.mgh", 163_842, "fsLR"),
        ("a.dtseries.nii", 32_492, "fsLR"),
        ("lh.thickness.mgh", 163_842, "fsaverage"),
        ("hemi-L_space-fsaverage6_bold.func.gii", 40_962, "fsaverage"),
        ("lh.thickness.fsaverage_sym.mgh", 163_842, ""),
        ("a.L.shape.gii", 163_842, ""),
        ("a.dscalar.nii", 163_842, ""),
        ("hemi-L_space-onavg_bold.func.gii", 10_242, ""),
    ],
)
def test_template_is_claimed_only_on_evidence(tmp_path_factory, name, vertex_count, expected):
    assert infer_template(tmp_path_factory.getbasetemp() / name, vertex_count) == expected
