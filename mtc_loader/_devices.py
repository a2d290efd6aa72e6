"""Checks the device that a caller names."""

import functools
import gc
import os
import threading

import torch

from ._extension import _C, REBUILD

DeviceLike = torch.device | str | int | None

CPU = torch.device("cpu")


def resolve_device(device: DeviceLike) -> torch.device:
    """The device with its index, which for a bare "cuda" is the calling thread's."""
    checked = check_device(device)
    if checked is None and not torch.cuda.is_available():
        return CPU
    if checked is not None and checked.type != "cuda":
        return checked
    index = None if checked is None else checked.index
    return _gpu(torch.cuda.current_device() if index is None else index)


def check_device(device: DeviceLike) -> torch.device | None:
    """Checks the device without choosing a GPU or starting CUDA, so a launcher can still fork."""
    if device is None:
        return None
    if not isinstance(device, (str, torch.device, int)) or isinstance(device, bool):
        raise TypeError(f"device must be a torch.device, a string or an index, got {device!r}")
    return _checked_device(device)


@functools.lru_cache(maxsize=256)
def _checked_device(name: torch.device | str | int) -> torch.device:
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device {name!r} is not a device that torch knows: {error}") from None
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        try:
            return torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError) as error:
            raise RuntimeError(f"device {name!r} is not available here") from error
    # Unlike is_available(), this asks the management library, and leaves CUDA alone.
    if (count := torch.cuda.device_count()) == 0:
        reason = "no GPU is available" if torch.version.cuda else "this torch has no CUDA support"
        raise RuntimeError(f"cannot copy to CUDA device {name!r}: {reason}")
    if device.index is not None and device.index >= count:
        raise ValueError(f"there is no {device}: {count} GPUs are visible")
    return device


@functools.cache
def _gpu(index: int) -> torch.device:
    if torch.version.hip:
        raise RuntimeError("mtc_loader cannot copy to AMD's GPUs, which this torch is built for")
    if not _C.cuda_version:
        raise RuntimeError(
            "mtc_loader was built without its CUDA back end. Install a CUDA Toolkit that matches "
            f"torch's {torch.version.cuda}, then run: MTC_LOADER_CUDA=1 {REBUILD}"
        )
    torch.cuda.init()
    _keep_garbage_from_children()
    return torch.device("cuda", index)


@functools.cache
def _keep_garbage_from_children() -> None:
    """Keeps a forked child from collecting the GPU batches that it inherits.

    Freeing one records a CUDA event, which aborts a child such as a worker. So the child freezes
    its heap. Other libraries' hooks run before ours there, so the collector is off during the fork.
    """
    forking_threads: set[int] = set()
    was_enabled = False

    def pause() -> None:
        nonlocal was_enabled
        was_enabled = gc.isenabled() or (bool(forking_threads) and was_enabled)
        forking_threads.add(threading.get_ident())
        gc.disable()

    def resume_in_parent() -> None:
        forking_threads.discard(threading.get_ident())
        if was_enabled and not forking_threads:
            gc.enable()

    def resume_in_child() -> None:
        gc.freeze()
        forking_threads.clear()
        resume_in_parent()

    os.register_at_fork(
        before=pause, after_in_parent=resume_in_parent, after_in_child=resume_in_child
    )


def cuda_is_usable(device: torch.device) -> bool:
    """Whether this process has initialised CUDA. Raises if the device needs that and cannot."""
    if torch.cuda.is_initialized():
        return True
    if device.type == "cuda":
        torch.cuda.init()  # In a forked child this raises torch's own explanation.
        return True
    return False


def prepare_to_pin() -> None:
    """Gives the current GPU a context, as a loader's pinning would, and `cuda.init()` does not."""
    torch.empty(1, device="cpu", pin_memory=True)
