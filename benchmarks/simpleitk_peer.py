"""The peer for registration: SimpleITK's affine by mutual information, and then its demons.

It does less than gpuvae: it corrects no bias field, masks with the template's brain, and detects no
failure. Its metric samples a quarter of the template's brain, as SimpleITK's examples do for speed.
"""

import nibabel as nib
import numpy as np
import SimpleITK as sitk  # noqa: N813

_SAMPLED_FRACTION = 0.25
_NECK_OFFSET_MM = (0, 0, 30)  # the neck lowers a head's centre of mass
_INITIAL_SCALE = 0.88  # the template is larger than most brains
_DEMONS_STEP_COUNT = 35
_DEMONS_SIGMA_VOXELS = 1.0


def convert_to_itk(values: np.ndarray, affine: np.ndarray) -> sitk.Image:
    """Return a float32 image of `values` (x, y, z), with the RAS `affine` converted to LPS."""
    image = sitk.GetImageFromArray(np.asarray(values, np.float32).T)
    matrix, origin = nib.affines.to_matvec(np.diag([-1, -1, 1, 1]) @ affine)
    spacing = np.linalg.norm(matrix, axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((matrix / spacing).ravel().tolist())
    image.SetOrigin(origin.tolist())
    return image


def register_affine(template: sitk.Image, head: sitk.Image) -> sitk.AffineTransform:
    """Fit a similarity transform and then an affine one, each over three resolutions."""
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(sitk.BinaryDilate(template > 0.1, [1] * 3))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentagePerLevel([1, 1, _SAMPLED_FRACTION], seed=1)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.01, 100, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([3, 2, 1])
    method.SetSmoothingSigmasPerLevel([4, 2, 0])
    similarity = sitk.CenteredTransformInitializer(
        template,
        head,
        sitk.Similarity3DTransform(),
        sitk.CenteredTransformInitializerFilter.MOMENTS,
    )
    similarity.SetTranslation(np.add(similarity.GetTranslation(), _NECK_OFFSET_MM))
    similarity.SetScale(_INITIAL_SCALE)
    method.SetInitialTransform(similarity)
    method.Execute(template, head)
    affine = sitk.AffineTransform(
        similarity.GetMatrix(), similarity.GetTranslation(), similarity.GetCenter()
    )
    method.SetInitialTransform(affine)
    method.Execute(template, head)
    return affine


def register_demons(
    template: sitk.Image, head: sitk.Image, affine: sitk.Transform
) -> sitk.Transform:
    """Return the transform from `template` to `head`: demons, and then `affine`."""
    brain = sitk.Mask(sitk.Resample(head, template, affine), template > 0.1)
    demons = sitk.DemonsRegistrationFilter()
    demons.SetNumberOfIterations(_DEMONS_STEP_COUNT)
    demons.SetStandardDeviations(_DEMONS_SIGMA_VOXELS)
    field = demons.Execute(template, sitk.HistogramMatching(brain, template))
    return sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])


def warp_labels(labels: sitk.Image, template: sitk.Image, transform: sitk.Transform) -> np.ndarray:
    """Return `labels` on the grid of `template`, as integers (x, y, z)."""
    warped = sitk.Resample(labels, template, transform, sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(warped).T.astype(int)
