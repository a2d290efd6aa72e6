"""Moves nested PyTorch batches to the GPU, packed, pinned and ahead of time."""

from . import _hooks
from ._checkpoint import load
from ._containers import register_container
from ._contiguity import contiguity_report, enforce_contiguity
from ._copy import AsyncCopyHandle, start_copy
from ._hand_off import packed_collate
from ._prefetcher import Prefetcher
from ._stats import PrefetchStats

__version__ = "0.1.0"

__all__ = [
    "AsyncCopyHandle",
    "PrefetchStats",
    "Prefetcher",
    "contiguity_report",
    "enforce_contiguity",
    "load",
    "packed_collate",
    "register_container",
    "start_copy",
]

_hooks.install()
