"""Imports the compiled extension, once it is known to fit the installed torch."""

import atexit
import json
from pathlib import Path

import torch

from . import _tbb

REBUILD = (
    "pip install --force-reinstall --no-deps --no-cache-dir <the mtc_loader folder, sdist or URL>"
)


def _require_matching_torch() -> None:
    try:
        built_for = json.loads(Path(__file__).with_name("_build.json").read_text())["torch"]
    except FileNotFoundError:
        raise ImportError(
            f"{Path(__file__).parent} is a source tree that has not been built. Run `make build` "
            "in it, or run Python from another folder to use an installed mtc_loader."
        ) from None
    if built_for != str(torch.__version__):
        raise ImportError(
            f"mtc_loader was compiled against torch {built_for}, and torch {torch.__version__} "
            f"is installed. Rebuild it: {REBUILD}"
        )


_require_matching_torch()
_tbb.keep_apart()

from . import _C  # noqa: E402

atexit.register(_C.stop_threads)

__all__ = ["REBUILD", "_C"]
