"""The manual's examples run, and its settings and links match the project."""

import pkgutil
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import typer

import gpuvae as gv
from gpuvae import cli
from gpuvae.cli import bids
from gpuvae.config.recipe import BUILTIN_RECIPES, DEFAULTS, flatten_settings
from tests.docs_support import INPUT_WRITERS
from tests.support import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
# The programs that a test cannot run, by page. `validate_external_command` checks their arguments.
EXTERNAL_PROGRAMS = {
    "README.md": {"make"},
    "gpus.md": {"conda"},
    "clusters.md": {"pipelines/bids_array.sh", "docker", "apptainer", "torchrun", "sbatch"},
    "performance.md": {"python"},
}
SHORT_RUN_SETTINGS = {
    "train.max_steps": 2,
    "probe.permutations": 20,
    "maps.permutations": 20,
    "deviations.steps": 4,
}


def find_examples(page_name):
    """Return (language, code) for each code block of a page, except Sphinx directives."""
    blocks = re.findall(r"^ *```(.*?)\n(.*?)^ *```", PAGES[page_name].read_text(), re.M | re.S)
    return [(language, code) for language, code in blocks if not language.startswith("{")]


def parse_commands(code):
    lines = code.replace("\\\n", "").splitlines()
    return [command for line in lines if (command := shlex.split(line, comments=True))]


def write_missing_inputs(paths):
    """Write each of `paths` that is a known input, or lies in one, unless it exists."""
    required = {name for name in INPUT_WRITERS for path in paths if Path(path).is_relative_to(name)}
    for name, write_input in INPUT_WRITERS.items():
        if name in required | {"scans"} and not Path(name).exists():
            write_input(Path(name).absolute())


def parse_arguments(application, arguments):
    """Raise unless the Typer `application` accepts `arguments`. Nothing is run."""
    command = typer.main.get_command(application)
    if application is cli.app:
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context(command.name, arguments)


def validate_external_command(command):
    """Assert that the project's files, targets and options in `command` exist."""
    match command:
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M)
        case ["conda", "env", "create", "--file", path]:
            assert (ROOT / path).is_file()
        case ["conda", "activate", name]:
            assert f"name: {name}\n" in (ROOT / "environment.yml").read_text()
        case ["torchrun", "--standalone", "--nproc-per-node", _, "-m", "gpuvae", *arguments]:
            parse_arguments(cli.app, arguments)
        case ["sbatch", script, *arguments]:
            assert (ROOT / script).is_file()
            parse_arguments(cli.app, ["run", *arguments])
        case ["pipelines/bids_array.sh" as script, bids_directory, output_directory, *options]:
            assert (ROOT / script).is_file()
            parse_arguments(bids.app, [bids_directory, output_directory, "group", *options])
        case ["docker" | "apptainer", "build" | "save", *_]:
            assert shlex.join(command) in (ROOT / "Dockerfile").read_text()
        case ["apptainer", "run", "--nv", _, *arguments]:
            parse_arguments(bids.app, arguments)
        case ["apptainer", "exec", "--nv", _, "gpuvae", *arguments]:
            parse_arguments(cli.app, arguments)
        case ["python", "-m", module, *arguments]:
            path = ROOT.joinpath(*module.split("."))
            source = (
                path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
            ).read_text()
            assert all(f'"{word}"' in source for word in arguments if word.startswith("--"))
        case _:
            pytest.fail(f"No validation is defined for {shlex.join(command)}")


def run_command(command, monkeypatch):
    """Run `command` in this process, through its entry point, and assert that it succeeds."""
    write_missing_inputs(
        [word for index, word in enumerate(command) if command[index - 1] != "--out"]
    )
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(SystemExit) as exit_info:
        pkgutil.resolve_name(ENTRY_POINTS[command[0]])()
    assert exit_info.value.code == 0, shlex.join(command)


def run_examples(page_name, monkeypatch):
    """Run a page's examples in order, in the working directory."""
    namespace = {}
    for language, code in find_examples(page_name):
        if language == "python":
            write_missing_inputs(re.findall(r'"(.*?)"', code))
            exec(compile(code, page_name, "exec"), namespace)
        elif language == "toml":
            gv.load_recipe(tomllib.loads(code))
        else:
            assert language == "sh"
            for command in parse_commands(code):
                if command[0] in ENTRY_POINTS:
                    run_command(command, monkeypatch)
                else:
                    validate_external_command(command)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Return the directory in which all pages share their inputs, stores and runs."""
    return tmp_path_factory.mktemp("examples")


@pytest.fixture
def short_recipes(monkeypatch):
    """Shorten the built-in recipes, so that the examples need no settings for speed."""
    overrides = {
        "default": {"split.folds": 2, "prepare.register_mm": 4},
        "thesis": {"probe.probes": ["msvm"]},
    }
    for name, recipe in BUILTIN_RECIPES.items():
        settings = dict(flatten_settings(recipe)) | SHORT_RUN_SETTINGS | overrides[name]
        monkeypatch.setitem(BUILTIN_RECIPES, name, settings)


@pytest.mark.usefixtures("short_recipes")
@pytest.mark.parametrize(
    "page_name",
    [
        pytest.param(name, marks=[pytest.mark.draws] if name == "outputs.md" else [])
        for name in PAGES
        if find_examples(name) and name != "tutorial.md"
    ],
)
def test_examples_run(page_name, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    run_examples(page_name, monkeypatch)


@pytest.mark.draws
def test_tutorial_produces_its_documented_results(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples("tutorial.md", monkeypatch)
    verdicts = gv.Run("runs/study").table("verdicts")
    assert verdicts["verdict"].tolist() == ["predicted", "confounded", "no evidence"]
    output = capsys.readouterr().out
    assert output.index("age: The scans predict it") < output.index("Report: runs/study")
    scores = pd.read_csv("runs/clinic/scores.tsv", sep="\t")
    assert scores.query("primary and metric == 'mae'")["value"].item() < 7
    p_values = pd.read_csv("runs/clinic-maps/deviations.tsv", sep="\t")["p_value"]
    assert (p_values[:4] <= 0.05).all()
    assert (p_values[4:] <= 0.05).sum() <= 2


@pytest.mark.parametrize("page_name", PAGES)
def test_only_listed_programs_are_not_run(page_name):
    programs = {
        command[0]
        for language, code in find_examples(page_name)
        if language == "sh"
        for command in parse_commands(code)
    }
    assert programs - set(ENTRY_POINTS) == EXTERNAL_PROGRAMS.get(page_name, set())


def test_inline_make_and_benchmark_commands_exist():
    text = "".join(page.read_text() for page in PAGES.values())
    commands = re.findall(r"`((?:make|python -m) [^`]+)`", text)
    assert commands
    for command in commands:
        validate_external_command(shlex.split(command))


def test_every_public_name_is_in_the_reference():
    assert set(re.findall(r":: gpuvae\.(\w+)", PAGES["api.md"].read_text())) == set(gv.__all__)


def test_every_setting_is_documented_with_its_default():
    rows = re.findall(r"^\| (`.+?`) \| `(.*?)` \|", PAGES["recipes.md"].read_text(), re.M)
    documented = {
        key: tomllib.loads(f"value = {default}")["value"]
        for keys, default in rows
        for key in re.findall(r"`(.+?)`", keys)
    }
    assert documented == {k: list(v) if isinstance(v, tuple) else v for k, v in DEFAULTS.items()}


def test_relative_links_resolve():
    links = [
        (page, link)
        for page in PAGES.values()
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
