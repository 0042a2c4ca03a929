"""The input contract: a record of the training inputs, and validation of new data against it."""

from gpuvae.store.contract.columns import ColumnContract, ColumnValues
from gpuvae.store.contract.contract import InputContract, SavedContract, make_shareable_recipe
from gpuvae.store.contract.images import ImageReference
from gpuvae.store.contract.scan_checks import Check
from gpuvae.store.contract.validation import (
    ValidatedInputs,
    describe_rejections,
    report_rejections,
    validate_inputs,
)

__all__ = [
    "Check",
    "ColumnContract",
    "ColumnValues",
    "ImageReference",
    "InputContract",
    "SavedContract",
    "ValidatedInputs",
    "describe_rejections",
    "make_shareable_recipe",
    "report_rejections",
    "validate_inputs",
]
