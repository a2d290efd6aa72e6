"""Says whether images are to be deferred just now, and collects the reasons why some were not.

A wrong answer costs only time, since whoever gets a deferred tensor can compute it.
"""

import multiprocessing
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .. import _compat
from .._extension import _C

#: The kinds of target for which the engine makes the pixels. On the CPU, Pillow is faster.
RENDERING_DEVICES = {"cuda"}

_workers_notes: Counter[str] = Counter()
os.register_at_fork(after_in_child=_workers_notes.clear)


@dataclass
class ImageDemand:
    """A prefetcher's wish for deferred images. Its queue's asker has this as `images`."""

    #: Whether the source is a loader, whose batches are to stay deferred.
    from_loader: bool = False
    #: For how many images each reason held.
    notes: Counter[str] = field(default_factory=Counter)


def renders_on(target: torch.device | None) -> bool:
    """Whether a walk leaves images deferred. A worker's hand-off has None as its target."""
    if target is not None:
        return target.type in RENDERING_DEVICES
    channel = _own_channel()
    return channel is not None and bool(channel.file.wants_images)


def defers() -> bool:
    """A loader's samples are deferred only for a prefetcher that asks, and any others always."""
    if (channel := _own_channel()) is not None:
        return bool(channel.file.wants_images)
    if get_worker_info() is not None:
        return False
    asked = _askers_demand()
    return (asked is not None and asked.from_loader) or not _compat.callers.is_in_a_loader()


def is_noted() -> bool:
    return _notes() is not None


def note(reason: str, images: int = 1) -> None:
    """Tells `stats()` why Pillow or PyTorch has made some images."""
    if (notes := _notes()) is not None:
        notes[reason] += images


def take_workers_notes() -> dict[str, int]:
    notes = dict(_workers_notes)
    _workers_notes.clear()
    return notes


def add_notes(notes: dict[str, int]) -> None:
    for reason, images in notes.items():
        note(reason, images)


def _notes() -> Counter[str] | None:
    if _own_channel() is not None:
        return _workers_notes
    asked = _askers_demand()
    return None if asked is None else asked.notes


def _askers_demand() -> ImageDemand | None:
    return getattr(_C.asker(), "images", None)


def _own_channel() -> Any:
    """The channel through which this process sends batches, if a prefetcher has given it one."""
    return getattr(multiprocessing.current_process(), "mtc_loader_channel", None)
