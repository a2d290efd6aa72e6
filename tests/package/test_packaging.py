"""The build's choices, made among stand-ins for torch, so that nothing is compiled or fetched."""

import os
import runpy
import subprocess
import sys
import venv
from unittest import mock

import pytest
from support import ROOT

TORCH = """
import types
__version__ = "{}"
version = types.SimpleNamespace(cuda=None)
compiled_with_cxx11_abi = lambda: True
"""

PRINT_REQUIREMENT = """
import runpy, sys, unittest.mock
stub = unittest.mock.Mock(build_ext=object)
stub.setup = lambda install_requires, **_: print(install_requires[0])
sys.modules["setuptools"] = sys.modules["setuptools.command.build_ext"] = stub
runpy.run_path(sys.argv[1])
"""


def make_environment(folder, torch_version=None):
    """Returns the folder of its torch."""
    venv.create(folder, symlinks=True)
    torch = next(folder.glob("lib/*/site-packages")) / "torch"
    if torch_version:
        (torch / "utils").mkdir(parents=True)
        (torch / "__init__.py").write_text(TORCH.format(torch_version))
        (torch / "utils" / "cpp_extension.py").write_text("include_paths = library_paths = list")
    return torch


def torch_required(folder, **variables):
    """What setup.py prints in an environment of its own, under a shell that stands for uv."""
    make_environment(folder / "build")
    build = [folder / "build" / "bin" / "python", "-c", PRINT_REQUIREMENT, ROOT / "setup.py"]
    return subprocess.run(
        ["/bin/sh", "-c", '"$@" 2>&1; true', "uv", *build],
        cwd=folder,
        env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""), **variables},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.strip()


@pytest.mark.parametrize(
    ("prefix", "name", "version"),
    [
        ("miniconda3", "base", "2.10.0"),
        ("envs/train", "train", "2.9.1"),
        ("train", "{folder}/train", "2.9.1"),
    ],
)
def test_a_venv_comes_before_condas_base_and_after_its_other_environments(
    tmp_path, prefix, name, version
):
    make_environment(tmp_path / prefix, "2.9.1")
    make_environment(tmp_path / ".venv", "2.10.0")
    conda = {"CONDA_PREFIX": tmp_path / prefix, "CONDA_DEFAULT_ENV": name.format(folder=tmp_path)}
    assert torch_required(tmp_path, **conda) == f"torch=={version}"


def test_a_python_named_by_its_version_is_the_venvs_before_the_one_on_the_path(tmp_path):
    make_environment(tmp_path / "system", "2.9.1")
    make_environment(tmp_path / ".venv", "2.10.0")
    name = f"python3.{sys.version_info.minor}"
    assert torch_required(tmp_path, UV_PYTHON=name, PATH=tmp_path / "system/bin") == "torch==2.10.0"


def test_a_torch_is_found_where_there_is_no_setuptools(tmp_path):
    torch = make_environment(tmp_path / ".venv", "2.9.1")
    (torch / "utils" / "cpp_extension.py").write_text("import setuptools")
    assert torch_required(tmp_path) == "torch==2.9.1"


@pytest.mark.parametrize(("python", "has_it"), [((3, 10, 13), False), ((3, 11, 0), True)])
def test_a_wheel_leaves_out_a_torch_that_was_not_released_for_its_python(python, has_it):
    choose_variants = runpy.run_path(ROOT / "tools" / "build_wheel.py")["choose_variants"]
    with mock.patch.object(sys, "version_info", python):
        minors = {variant.torch for variant in choose_variants([])}
    assert "2.14" in minors
    assert ("2.15" in minors) == has_it
