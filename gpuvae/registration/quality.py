"""Measure how well a scan is registered, and decide whether the registration failed."""

from dataclasses import dataclass

_MIN_ALIGNMENT = 0.4
_MIN_COVERAGE = 0.93
_MIN_SIGNAL_FRACTION = 0.7  # a lesion may be filled with zeros
_MIN_TISSUE_CONTRAST = 1.05
_VOLUME_RANGE = (0.25, 1.5)  # of the template's brain, which is larger than most adults'
_MAX_ANISOTROPY = 1.5
_TEMPLATE_BRAIN_ML = 1886.5


@dataclass(frozen=True)
class RegistrationQuality:
    """The measurements of one registration. The fields are saved.

    Attributes:
        alignment: The correlation of fine detail with the template's, inside the brain.
        coverage: The fraction of the template's brain that lies in the scan's field of view.
        signal_fraction: The fraction in which the scan is not blank.
        tissue_contrast: The intensity of the template's white matter over that of its grey matter.
        volume_ratio: The determinant of the transform: the scan's size over the template's.
        anisotropy: Its largest stretch over its smallest.
    """

    alignment: float
    coverage: float
    signal_fraction: float
    tissue_contrast: float
    volume_ratio: float
    anisotropy: float

    @property
    def head_size_ml(self) -> float:
        """The template's brain volume, scaled by the transform."""
        return round(self.volume_ratio * _TEMPLATE_BRAIN_ML, 1)

    def describe_failure(self) -> str:
        """Return why the registration must not be used, or "" if it succeeded."""
        if not self.alignment >= _MIN_ALIGNMENT:
            return (
                f"its correlation with the T1 template is {self.alignment:.2f}, and must be at "
                f"least {_MIN_ALIGNMENT}. Check that it is a T1-weighted scan of a whole brain"
            )
        if self.coverage < _MIN_COVERAGE:
            return (
                f"it covers {self.coverage:.0%} of the brain, and must cover at least "
                f"{_MIN_COVERAGE:.0%}"
            )
        if self.signal_fraction < _MIN_SIGNAL_FRACTION:
            return f"it has no signal in {1 - self.signal_fraction:.0%} of the brain"
        if self.tissue_contrast < _MIN_TISSUE_CONTRAST:
            return (
                f"its white matter is {self.tissue_contrast:.2f} times as bright as its grey "
                f"matter, and a T1-weighted scan's is at least {_MIN_TISSUE_CONTRAST} times"
            )
        low, high = _VOLUME_RANGE
        if not low <= self.volume_ratio <= high or self.anisotropy > _MAX_ANISOTROPY:
            return (
                f"it has {self.volume_ratio:.2f} times the template's volume, and one axis is "
                f"stretched {self.anisotropy:.2f} times as much as another. Check the voxel sizes "
                "in its header"
            )
        return ""
