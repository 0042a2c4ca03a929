"""Parsing, validation and serialisation of recipes."""

import pytest

import gpuvae as gv
from gpuvae.errors import RecipeError


def test_values_are_parsed_as_toml_and_bare_words_as_strings():
    recipe = gv.load_recipe(
        settings=["seed=3", "model.prior=time", 'model.views=["raw"]', "cohort.resolution=2"]
    )
    assert (recipe.seed, recipe.model.prior, recipe.model.views) == (3, "time", ("raw",))
    assert recipe.cohort.resolution == "2"


@pytest.mark.parametrize("text", ["mean,raw", "[mean, raw]", '["mean", "raw"]'])
def test_lists_accept_comma_separated_and_bracketed_syntax(text):
    assert gv.load_recipe(settings=[f"model.views={text}"]).model.views == ("mean", "raw")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.max_step=5", "Did you mean 'train.max_steps'"),
        ("model.latent_dim=-1", "model.latent_dim cannot be -1"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("seed", "key=value"),
    ],
)
def test_invalid_setting_error_names_the_key(setting, message):
    with pytest.raises(RecipeError, match=message):
        gv.load_recipe(settings=[setting])


@pytest.mark.parametrize("name", ["default", "thesis"])
@pytest.mark.parametrize(("byte_order_mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_recipe_round_trips_through_toml(tmp_path, name, byte_order_mark, newline):
    recipe = gv.load_recipe(name, {"probe.targets": ["größe, in cm"]})
    (tmp_path / "r.toml").write_text(byte_order_mark + recipe.to_toml(), "utf-8", newline=newline)
    assert gv.load_recipe(tmp_path / "r.toml") == recipe


def test_invalid_recipe_file_error_names_the_line(tmp_path):
    (tmp_path / "r.toml").write_text("seed = 1\n[model]\nprior = time\n")
    with pytest.raises(RecipeError, match="line 3"):
        gv.load_recipe(tmp_path / "r.toml")


def test_batch_size_overrides_batch_people_of_the_thesis_recipe():
    assert gv.load_recipe("thesis").train.batch_people == 4
    assert gv.load_recipe("thesis", ["train.batch_size=8"]).train.batch_people == 0


@pytest.mark.parametrize(
    ("setting", "choice"),
    [
        ("model.architecture", "'patch' or 'resnet'"),
        ("model.views", "'fluctuation'"),
        ("probe.probes", "'ridge'"),
        ("baselines.models", "'pca'"),
    ],
)
def test_unknown_component_error_lists_the_choices(cohort, setting, choice):
    (problem,) = gv.check(cohort, settings={setting: "unet"}).problems
    assert f"{setting} cannot be 'unet'" in problem
    assert choice in problem
