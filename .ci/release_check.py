"""Installs the committed tree in each way that a user might, and runs it outside the checkout.

Names on the command line choose among the cases. Each takes a few minutes and several GB.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]

SMOKE = """
import importlib.resources, torch, mtc_loader
from torch.utils.data import DataLoader
data = [{"small": torch.rand(4), "large": torch.rand(1 << 20)} for _ in range(4)]
batches = mtc_loader.Prefetcher(DataLoader(data, None, num_workers=1))
for got, want in zip(batches, data, strict=True):
    assert all(torch.equal(got[key].cpu(), want[key]) for key in want)
assert batches.stats().worker_batches == 4
torch.save(data, "data.pt")
assert torch.equal(mtc_loader.load("data.pt")[3]["large"].cpu(), data[3]["large"])
files = importlib.resources.files("mtc_loader")
assert all((files / name).is_file() for name in ("py.typed", "_C.pyi", "oneTBB-LICENSE.txt"))
assert bool(mtc_loader._C.cuda_version) == bool(torch.version.cuda)
"""


class Case(NamedTuple):
    installer: str
    source: str
    #: A requirement to install first, "conda" for conda-forge's CPU build, or None for no torch.
    torch: str | None
    #: The CUDA Toolkit to take from conda-forge, where the machine's may be too new.
    toolkit: str | None = None


CASES = {
    "oldest": Case("pip", "sdist", "torch==2.9.*", toolkit="12"),
    "newest": Case("uv", "git", "torch"),
    "kept-by-uv": Case("uv", "sdist", "torch==2.11.0"),
    "cpu-only": Case("pip", "git", "conda"),
    "wheel": Case("uv", "wheel", "torch==2.11.0"),
    "no-torch": Case("pip", "git", None),
}


def run(*command: object, cwd: Path) -> str:
    print("+", *(str(part).split("\n")[0] for part in command), flush=True)
    environment = os.environ | {"MTC_LOADER_CUDA": "1"}
    environment.pop("PYTHONPATH", None)
    if (cwd / "cuda").exists():
        environment["CUDA_HOME"] = str(cwd / "cuda")
    arguments = list(map(str, command))
    return subprocess.run(
        arguments, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def check(case: Case, folder: Path) -> None:
    python = folder / "env" / "bin" / "python"

    def conda(name: str, *packages: str) -> None:
        run(
            "micromamba",
            "create",
            "-qyp",
            folder / name,
            "-c",
            "conda-forge",
            *packages,
            cwd=folder,
        )

    if case.toolkit:
        conda("cuda", "cuda-nvcc-impl", "cuda-cudart-dev", f"cuda-version={case.toolkit}")
    if case.torch == "conda":
        conda("env", "python=3.10", "pip", "pytorch-cpu")
    else:
        run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(python, "-m", "pip", "install", "-q", "uv", "build", cwd=folder)
    installers = {
        "pip": (python, "-m", "pip", "install", "-q"),
        "uv": (python, "-m", "uv", "pip", "install", "-q", "--native-tls", "--python", python),
    }
    if case.torch not in (None, "conda"):
        run(*installers["uv"], case.torch, cwd=folder)
    ask_version = (python, "-c", "import torch; print(torch.__version__)")
    before = run(*ask_version, cwd=folder) if case.torch else None

    source: object = f"git+file://{ROOT}"
    if case.source != "git":
        run("git", "clone", "-q", ROOT, "clone", cwd=folder)
        if case.source == "sdist":
            run(python, "-m", "build", "--sdist", "--outdir", "dist", "clone", cwd=folder)
        else:
            run(
                python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", "dist", "./clone", cwd=folder
            )
        (source,) = (folder / "dist").iterdir()
    run(*installers[case.installer], source, cwd=folder)

    if before not in (None, run(*ask_version, cwd=folder)):
        sys.exit("The install replaced the user's torch.")
    run(python, "-c", SMOKE, cwd=folder)
    print(run(python, "-m", "mtc_loader", "info", cwd=folder))


def main() -> None:
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            check(CASES[name], Path(folder))
        print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main()
