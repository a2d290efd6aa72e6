import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import library, run_python, run_script

import mtc_loader
from mtc_loader._extension import _C, VARIANT

MINOR = ".".join(torch.__version__.split(".")[:2])
BACKEND = f"cu{torch.version.cuda.split('.')[0]}" if torch.version.cuda else "cpu"

# A failed import leaves nothing behind, so one process can pose as several builds of torch.
IMPORT_BESIDE = """
import json, sys, torch
for torch.__version__, torch.version.cuda in json.loads(sys.argv[1]):
    try:
        import mtc_loader
    except ImportError as error:
        print(error)
    else:
        print(mtc_loader._C.__file__, mtc_loader.start_copy([torch.ones(2)], "cpu").get())
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package with no binary, which a new process finds first."""
    monkeypatch.chdir(tmp_path)
    built = shutil.ignore_patterns("_C.*.so", "_binaries", "_build.json")
    return shutil.copytree(Path(mtc_loader.__file__).parent, tmp_path / "mtc_loader", ignore=built)


def add_variants(package, *names):
    """Their binaries are empty files."""
    for name in names:
        (package / "_binaries" / name).mkdir(parents=True)
        (package / "_binaries" / name / Path(_C.__file__).name).touch()


def import_beside(*torches):
    """A line for each pair of torch's version and its CUDA's."""
    return run_python("-c", IMPORT_BESIDE, json.dumps(torches)).stdout.splitlines()


def test_a_source_tree_that_was_not_built_says_so(package):
    (line,) = import_beside(("2.11.0", None))
    assert line.startswith(f"{package} is a source tree that has not been built")


def test_a_torch_that_was_upgraded_since_a_source_build_is_named_with_the_cure(package):
    (package / "_build.json").write_text('{"torch": "2.11.0"}')
    (line,) = import_beside(("2.11.1", None))
    assert "torch 2.11.0, and torch 2.11.1 is installed. Rebuild it: pip install" in line


def test_a_wheel_tries_the_binary_of_the_minor_and_back_end_and_names_the_cure(package):
    wanted = {
        ("2.9.0+cu126", "12.6"): "2.9-cu12",
        ("2.9.1+cu128", "12.8"): "2.9-cu12",
        ("2.9.1+cu130", "13.0"): "2.9-cu13",
        ("2.10.0", "13.2"): "2.10-cu13",
        ("2.10.0+cpu", None): "2.10-cpu",
        ("2.10.0.post100", None): "2.10-cpu",
    }
    add_variants(package, *set(wanted.values()))
    for variant, line in zip(wanted.values(), import_beside(*wanted), strict=True):
        assert re.search(f"does not load .*/_binaries/{variant}/_C.* run: pip install", line)


def test_a_wheels_binary_serves_a_later_patch_release(package):
    add_variants(package, f"{MINOR}-{BACKEND}", f"{MINOR}-cu11", f"2.1-{BACKEND}")
    folder = package / "_binaries" / f"{MINOR}-{BACKEND}"
    binary = shutil.copy(_C.__file__, folder)
    for shipped in package.glob("libmtc_tbb.so"):
        (folder / shipped.name).symlink_to(shipped)  # A source build looks in its own folder.
    assert import_beside((f"{MINOR}.7", torch.version.cuda)) == [f"{binary} [tensor([1., 1.])]"]


def test_a_wheel_and_a_source_build_in_one_folder_are_refused(package):
    add_variants(package, "2.11-cpu")
    (package / "_build.json").write_text('{"torch": "2.10.0"}')
    for line in import_beside(("2.11.0", None), ("2.10.0", None)):
        assert line.startswith(f"{package} holds both a wheel and a source build")


def test_a_wheel_has_the_licences_of_what_it_holds():
    if not VARIANT:
        pytest.skip("needs an installed wheel")
    for name in ("oneTBB", "pybind11", "PyTorch"):
        notice = Path(mtc_loader.__file__).with_name(f"{name}-LICENSE.txt")
        assert b"Redistributions" in notice.read_bytes()


def test_a_torch_with_no_binary_is_told_those_there_are_and_how_to_build(package):
    add_variants(package, "2.10-cu13", "2.9-cu13", "2.10-cpu")
    torches = [
        ("2.1.0", "13.0"),
        ("2.11.0+cu130", "13.0"),
        ("2.10.0+cu128", "12.8"),
        ("2.9.0+cpu", None),
        ("2.10.0.dev20251101+cu130", "13.0"),
        ("2.10.0a0+b558c98.nv25.11", "13.0"),
    ]
    for (version, _), line in zip(torches, import_beside(*torches), strict=True):
        assert f"no binary for torch {version} " in line
        assert ": 2.9-cu13, 2.10-cpu, 2.10-cu13. " in line
        assert "from source: pip install" in line


@pytest.mark.parametrize("imports", ["mtc_loader, numba", "numba, mtc_loader"])
def test_numba_keeps_the_threading_layer_that_it_has_without_us(imports, monkeypatch):
    library("numba")
    monkeypatch.delenv("NUMBA_THREADING_LAYER_PRIORITY", raising=False)
    program = "import {}; numba.get_num_threads(); print(numba.threading_layer())"
    alone = run_python("-c", program.format("torch, numba")).stdout
    assert run_python("-c", program.format(imports)).stdout == alone


def test_numba_on_onetbb_still_works_in_a_worker_beside_our_threads():
    library("numba")
    script = """
        import numba, numpy as np

        @numba.njit(parallel=True)
        def total(values):
            return values.sum()

        class Sums:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return total(np.ones(100_000))

        assert total(np.ones(9)) == 9 and numba.threading_layer() == "tbb"
        start_copy(np.ones(4 * MIB), "cpu").get()
        assert "mtc_engine" in native_thread_names()
        assert list(worker_loader(Sums(), timeout=30)) == [100_000] * 2
    """
    assert "Unable to join" not in run_script(script, NUMBA_THREADING_LAYER="forksafe").stderr


def test_a_torch_for_amds_gpus_is_not_told_to_install_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    with pytest.raises(RuntimeError, match="AMD's GPUs"):
        mtc_loader.start_copy([torch.ones(1)], "cuda:77")  # No other test meets this cached check.
