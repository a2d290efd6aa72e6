"""Moves nested PyTorch batches to the GPU, packed, pinned and ahead of time.

Wrap a loader in a `Prefetcher`, copy one batch with `start_copy`, or fill a model with `load_into`.
With `open_image` and `defer`, a prefetcher also decodes and augments photographs on the GPU.
The modules `lightning`, `transformers` and `torchdata` hold the integrations with those libraries.
"""

from . import _hooks, _integrations, _old_pickles
from ._checkpoint import SaveHandle, load, load_into, save
from ._containers import register_container
from ._contiguity import contiguity_report, enforce_contiguity
from ._copy import AsyncCopyHandle, start_copy
from ._images import defer, open_image
from ._padding import Pad, Padded
from ._prefetch import Prefetcher, PrefetchStats
from ._workers import packed_collate

__version__ = "0.1.0"

__all__ = [
    "AsyncCopyHandle",
    "Pad",
    "Padded",
    "PrefetchStats",
    "Prefetcher",
    "SaveHandle",
    "contiguity_report",
    "defer",
    "enforce_contiguity",
    "load",
    "load_into",
    "open_image",
    "packed_collate",
    "register_container",
    "save",
    "start_copy",
]

# Pickles name these objects, and must still open after a private module is renamed.
for _public in (Pad, Padded, PrefetchStats, Prefetcher, defer, open_image, packed_collate):
    _public.__module__ = __name__

_hooks.install()
_integrations.install()
_old_pickles.install()
