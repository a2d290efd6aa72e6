"""Loads checkpoints straight to a device."""

import io
import os
import pickle
from typing import IO, Any

import torch

from .._devices import DeviceLike, resolve_device
from . import safetensors, slow, torch_zip
from .reading import Damaged, Input

_ZIP_MAGIC = b"PK\x03\x04"
# The legacy format opens with this number, pickled.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), b"119547037146038801333356"


def load(
    f: str | os.PathLike[str] | IO[bytes], device: DeviceLike = None, *, weights_only: bool = True
) -> Any:
    """Returns what `torch.load(f, map_location=device)` returns, read in parallel.

    Args:
        f: A path or a binary file object: a file of `torch.save`, or a `.safetensors` file.
        device: The target. None is the current CUDA device, or the CPU where there is none.
        weights_only: As for `torch.load`. False lets the file run any code.

    Raises:
        ValueError: The file is damaged or of no known format.
    """
    target = resolve_device(device)
    if isinstance(f, (str, os.PathLike)):
        with open(f, "rb") as file:  # noqa: PTH123
            return _load(Input.of(file, os.fsdecode(f), direct=True), target, weights_only)
    if not hasattr(f, "read") or isinstance(f, io.TextIOBase):
        raise TypeError(f"f must be a path or a binary file object, got {type(f).__name__}")
    name = str(getattr(f, "name", f"<{type(f).__name__}>"))
    return _load(Input.of(f, name, direct=False), target, weights_only)


def _load(source: Input, device: torch.device, weights_only: bool) -> Any:
    try:
        head = source.read(0, min(source.size, 32))
        if not head:
            raise Damaged("it is empty")
        if head.startswith(_ZIP_MAGIC):
            return torch_zip.load(source, device, weights_only)
        if any(magic in head for magic in _LEGACY_MAGIC):
            return slow.load(source, device, weights_only, most_bytes=source.size)
        if head[8:9] == b"{":
            return safetensors.load(source, device)
        raise Damaged("it is neither a file of torch.save nor a safetensors file")
    except Damaged as error:
        raise ValueError(f"cannot load {source.name}: {error}") from error.__cause__
    except (pickle.UnpicklingError, torch.OutOfMemoryError) as error:
        raise type(error)(f"cannot load {source.name}: {error}") from error
    except (MemoryError, OSError, ImportError):
        raise
    except Exception as error:  # An unpickler fails in every way on bytes that are wrong.
        raise ValueError(f"cannot load {source.name}: {type(error).__name__}: {error}") from error
