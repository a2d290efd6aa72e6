"""Builds one manylinux wheel for this Python, with a binary for each variant in variants.json.

`make wheel` runs this among its tools. All that it fetches and compiles stays in the build folder,
so a second run compiles only what has changed.
"""

import argparse
import fnmatch
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PLATFORM = "manylinux_2_28_x86_64"
COMPILER = ("gxx_impl_linux-64=13", "sysroot_linux-64=2.28", "ccache")
#: The newest that the platform promises.
OLD_LIBSTDCXX = "libstdcxx-ng=7.5"
#: torch has loaded these before it meets our binary.
TORCHS_LIBRARIES = ("libc10*.so", "libshm.so", "libtorch*.so", "libcudart.so.*")


class Variant(NamedTuple):
    torch: str
    backend: str
    #: The CUDA Toolkit's version, or None for the CPU alone.
    toolkit: str | None

    @property
    def name(self) -> str:
        return f"{self.torch}-{self.backend}"


def choose_variants(patterns: list[str]) -> list[Variant]:
    table = json.loads(Path(__file__).with_name("variants.json").read_text())
    variants = [
        Variant(torch, backend, None if backend == "cpu" else table["toolkits"][backend])
        for torch, backends in table["torch"].items()
        if sys.version_info >= tuple(table["oldest_python"].get(torch, ()))
        for backend in backends
    ]
    names = [variant.name for variant in variants]
    chosen = set()
    for pattern in patterns or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            sys.exit(f"No variant matches {pattern!r}. This Python has: {', '.join(names)}.")
        chosen.update(matches)
    return [variant for variant in variants if variant.name in chosen]


def run(*command: object, **variables: object) -> None:
    """A failure ends the program, after the command's own account of it."""
    words = list(map(str, command))
    print("+", shlex.join(words), flush=True)
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    if status := subprocess.run(words, env=environment, check=False).returncode:
        sys.exit(f"`{shlex.join(words)}` failed with status {status}.")


def fetched(folder: Path, *command: object) -> Path:
    """The folder, which the command fills unless that same command already has."""
    stamp, wanted = folder / "fetched-by", shlex.join(map(str, command))
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        run(*command)
        stamp.write_text(wanted)
    return folder


def from_conda(folder: Path, *packages: str) -> Path:
    options = ("--quiet", "--yes", "--override-channels", "--channel", "conda-forge")
    return fetched(folder, "micromamba", "create", *options, "--prefix", folder, *packages)


def torch_files(version: str, build: Path) -> Path:
    """The headers and libraries of a minor version, which serve each of its back ends."""
    folder = build / f"torch-{version}"
    options = ("--quiet", "--no-deps", "--python", sys.executable, "--target", folder)
    return fetched(folder, "uv", "pip", "install", *options, f"torch=={version}.0") / "torch"


def toolkit(version: str, build: Path) -> Path:
    packages = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-nvtx-dev", f"cuda-version={version}")
    return from_conda(build / f"cuda-{version}", *packages)


def copy_notices(torch: Path, package: Path) -> None:
    """A binary holds code from the headers of both, whose licences ask for their notices."""
    (notice,) = torch.parent.glob("torch-*.dist-info/licenses/LICENSE")
    shutil.copyfile(notice, package / "PyTorch-LICENSE.txt")
    notice = next(file for file in importlib.metadata.files("pybind11") if file.name == "LICENSE")
    shutil.copyfile(notice.locate(), package / "pybind11-LICENSE.txt")


def compile_variant(variant: Variant, build: Path, package: Path) -> None:
    """Puts the binary and oneTBB in `package`."""
    compiler = from_conda(build / "compiler", *COMPILER) / "bin"
    old_library = from_conda(build / "libstdcxx", "--no-deps", OLD_LIBSTDCXX)
    torch = torch_files(variant.torch, build)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_COMPILER": compiler / "x86_64-conda-linux-gnu-g++",
        "CMAKE_PROJECT_INCLUDE": ROOT / "cmake" / "manylinux.cmake",
        "CCACHE": compiler / "ccache",
        "Python_EXECUTABLE": sys.executable,
        "MTC_OLD_LIBSTDCXX": old_library / "lib" / "libstdc++.so.6",
        "MTC_TORCH_INCLUDE_DIRS": f"{torch}/include;{torch}/include/torch/csrc/api/include",
        "MTC_TORCH_LIBRARY_DIRS": torch / "lib",
        "MTC_CUDA_ROOT": toolkit(variant.toolkit, build) if variant.toolkit else "",
        "MTC_TBB_ROOT": sys.prefix,
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    jobs = os.environ.get("MAX_JOBS", len(os.sched_getaffinity(0)))
    folder = build / variant.name
    run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *options)
    # The back ends of one torch share all but a few objects, through ccache.
    run("cmake", "--build", folder, "--parallel", jobs, CCACHE_DEPEND=1)
    run("cmake", "--install", folder, "--prefix", package)
    copy_notices(torch, package)
    (module,) = package.glob("_C.cpython-*.so")
    place = package / "_binaries" / variant.name
    place.mkdir(parents=True)
    # oneTBB stays in the package's folder, for all variants.
    run("patchelf", "--set-rpath", "$ORIGIN/../..", module.rename(place / module.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help="names or patterns, such as 2.11-cu13 or *-cpu")
    parser.add_argument("--build", type=Path, required=True, help="the folder to work in")
    arguments = parser.parse_args()
    variants = choose_variants(arguments.variants)
    if shutil.which("micromamba") is None:
        sys.exit("The wheel's compilers come from conda-forge. Put `micromamba` on the PATH.")
    build = arguments.build.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "package")
        for variant in variants:
            compile_variant(variant, build, package)
        # By way of an sdist, so that nothing left over from another build gets in.
        pack = (sys.executable, "-m", "build", "--quiet", "--no-isolation", "--outdir", scratch)
        run(*pack, ROOT, MTC_LOADER_BINARIES=package)
        # This refuses a binary that needs more than the platform promises, and then tags the wheel.
        options = ["--plat", PLATFORM, "--only-plat", "--wheel-dir", str(ROOT / "dist")]
        options += [f"--exclude={name}" for name in TORCHS_LIBRARIES]
        run("auditwheel", "repair", *options, *Path(scratch).glob("*.whl"))


if __name__ == "__main__":
    main()
