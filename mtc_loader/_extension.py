"""Imports the compiled extension that fits the installed torch.

A source build leaves one binary in the package, for exactly one torch. A wheel has a folder in
`_binaries` for each variant, which is a minor version of torch and a back end, as in `2.11-cu13`.
"""

import atexit
import json
import re
import sys
from pathlib import Path

import torch

from . import _tbb

REBUILD = (
    "pip install --force-reinstall --no-deps --no-cache-dir <the mtc_loader folder, sdist or URL>"
)

_PACKAGE = Path(__file__).parent
_BINARIES = _PACKAGE / "_binaries"


def _require_matching_source_build() -> None:
    try:
        built_for = json.loads((_PACKAGE / "_build.json").read_text())["torch"]
    except FileNotFoundError:
        raise ImportError(
            f"{_PACKAGE} is a source tree that has not been built. Run `make build` "
            "in it, or run Python from another folder to use an installed mtc_loader."
        ) from None
    if built_for != str(torch.__version__):
        raise ImportError(
            f"mtc_loader was compiled against torch {built_for}, and torch {torch.__version__} "
            f"is installed. Rebuild it: {REBUILD}"
        )


def _matching_variant() -> str:
    if (_PACKAGE / "_build.json").exists():
        raise ImportError(
            f"{_PACKAGE} holds both a wheel and a source build, as pip's --ignore-installed leaves "
            "them. Uninstall mtc_loader, delete that folder, and install it again."
        )
    backend = f"cu{torch.version.cuda.partition('.')[0]}" if torch.version.cuda else "cpu"
    # A nightly or an alpha has the number of a release to come, but not its binary interface.
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", torch.__version__)
    if release and (_BINARIES / f"{release[1]}-{backend}").is_dir():
        return f"{release[1]}-{backend}"
    variants = [folder.name for folder in _BINARIES.iterdir()]
    variants.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    raise ImportError(
        f"This wheel of mtc_loader has no binary for torch {torch.__version__} ({backend}). It has "
        f"them for these releases of torch: {', '.join(variants)}. Install one of those, or build "
        f"mtc_loader from source: {REBUILD}"
    )


#: The wheel's binary that is in use, or None for a source build.
VARIANT = _matching_variant() if _BINARIES.is_dir() else None

if VARIANT:
    sys.modules["mtc_loader"].__path__.append(str(_BINARIES / VARIANT))
else:
    _require_matching_source_build()
_tbb.keep_apart()

try:
    from . import _C
except ImportError as error:
    raise ImportError(
        f"mtc_loader's binary does not load beside torch {torch.__version__}: {error}. To compile "
        f"one against this torch, run: {REBUILD}"
    ) from error

atexit.register(_C.stop_threads)

__all__ = ["REBUILD", "VARIANT", "_C"]
