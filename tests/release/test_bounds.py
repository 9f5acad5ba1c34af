"""pyproject.toml allows no JAX, Flax, Orbax or CUDA compiler beyond those that .ci/run installs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = ("3.11", "3.12", "3.13")
COMPILERS = {"cuda12": ["nvidia-cuda-nvcc-cu12"], "cuda13": ["nvidia-cuda-nvcc", "nvidia-nvvm"]}


def on_python(python, lines):
    """The requirements that apply there, by name."""
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    parsed = [Requirement(line) for line in lines if not line.startswith("#")]
    return {each.name: each for each in parsed if not each.marker or each.marker.evaluate(environment)}


def pins(python, file):
    lines = (ROOT / f"requirements/{file}.txt").read_text().splitlines()
    return {name: bound(each, "==") for name, each in on_python(python, lines).items()}


def bound(requirement, *operators):
    found = [Version(each.version) for each in requirement.specifier if each.operator in operators]
    assert len(found) == 1, f"{requirement} needs one of {operators}"
    return found[0]


@pytest.mark.parametrize("name", ["jax", "flax", "orbax-checkpoint"])
@pytest.mark.parametrize("python", PYTHONS)
def test_a_range_begins_and_ends_at_versions_that_ci_runs(python, name):
    allowed, newest = on_python(python, PROJECT["dependencies"])[name], pins(python, "run")
    oldest = newest if python == "3.11" else newest | pins(python, "cuda13-oldest-compile")
    assert (bound(allowed, "==", ">="), bound(allowed, "==", "<=")) == (oldest[name], newest[name])


@pytest.mark.parametrize("extra", COMPILERS)
def test_an_extra_ends_at_the_plugin_and_the_compilers_that_ci_compiles_with(extra):
    allowed = on_python("3.12", PROJECT["optional-dependencies"][extra])
    compiled = pins("3.12", f"{extra}-compile")
    assert allowed["jax"].extras == {extra}
    assert compiled[f"jax-{extra}-plugin"] == compiled[f"jax-{extra}-pjrt"] == pins("3.12", "run")["jax"]
    for name in COMPILERS[extra]:
        assert bound(allowed[name], "==", "<=") == compiled[name]


@pytest.mark.parametrize("python", PYTHONS)
def test_every_dependency_has_an_end_and_the_lock_lies_within_it(python):
    locked = pins(python, "run")
    for name, allowed in on_python(python, PROJECT["dependencies"]).items():
        assert bound(allowed, "==", "<=", "<") >= locked[name] and locked[name] in allowed.specifier, name


def test_ci_installs_each_set_of_compilers():
    script = (ROOT / ".ci/run").read_text()
    files = sorted(path.name for path in ROOT.glob("requirements/*-compile.txt"))
    assert len(files) == 3 and [name for name in files if f"requirements/{name}" not in script] == []
