"""Drives CMake, compiling against the torch that the user already has.

For tools/build_wheel.py it packs the binaries in MTC_LOADER_BINARIES instead.
"""

import importlib.metadata
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
OLDEST_TORCH = (2, 9)
BINARIES = os.environ.get("MTC_LOADER_BINARIES")

DESCRIBE_TORCH = """
import json, sys, torch
root = torch.__path__[0]
try:
    from torch.utils import cpp_extension
except ImportError:  # It needs setuptools, which torch 2.9 does not require before Python 3.12.
    include, lib = [f"{root}/include"], [f"{root}/lib"]
else:
    include, lib = cpp_extension.include_paths(), cpp_extension.library_paths()
print(json.dumps({
    "python": sys.implementation.cache_tag,
    "version": torch.__version__,
    "cuda": torch.version.cuda,
    "abi": int(torch.compiled_with_cxx11_abi()),
    "root": root,
    "include": include,
    "lib": lib,
}))
"""


def describe_torch(python: str | Path, hidden: tuple[str, ...] = ()) -> dict[str, Any] | None:
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    command = [python, "-c", DESCRIBE_TORCH]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    torch = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None
    return torch if torch and torch["python"] == sys.implementation.cache_tag else None


def installers_python() -> Path | None:
    """The interpreter that the front end installs for, where it builds in a venv of its own.

    No standard tells a build that, and uv passes on no variable that does. Its documented ways,
    `--no-build-isolation` and `extra-build-dependencies`, are the user's to set, and without them a
    plain `uv pip install .` would replace the user's torch. So this follows uv's order of search in
    the parent process. Nothing else in the build reads /proc.
    """
    parent = Path("/proc", str(os.getppid()))
    try:
        words = (
            os.fsdecode((parent / "cmdline").read_bytes()).replace("--python=", "-p\0").split("\0")
        )
        entries = os.fsdecode((parent / "environ").read_bytes()).split("\0")
        folder = (parent / "cwd").readlink()
    except OSError:
        return None
    variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    flags = [value for flag, value in itertools.pairwise(words) if flag in ("-p", "--python")]
    asked = flags[-1] if flags else variables.get("UV_PYTHON", "")
    names = words[:1] if Path(words[0]).name.startswith("python") and not flags else []
    # uv reads python3.12 as a version, which it seeks in the environments before the PATH.
    version = re.fullmatch(r"(?:python)?(\d[\d.]*)", asked)
    names += [] if version else [asked]
    if "--system" not in words and "UV_SYSTEM_PYTHON" not in variables:
        sources = ("UV_INTERNAL__PARENT_INTERPRETER", "VIRTUAL_ENV")
        names += [variables.get(source, "") for source in sources]
        # conda's base is not named after its folder, and counts as the system's Python.
        conda = variables.get("CONDA_PREFIX", "")
        if variables.get("CONDA_DEFAULT_ENV", conda) in (conda, Path(conda).name):
            names.append(conda)
        names += [str(place / ".venv") for place in (folder, *folder.parents)]
    names += [f"python{version[1]}"] if version else []
    for name in filter(None, [*names, "python3"]):
        on_path = shutil.which(name, path=variables.get("PATH")) or name
        for candidate in (folder / name / "bin" / "python", folder / on_path):
            if candidate.is_file():
                return candidate
    return None


def find_torch() -> dict[str, Any] | None:
    """The user's torch, which build isolation hides, or else one that was fetched for the build."""
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    torch = describe_torch(sys.executable, isolation)
    if torch is None and (python := installers_python()):
        torch = describe_torch(python, isolation)
    torch = torch or describe_torch(sys.executable)
    if torch and tuple(map(int, torch["version"].split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        sys.exit(f"mtc_loader needs torch {oldest} or later, and found {torch['version']}.")
    return torch


def cuda_major(toolkit: Path) -> str | None:
    nvcc = toolkit / "bin" / "nvcc"
    if not os.access(nvcc, os.X_OK):
        return None
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)", banner.stdout)
    return release[1] if release else None


def find_toolkit(torch: dict[str, Any]) -> Path | None:
    """A CUDA Toolkit of torch's major version, or None for a build without the CUDA back end."""
    if torch["cuda"] is None or os.environ.get("MTC_LOADER_CUDA") == "0":
        return None
    major = torch["cuda"].split(".")[0]
    if home := os.environ.get("CUDA_HOME"):
        places = [Path(home)]
    else:
        places = [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
        places += [Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob(f"cuda-{major}*"))]
    places.append(Path(torch["root"]).parent / "nvidia" / f"cu{major}")
    toolkit = next((place for place in places if cuda_major(place) == major), None)
    has_gpu = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
    if toolkit is None and (has_gpu or os.environ.get("MTC_LOADER_CUDA") == "1"):
        wheels = f"run `pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch['cuda']}.*'`, or "
        sys.exit(
            f"torch was built for CUDA {torch['cuda']}, and no CUDA Toolkit {major}.x was found. "
            f"To get one, {wheels if int(major) >= 13 else ''}install NVIDIA's and set CUDA_HOME. "
            "To build for the CPU alone, set MTC_LOADER_CUDA=0."
        )
    return toolkit


def installed_file(distribution: str, name: str) -> Path:
    files = importlib.metadata.files(distribution) or []
    return Path(next(file for file in files if file.name == name).locate()).resolve()


def include_dirs(torch: dict[str, Any]) -> list[str]:
    # conda keeps torch's headers under the prefix, and no pybind11 among them.
    candidates = [*torch["include"], str(Path(torch["root"]).parents[3] / "include")]
    found = next(path for path in candidates if Path(path, "c10").is_dir())
    folders = [found, f"{found}/torch/csrc/api/include"]
    if not Path(found, "pybind11").is_dir():
        folders.append(str(installed_file("pybind11", "pybind11.h").parents[1]))
    return folders


def require_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))[0]
    if shutil.which(compiler) is None:
        sys.exit(
            f"mtc_loader needs a C++20 compiler, and `{compiler}` was not found. Install one, "
            "for example with `apt-get install g++`, or set CXX."
        )


def copy_tbb_notices(package: Path) -> None:
    for name in ("LICENSE.txt", "third-party-programs.txt"):
        shutil.copyfile(installed_file("tbb", name), package / f"oneTBB-{name}")


class PackBinaries(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath("mtc_loader._C")).parent
        shutil.copytree(BINARIES, package, dirs_exist_ok=True)
        copy_tbb_notices(package)


class CMakeBuild(build_ext):
    def run(self) -> None:
        require_compiler()
        if TORCH is None:
            sys.exit("mtc_loader compiles against torch. Run `pip install torch` first.")
        package = Path(self.get_ext_fullpath("mtc_loader._C")).resolve().parent
        folder = Path(os.environ.get("MTC_LOADER_BUILD_DIR", self.build_temp)).resolve()
        # Intel builds oneTBB for x86-64 alone.
        ships_tbb = (
            os.environ.get("MTC_LOADER_SYSTEM_TBB") != "1" and platform.machine() == "x86_64"
        )
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "MTC_TORCH_INCLUDE_DIRS": ";".join(include_dirs(TORCH)),
            "MTC_TORCH_LIBRARY_DIRS": ";".join([*TORCH["lib"], f"{TORCH['root']}/../../.."]),
            "MTC_TORCH_CXX11_ABI": TORCH["abi"],
            "MTC_CUDA_ROOT": find_toolkit(TORCH) or "",
            "MTC_TBB_ROOT": installed_file("tbb", "libtbb.so.12").parents[1] if ships_tbb else "",
        }
        options = [f"-D{name}={value}" for name, value in settings.items()]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        jobs = os.environ.get("MAX_JOBS", str(min(len(os.sched_getaffinity(0)), 8)))
        self.spawn(["cmake", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja", *options])
        self.spawn(["cmake", "--build", str(folder), "--parallel", jobs])
        self.spawn(["cmake", "--install", str(folder), "--prefix", str(package)])
        package.mkdir(parents=True, exist_ok=True)
        (package / "_build.json").write_text(json.dumps({"torch": TORCH["version"]}))
        if ships_tbb:
            copy_tbb_notices(package)


TORCH = None if BINARIES else find_torch()

# A source build works with one version of torch alone. Where there is none yet, the front end
# fetches one for the build and runs this file again. The wheel of many binaries names no version,
# since an installer would replace a torch that is outside any range.
setup(
    ext_modules=[Extension("mtc_loader._C", sources=[])],
    cmdclass={"build_ext": PackBinaries if BINARIES else CMakeBuild},
    setup_requires=[] if TORCH or BINARIES else ["torch"],
    install_requires=[
        f"torch=={TORCH['version'].split('+')[0]}" if TORCH else "torch",
        "numpy",
        "tqdm",
    ],
)
