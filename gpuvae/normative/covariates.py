"""Encode a normative model's sites and covariates as a design matrix, and reject samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from gpuvae import io
from gpuvae.cohort.table_reader import find_column
from gpuvae.errors import CohortError
from gpuvae.normative.dataset import SampleDataset
from gpuvae.store.contract import ColumnContract

MIN_CLASS_SIZE = 5  # unrelated reference participants
MIN_SITE_SIZE = 4  # likewise; holding one out leaves three for the site's variance
MIN_LOCAL_CONTROLS = 10  # at each site that a norm is adapted to
MISSING_CLASS = -1
# Ridge penalties, as prior sample sizes. The class penalty only resolves collinearity, since a
# shrunken class mean would inflate the deviations of every participant in a small class.
_CLASS_PENALTY = 0.01
_LINEAR_PENALTY = 4.0
_QUADRATIC_PENALTY = 20.0
# The accepted frame counts, relative to the site's shortest and longest reference sample.
_MIN_LENGTH_RATIO = 2 / 3
_MAX_LENGTH_RATIO = 2


def _read_column(column: ColumnContract, dataset: SampleDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's value or class index, and whether it is outside the contract."""
    if find_column(dataset.table, column.name) is None:
        raise CohortError(
            f"The norm adjusts for '{column.name}', so the participants table needs that column."
        )
    parsed = column.read(dataset.table, dataset.design.recipe.probe)
    return parsed.values, np.array(parsed.rejection_reasons) != ""


def _describe_small_class(name: str) -> str:
    return f"fewer than {MIN_CLASS_SIZE} reference participants have this {name}"


@dataclass(frozen=True)
class Covariate:
    """A column to adjust for, other than the site.

    Attributes:
        counts: The number of reference participants in each class. Empty if it is continuous.
        centre, spread: The reference group's mean and standard deviation. Saved under these names.
        is_quadratic: Whether a continuous covariate has a quadratic term.
    """

    column: ColumnContract
    counts: Sequence[int] = ()
    centre: float = 0
    spread: float = 1
    is_quadratic: bool = True

    @property
    def penalties(self) -> list[float]:
        """The ridge penalty of each of its columns in the design matrix."""
        if self.counts:
            return [_CLASS_PENALTY] * len(self.counts)
        return [_LINEAR_PENALTY, _QUADRATIC_PENALTY][: 1 + self.is_quadratic]

    def encode(self, dataset: SampleDataset) -> tuple[np.ndarray, np.ndarray]:
        """Return its centred design columns (n, d), and each sample's rejection reason or ""."""
        name = self.column.name
        values, is_outside = _read_column(self.column, dataset)
        if self.counts:
            is_class = values[:, None] == np.arange(len(self.counts))
            columns = is_class - np.divide(self.counts, sum(self.counts))
            is_outside |= is_class @ np.less(self.counts, MIN_CLASS_SIZE)
            reason = _describe_small_class(name)
        else:
            assert self.column.value_range
            low, high = self.column.value_range
            # The quadratic term is not extrapolated.
            linear, clipped = (
                np.array([values, values.clip(low, high)]) - self.centre
            ) / self.spread
            columns = np.c_[linear, clipped**2 - 1][:, : len(self.penalties)]
            reason = f"{name} is outside the reference group's range, {low:g} to {high:g}"
        return columns, np.select(
            [is_outside, np.isnan(values)], [reason, f"{name} is missing"], ""
        )


@dataclass(frozen=True, eq=False)
class Sites:
    """The sites: combinations of all site and equipment columns. No columns give one site.

    Attributes:
        levels: (n_sites, n_columns): class indices, or `MISSING_CLASS`.
        counts: (n_sites,): the unrelated reference participants.
        frame_ranges: (n_sites, 2): their minimum and maximum frame counts.
    """

    columns: tuple[ColumnContract, ...]
    levels: np.ndarray
    counts: np.ndarray
    frame_ranges: np.ndarray

    @property
    def names(self) -> list[str]:
        """Each site's classes, joined by " / ". The one site of a table without any is "all"."""
        return [
            " / ".join(
                "n/a" if level == MISSING_CLASS else column.classes[int(level)]
                for column, level in zip(self.columns, levels, strict=True)
            )
            or "all"
            for levels in self.levels
        ]

    def encode(self, dataset: SampleDataset, min_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return indicator columns (n, n_sites), and each sample's rejection reason or ""."""
        levels = np.empty((len(dataset.table), len(self.columns)))
        for index, column in enumerate(self.columns):
            values, is_unknown = _read_column(column, dataset)
            levels[:, index] = np.where(np.isnan(values) & ~is_unknown, MISSING_CLASS, values)
        indicators = (levels[:, None] == self.levels).all(axis=2)
        names = " and ".join(column.name for column in self.columns)
        shortest, longest = self.frame_ranges[indicators.argmax(axis=1)].T
        frames = dataset.frame_counts
        length_reasons = [
            f"its scans have {count:g} frames in all, and the reference group's at its site "
            f"{low:g} to {high:g}"
            for count, low, high in zip(frames, shortest, longest, strict=True)
        ]
        rules = [
            ((levels == MISSING_CLASS).all(axis=1) & bool(self.columns), f"{names} is missing"),
            (
                ~indicators.any(axis=1),
                f"fewer than {min_count} reference participants have this {names}. With "
                f"{MIN_LOCAL_CONTROLS} controls there, --norm and --reference adapt the norm to it",
            ),
            (
                (frames < _MIN_LENGTH_RATIO * shortest) | (frames > _MAX_LENGTH_RATIO * longest),
                length_reasons,
            ),
        ]
        conditions, reasons = zip(*rules, strict=True)
        return indicators, np.select(conditions, reasons, "")


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The encoded sites and covariates of n samples.

    Attributes:
        values: (n, d): an indicator for each site, then the covariates. Rejected rows are invalid.
        site_indices: (n,).
        rejection_reasons: (n,): why a sample's result would be biased, or "".
    """

    values: np.ndarray
    site_indices: np.ndarray
    rejection_reasons: np.ndarray


class _SavedCovariate(BaseModel):
    """A `Covariate` in a manifest, with its column's name."""

    name: str
    counts: tuple[int, ...] = ()
    centre: float = 0
    spread: float = 1
    is_quadratic: bool = True


class _SavedSites(BaseModel):
    """`Sites` in a manifest, with its columns' names."""

    columns: list[str]
    levels: list[list[int | float]]
    counts: list[int]
    frame_ranges: list[list[int | float]]


class CovariatesManifest(io.Manifest):
    """The entries of a manifest that restore a `CovariateModel`, with the contract's columns."""

    covariates: list[_SavedCovariate]
    sites: _SavedSites
    ignored_names: tuple[str, ...] = ()
    min_site_size: int = MIN_SITE_SIZE


@dataclass(frozen=True, eq=False)
class CovariateModel:
    """The sites and covariates that a normative model adjusts for.

    Attributes:
        ignored_names: `deviations.not_covariates`.
        min_site_size: The unrelated reference participants that a site needed.
    """

    sites: Sites
    covariates: tuple[Covariate, ...]
    ignored_names: tuple[str, ...] = ()
    min_site_size: int = MIN_SITE_SIZE

    @property
    def columns(self) -> tuple[ColumnContract, ...]:
        return (*(covariate.column for covariate in self.covariates), *self.sites.columns)

    @property
    def penalties(self) -> np.ndarray:
        """The ridge penalties (d,) of the design matrix's columns."""
        parts = (covariate.penalties for covariate in self.covariates)
        return np.concatenate([np.zeros(len(self.sites.counts)), *parts])

    def encode(self, dataset: SampleDataset) -> DesignMatrix:
        """Build the design matrix of `dataset`.

        Raises:
            CohortError: If the table lacks a column, or has it in other units or codes.
        """
        parts = [self.sites.encode(dataset, self.min_site_size)]
        parts += [covariate.encode(dataset) for covariate in self.covariates]
        columns, reasons = zip(*parts, strict=True)
        joined = ["; ".join(filter(None, row)) for row in zip(*reasons, strict=True)]
        values = np.hstack(columns, dtype=float)
        return DesignMatrix(values, columns[0].argmax(axis=1), np.array(joined, object))

    def to_manifest_fields(self) -> dict[str, Any]:
        """Return the keyword arguments for the fields of `CovariatesManifest`."""
        sites = self.sites
        return {
            "covariates": [
                _SavedCovariate(name=covariate.column.name, **vars(covariate))
                for covariate in self.covariates
            ],
            "sites": _SavedSites(
                columns=[column.name for column in sites.columns],
                levels=sites.levels.tolist(),
                counts=sites.counts.tolist(),
                frame_ranges=sites.frame_ranges.tolist(),
            ),
            "ignored_names": self.ignored_names,
            "min_site_size": self.min_site_size,
        }

    @classmethod
    def from_manifest(
        cls, manifest: CovariatesManifest, columns: Sequence[ColumnContract]
    ) -> "CovariateModel":
        """Restore a model from `manifest`, whose column names refer to `columns`."""
        by_name = {column.name: column for column in columns}
        covariates = tuple(
            Covariate(by_name[saved.name], **saved.model_dump(exclude={"name"}))
            for saved in manifest.covariates
        )
        saved = manifest.sites
        sites = Sites(
            tuple(by_name[name] for name in saved.columns),
            *map(np.array, (saved.levels, saved.counts, saved.frame_ranges)),
        )
        return cls(sites, covariates, manifest.ignored_names, manifest.min_site_size)
