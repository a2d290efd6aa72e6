"""Keeps numba on the threading layer that it would choose without us.

numba takes oneTBB wherever the loader finds `libtbb.so.12`, and the loader finds our copy by that
name once it is loaded. Intel's licence forbids renaming it, so numba is told to try it last.
"""

import ctypes
import os
import sys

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


def keep_threading_layer() -> None:
    """Comes before the extension is loaded."""
    if _VARIABLE in os.environ or _system_has_tbb():
        return
    config = getattr(sys.modules.get("numba"), "config", None)
    if config is None:
        os.environ[_VARIABLE] = " ".join(_WITHOUT_TBB)
    elif config.THREADING_LAYER_PRIORITY == _NUMBAS_ORDER:
        # A change of the environment would make numba forget what the program has set.
        config.THREADING_LAYER_PRIORITY = _WITHOUT_TBB
