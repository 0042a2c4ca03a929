"""Define and load the recipe: all settings of a run. docs/recipes.md documents each one."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gpuvae.errors import RecipeError, raise_if_problems, suggest_closest_match

MAX_RECIPE_BYTES = 1_000_000
MAX_MODALITIES = 4
_TEMPLATE_VOXEL_MM = 1.0
_REGISTRATION_VOXEL_MM = 2.0


def _split_list(value: object) -> object:
    """Convert a number or comma-separated text, such as `mean,raw` or `[mean, raw]`, to a list."""
    if isinstance(value, int | float):
        return [value]
    if isinstance(value, str):
        return [word.strip() for word in value.strip("[]").split(",") if word.strip()]
    return value


def _wrap_scalar(value: object) -> object:
    """Wrap a scalar in a list without splitting it, since a glob or label may contain commas."""
    if isinstance(value, str | int | float):
        return [] if value == "" else [value]
    return value


def _parse_path_or_ids(value: object) -> object:
    """Convert text to an absolute file path, and any other iterable to a list of ids."""
    if isinstance(value, str):
        return str(Path(value).expanduser().absolute()) if value else ""
    return [str(item) for item in value] if isinstance(value, Iterable) else value


type IntensityType = Literal["auto", "scanner", "measured", "sparse", "demeaned"]
NameList = Annotated[tuple[str, ...], BeforeValidator(_split_list)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**9)]
NonNegativeFloat = Annotated[float, Field(ge=0)]


class _Section(BaseModel):
    """A frozen group of settings that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


class CohortSettings(_Section):
    """Settings that select scan files and participants."""

    task: str = ""
    space: str = ""
    resolution: str = ""
    session: str = ""
    suffix: str = ""
    desc: str = ""
    echo: str = ""
    pattern: Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)] = ()
    where: str = ""
    exclude: Annotated[str | tuple[str, ...], BeforeValidator(_parse_path_or_ids)] = ""
    id_column: str = ""
    missing: NameList = ()
    skip_bad: bool = False


class PrepareSettings(_Section):
    """Settings for the store's registration, grid, mask, intensity types and frames."""

    # A field named `register` would shadow the method of pydantic's metaclass.
    model_config = ConfigDict(serialize_by_alias=True)

    registration: Annotated[Literal["auto", "affine", "none"], Field(alias="register")] = "auto"
    register_mm: Annotated[float, Field(ge=1, le=4)] | Literal["auto"] = "auto"
    voxel_mm: NonNegativeFloat | Literal["auto"] = "auto"
    values: IntensityType = "auto"
    other_values: Annotated[tuple[IntensityType, ...], BeforeValidator(_split_list)] = ()
    smooth_mm: NonNegativeFloat = 0.0
    mask: str = "auto"
    mesh: str = ""
    check_space: bool = True
    check_sharpness: bool = True
    max_frames: NonNegativeInt = 0
    window: NonNegativeInt = 0
    window_seconds: NonNegativeFloat = 0.0

    def get_intensity_type(self, modality_index: int) -> IntensityType:
        """Return the intensity type of a modality: `values` for 0, then `other_values`."""
        return (self.values, *self.other_values)[modality_index]

    @property
    def registration_voxel_mm(self) -> float:
        """The voxel size of registered scans: `register_mm`, or else 2 mm or a finer `voxel_mm`."""
        if self.register_mm != "auto":
            return self.register_mm
        if self.voxel_mm == "auto":
            return _REGISTRATION_VOXEL_MM
        return min(max(self.voxel_mm, _TEMPLATE_VOXEL_MM), _REGISTRATION_VOXEL_MM)

    @property
    def inferred_settings(self) -> dict[str, Any]:
        """By dotted key, the settings that `prepare` infers once, and that new scans reuse."""
        return {
            "prepare.register": self.registration,
            "prepare.register_mm": self.register_mm,
            "prepare.values": self.values,
            "prepare.other_values": self.other_values,
        }


class CleanSettings(_Section):
    """Settings for denoising and motion exclusion of 4D scans."""

    detrend: bool = True
    confounds: Literal["auto", "none", "simple", "scrubbing", "compcor"] = "auto"
    low_pass: NonNegativeFloat = 0.0
    high_pass: NonNegativeFloat = 0.0
    scrub_fd: NonNegativeFloat = 0.0
    max_mean_fd: NonNegativeFloat = 0.0

    def is_motion_excessive(self, mean_fd: float | None) -> bool:
        """Return whether `mean_fd` is known, and exceeds a `max_mean_fd` that is set."""
        return (mean_fd or 0) > self.max_mean_fd > 0

    @model_validator(mode="after")
    def _validate_passband(self) -> Self:
        if 0 < self.low_pass <= self.high_pass:
            raise ValueError("high_pass must be below low_pass, or no frequency is left")
        return self


class SplitSettings(_Section):
    """Settings for the cross-validation folds."""

    folds: int = Field(default=5, ge=1)
    test_fraction: float = Field(default=0.2, gt=0, le=0.5)
    leave_site_out: bool = False
    site: str = ""
    group: str = ""
    stratify: str = ""


class ModelSettings(_Section):
    """Settings for the VAE's architecture, views and loss."""

    architecture: str = "auto"
    prior: Literal["standard", "time"] = "standard"
    latent_dim: Annotated[int, Field(ge=1, le=8192)] | Literal["auto"] = "auto"
    views: NameList = ()
    noise: Literal["learned", "fixed"] = "learned"
    kl_weight: NonNegativeFloat = 0.1
    threshold: float = Field(default=0.05, ge=0, lt=1)


class TrainSettings(_Section):
    """Settings for the VAE's optimisation."""

    max_steps: NonNegativeInt = 0
    epochs: NonNegativeInt = 0
    batch_size: int = Field(default=32, ge=1, le=65536)
    batch_people: int = Field(default=0, ge=0, le=1024)
    learning_rate: float = Field(default=3e-3, gt=0)
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.95,
    )
    weight_decay: NonNegativeFloat = 0.01
    clip_norm: NonNegativeFloat = 1.0
    augment: bool = True
    held_back: Annotated[float, Field(ge=0, le=0.5)] | Literal["auto"] = "auto"
    patience: NonNegativeInt = 0
    start_from: str = ""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    feed: Literal["auto", "resident", "dali"] = "auto"


class ProbeSettings(_Section):
    """Settings for the targets, confounds and probes (classifiers and regressors)."""

    targets: NameList = ()
    measures: NameList = ()
    order: NameList = ()
    verbatim: NameList = ()
    positive: Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)] = ()
    probes: Annotated[NameList, Field(min_length=1)] = ("ridge",)
    kernel: Literal["linear", "rbf"] = "linear"
    lstm_epochs: int = Field(default=30, ge=1)
    confounds: NameList = ()
    not_confounds: NameList = ()
    segment_frames: NonNegativeInt | Literal["auto"] = "auto"
    permutations: int = Field(default=1000, ge=0, le=100_000)


class BaselineSettings(_Section):
    """Settings for the baseline models that the VAE is compared with."""

    models: NameList = ("chance", "pca", "untrained", "voxels", "confounds")
    pca: Literal["subspace", "incremental"] = "subspace"
    atlas: str = ""


class MapSettings(_Section):
    """Settings for the voxelwise maps."""

    percentile: float = Field(default=80.0, ge=0, lt=100)
    permutations: int = Field(default=200, ge=0, le=10_000)
    networks: Annotated[int, Field(ge=2, le=200)] | Literal["auto"] = "auto"


class DeviationSettings(_Section):
    """Settings for the normative model."""

    covariates: NameList = ()
    not_covariates: NameList = ()
    steps: int = Field(default=2000, ge=1, le=10**6)


class Recipe(_Section):
    """The configuration of a run, with every setting. Create one with `load_recipe`."""

    seed: NonNegativeInt = 0
    cohort: CohortSettings = CohortSettings()
    prepare: PrepareSettings = PrepareSettings()
    clean: CleanSettings = CleanSettings()
    split: SplitSettings = SplitSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    probe: ProbeSettings = ProbeSettings()
    baselines: BaselineSettings = BaselineSettings()
    maps: MapSettings = MapSettings()
    deviations: DeviationSettings = DeviationSettings()

    def to_toml(self) -> str:
        """Return every setting as a TOML document."""
        return tomli_w.dumps(self.model_dump())


type RecipeLike = Recipe | str | Path | Mapping[str, Any]
type Settings = Mapping[str, Any] | Iterable[str]

BUILTIN_RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "thesis": {
        # 15 frames at TR 0.735, and 5 at TR 2.
        "prepare": {"mask": "none", "window_seconds": 10.8},
        "clean": {"detrend": False, "confounds": "none"},
        "split": {"folds": 1},
        "model": {
            "architecture": "resnet",
            "latent_dim": 256,
            "views": ["raw"],
            "noise": "fixed",
            "kl_weight": 1.0,
        },
        "train": {
            "epochs": 100,
            "batch_people": 4,
            "learning_rate": 5e-4,
            "schedule": "constant",
            "betas": [0.9, 0.999],
            "weight_decay": 0.0,
            "clip_norm": 0.0,
            "augment": False,
            "held_back": 0.1,
            "patience": 20,
        },
        "probe": {"probes": ["msvm", "svm", "mknn", "knn", "lstm"]},
        "baselines": {"models": ["chance", "pca", "confounds"], "pca": "incremental"},
    },
}
# Of each pair, the second would silently override the first.
_OVERRIDDEN_BY = {
    "train.batch_size": "train.batch_people",
    "prepare.window_seconds": "prepare.window",
}


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of nested `settings`, with paths as strings."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value) if isinstance(value, Path) else value


DEFAULTS = dict(flatten_settings(Recipe().model_dump()))


def _read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML recipe file at `path`, or raise RecipeError."""
    if not path.is_file():
        raise RecipeError(
            f"The recipe '{path}' is neither a file nor one of {', '.join(BUILTIN_RECIPES)}."
        )
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise RecipeError(f"{path} is past the limit of {MAX_RECIPE_BYTES:,} bytes for a recipe.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RecipeError(f"{path} is not valid TOML in UTF-8: {error}.") from error


def parse_setting(setting: str) -> tuple[str, Any]:
    """Parse `key=value` into (key, value). The value is TOML, or else a plain string."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise RecipeError(f"Expected key=value, found '{setting}'.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text
    return key, value


def _format_validation_errors(error: ValidationError) -> list[str]:
    """Return one message for each setting that failed validation."""
    by_key: dict[str, list[Any]] = {}
    for detail in error.errors():
        by_key.setdefault(".".join(map(str, detail["loc"][:2])), []).append(detail)
    return [
        f"The setting {key} cannot be {details[0]['input']!r}: "
        f"{'; or '.join(detail['msg'].removeprefix('Value error, ') for detail in details)}."
        for key, details in by_key.items()
    ]


def normalize_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings`, a mapping or `key=value` strings, as a flat dict with dotted keys."""
    if not isinstance(settings, Mapping):
        settings = dict(map(parse_setting, [settings] if isinstance(settings, str) else settings))
    return dict(flatten_settings(settings))


def load_recipe(recipe: RecipeLike = "default", settings: Settings = ()) -> Recipe:
    """Load a recipe (a run's configuration), and apply the overrides in `settings`.

    Args:
        recipe: `default`, `thesis`, a TOML file or a `Recipe`.
        settings: `{"train.max_steps": 100}`, or as on the command line, `["train.max_steps=100"]`.

    Raises:
        RecipeError: The file is unreadable, or a setting is unknown or invalid.
    """
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump()
    elif not isinstance(recipe, Mapping):
        recipe = (
            BUILTIN_RECIPES[str(recipe)]
            if recipe in BUILTIN_RECIPES
            else _read_toml(Path(recipe).expanduser())
        )
    changes = normalize_settings(settings)
    cleared = {other: 0 for key, other in _OVERRIDDEN_BY.items() if key in changes}
    flat = dict(flatten_settings(recipe)) | cleared | changes
    unknown = [key for key in flat if key not in DEFAULTS]
    raise_if_problems(
        [f"Unknown setting '{k}'.{suggest_closest_match(k, DEFAULTS)}" for k in unknown],
        RecipeError,
    )
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Recipe.model_validate(nested)
    except ValidationError as error:
        raise RecipeError("\n".join(_format_validation_errors(error))) from error
