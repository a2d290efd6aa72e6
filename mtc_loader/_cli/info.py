"""Describes the build and the machine."""

import platform

import torch

from .. import __version__
from .._extension import _C, REBUILD, VARIANT


def describe() -> dict[str, str]:
    major, minor = _C.cuda_version // 1000, _C.cuda_version % 1000 // 10
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    backend = f"built with {major}.{minor}" if major else "not built"
    if gpus and not major:
        backend += f"; to use the GPU, run: MTC_LOADER_CUDA=1 {REBUILD}"
    return {
        "mtc_loader": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "binary": f"{VARIANT}, from a wheel" if VARIANT else "built from source",
        "CUDA back end": backend,
        "oneTBB": _C.tbb_version,
        "threads": str(_C.threads()),
        "staging cap": f"{_C.staging_cap_bytes() >> 20} MiB",
        "devices": ", ".join(["cpu", *(f"cuda:{i} ({name})" for i, name in enumerate(gpus))]),
    }
