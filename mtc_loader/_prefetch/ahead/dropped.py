"""Warns where batches that were read ahead have been dropped, and may never come again."""

import contextlib
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ..source import Source

_DROPPED = (
    "A Prefetcher had read ahead of a loop that ended early, and those batches were dropped. If "
    "this source goes on where it stopped, they are lost: keep one Prefetcher open and pass "
    "continues=True. If it starts again from the beginning, pass continues=False."
)

# By id, the sources that some prefetcher has taken batches from and has not delivered them.
_SOURCES_WITH_DROPS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class LostBatchWarning:
    """Remembers that one prefetcher has dropped batches, and warns of that once."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._has_dropped = False
        self._is_quiet: bool = source.settings["continues"] is False

    def note(self) -> None:
        self._has_dropped = True
        with contextlib.suppress(TypeError):  # Not every source takes a weak reference.
            _SOURCES_WITH_DROPS[id(self._source.iterable)] = self._source.iterable

    def forget(self) -> bool:
        """Clears the record, and returns whether any batches had been dropped."""
        had_dropped, self._has_dropped = self._has_dropped, False
        return _SOURCES_WITH_DROPS.pop(id(self._source.iterable), None) is not None or had_dropped

    def warn(self, others_hold_batches: bool) -> None:
        """Is called before a loop calls `iter(source)`, which may skip the dropped batches."""
        is_lost = self.forget() or others_hold_batches
        if is_lost and not self._is_quiet and not self._is_indexed():
            self._is_quiet = True
            warnings.warn(_DROPPED, stacklevel=5)

    def _is_indexed(self) -> bool:
        """Whether the source's items stay in place when they are read, so that none is lost."""
        source = self._source
        items = source.iterable if source.loader is None else source.loader.dataset
        is_indexed = isinstance(items, Collection) or hasattr(type(items), "__getitem__")
        return is_indexed and not isinstance(items, (IterableDataset, Iterator))
