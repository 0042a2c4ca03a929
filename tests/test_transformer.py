"""The scikit-learn transformer."""

import nibabel as nib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import gpuvae as gv
from tests.support import make_affine, make_brain

SETTINGS = {"train.max_steps": 40, "train.compile": False}


def test_transformer_works_in_cross_val_score(cohort):
    pipeline = make_pipeline(gv.VAETransformer(settings=SETTINGS), RidgeCV([0.01, 0.1, 1]))
    paths, ages = [scan.path for scan in cohort.scans], cohort.participants["age"].astype(float)
    assert cross_val_score(pipeline, paths, ages, cv=3, error_score="raise").mean() > 0.2


def test_paths_and_images_give_the_same_features_in_input_order(cohort):
    paths = [scan.path for scan in cohort.scans[:12]]
    transformer = gv.VAETransformer(settings=SETTINGS, device="cpu")
    expected = transformer.fit_transform(paths)
    actual = transformer.transform([nib.load(paths[11]), str(paths[2]), paths[2]])
    np.testing.assert_allclose(actual, expected[[11, 2, 2]], atol=0.02 * np.abs(expected).max())
    series = transformer.transform(nib.load(paths[2]))
    np.testing.assert_allclose(series, actual[[1]], atol=0.02 * np.abs(expected).max())
    cloned = clone(transformer)
    assert cloned.get_params() == transformer.get_params()
    with pytest.raises(NotFittedError):
        cloned.transform(paths)


def test_4d_image_is_split_into_scans_and_outliers_get_nan(caplog):
    images = [nib.Nifti1Image(make_brain(seed=seed), make_affine()) for seed in range(12)]
    transformer = gv.VAETransformer(settings={"train.max_steps": 4}, device="cpu")
    expected = transformer.set_output(transform="pandas").fit_transform(nib.concat_images(images))
    assert list(expected) == transformer.get_feature_names_out().tolist()
    assert expected.columns.is_unique
    inverted = nib.Nifti1Image((make_brain() > 0) * (2200 - make_brain()), make_affine())
    caplog.clear()
    actual = transformer.transform(nib.concat_images([images[5], inverted, images[0]]))
    np.testing.assert_allclose(actual.iloc[[0, 2]], expected.iloc[[5, 0]], atol=1e-3)
    assert actual.iloc[1].isna().all()
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "unlike the training scans" in warning
    with pytest.raises(gv.GpuvaeError, match="fitted on 3D scans"):
        transformer.transform([nib.concat_images(images)])
    with pytest.raises(gv.GpuvaeError, match="paths or nibabel images"):
        transformer.transform(np.zeros((3, 4)))
