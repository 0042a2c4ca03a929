"""The Slurm job array script, the container's launcher and the Dockerfile's inputs."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_command(command, environment):
    """Return the lines that `command` prints. It must succeed."""
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


@pytest.mark.parametrize(("participant_count", "task_count"), [(1, 1), (4, 2), (5, 3)])
def test_job_array_covers_each_participant_once_and_preserves_options(
    tmp_path, participant_count, task_count
):
    dataset, subjects = tmp_path / "my data", [f"sub-{n}" for n in range(participant_count)]
    for subject in subjects:
        (dataset / subject).mkdir(parents=True)
    (dataset / "sub-0.html").touch()  # fMRIPrep's report
    save_job = f'echo "$@" > "{tmp_path}/$name.flags"; cat > "{tmp_path}/$name.sh"; echo "77;c"'
    write_script(tmp_path / "bin/sbatch", f"name=$(echo $@ | grep -o 'gpuvae-[a-z]*'); {save_job}")
    write_script(tmp_path / "bin/gpuvae-bids", 'printf "%s\\n" "$@"')
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PARTICIPANTS_PER_TASK": "2"}
    directories = [str(dataset), str(tmp_path / "out")]
    options = ["--where", "group == 'a' and `my age` > 3", "--pattern", "*/{id}$x.nii"]
    run_command([ROOT / "pipelines/bids_array.sh", *directories, *options], environment)
    assert f"--array 0-{task_count - 1} " in (tmp_path / "gpuvae-participant.flags").read_text()
    assert "--dependency afterany:77 " in (tmp_path / "gpuvae-group.flags").read_text()
    prefix, labels = [*directories, "participant", *options, "--participant-label"], []
    for index in range(task_count):
        task_environment = environment | {"SLURM_ARRAY_TASK_ID": str(index)}
        arguments = run_command(["bash", tmp_path / "gpuvae-participant.sh"], task_environment)
        assert arguments[: len(prefix)] == prefix
        labels += arguments[len(prefix) :]
    assert labels == subjects
    arguments = run_command(["bash", tmp_path / "gpuvae-group.sh"], environment)
    assert arguments == [*directories, "group", *options]


@pytest.mark.parametrize("has_home", [True, False])
def test_container_launcher_provides_a_writable_home(tmp_path, has_home):
    write_script(tmp_path / "venv/bin/gpuvae", 'printf "%s\\n" "$HOME" "${PYTHONPATH-unset}" "$@"')
    (tmp_path / "gpuvae").symlink_to(ROOT / "pipelines/container-launcher.sh")
    home = tmp_path / ("venv" if has_home else "unmounted")
    variables = {"GPUVAE_VENV": tmp_path / "venv", "HOME": home, "TMPDIR": tmp_path}
    environment = variables | {"PATH": os.environ["PATH"], "PYTHONPATH": "host"}
    actual_home, *rest = run_command([tmp_path / "gpuvae", "two words"], environment)
    assert rest == ["unset", "two words"]
    assert Path(actual_home).is_dir()
    assert Path(actual_home).parent == tmp_path
    assert (Path(actual_home) == home) == has_home


def test_dockerfile_copies_only_existing_files_that_the_build_context_includes():
    included = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    sources = re.findall(r"^COPY (\S+) ", DOCKERFILE, re.MULTILINE)
    assert sorted(sources) == sorted(included)
    assert all((ROOT / source).exists() for source in sources)


def test_dockerfile_agrees_with_the_project_and_the_conda_environment():
    environment = (ROOT / "environment.yml").read_text()
    assert re.search(r"torch==\S+", environment)[0] in DOCKERFILE
    python_version = re.search(r"python=(\S+)", environment)[1]
    assert f"FROM python:{python_version}-" in DOCKERFILE
    assert set(re.findall(r"--extra (\w+)", DOCKERFILE)) <= PROJECT["optional-dependencies"].keys()
    assert re.search(r'ENTRYPOINT \["(.+)"\]', DOCKERFILE)[1] in PROJECT["scripts"]
