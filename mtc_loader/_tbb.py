"""Keeps other libraries, and numba above all, away from our oneTBB.

The loader gives the first loaded library that calls itself `libtbb.so.12` to all who ask for that
name, and Intel's licence forbids renaming ours. Sharing it is not safe: numba cannot shut it down
before a fork while our threads are in it, and a DataLoader's workers then hang.
"""

import ctypes
import os
import sys
from pathlib import Path

_LIBRARY = "libtbb.so.12"
_VARIABLE = "NUMBA_THREADING_LAYER_PRIORITY"
_NUMBAS_ORDER = ["tbb", "omp", "workqueue"]
_WITHOUT_TBB = ["omp", "workqueue", "tbb"]


def _system_has_tbb() -> bool:
    try:
        ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError as error:
        return _LIBRARY not in str(error)  # The loader names only a file that it cannot find.
    return True


def keep_apart() -> None:
    """Loads a second copy of oneTBB for other libraries. Call this before the extension loads."""
    spare = Path(__file__).with_name("libmtc_tbb_spare.so")
    if not spare.exists():
        return  # The build uses the system's oneTBB.
    if _VARIABLE not in os.environ and not _system_has_tbb():
        _have_numba_try_tbb_last()
    ctypes.CDLL(str(spare))


def _have_numba_try_tbb_last() -> None:
    """Keeps numba's choice of threading layer, since it would have found no oneTBB without us."""
    config = getattr(sys.modules.get("numba"), "config", None)
    if config is None:
        os.environ[_VARIABLE] = " ".join(_WITHOUT_TBB)
    elif config.THREADING_LAYER_PRIORITY == _NUMBAS_ORDER:
        # A change of the environment would make numba forget what the program has set.
        config.THREADING_LAYER_PRIORITY = _WITHOUT_TBB
