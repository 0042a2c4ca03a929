"""Recipes are validated against the names of components, without their implementations."""

import subprocess
import sys

from gpuvae.config import components
from gpuvae.latents.baselines import ATLAS, BASELINES
from gpuvae.networks import ARCHITECTURES
from gpuvae.probes import PROBES
from gpuvae.views import VIEWS


def test_every_valid_name_has_a_matching_implementation():
    assert set(components.ARCHITECTURE_NAMES) == set(ARCHITECTURES)
    assert {*components.BASELINE_NAMES, ATLAS} == set(BASELINES)
    assert {name: spec.traits for name, spec in VIEWS.items()} == components.VIEW_TRAITS
    needs_time = {name: probe.feature_purpose == "series" for name, probe in PROBES.items()}
    assert needs_time == components.PROBE_NEEDS_TIME


def test_check_does_not_import_torch(scans):
    arguments = ["check", scans, "--target", "age", "--set", "probe.confounds=sex"]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpuvae", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "age by confounds alone" in result.stdout
    assert "pandas" in imported
    assert "torch" not in imported
