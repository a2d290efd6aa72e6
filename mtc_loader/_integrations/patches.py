"""A change to another library that lasts only as long as a prefetcher needs it."""

import threading
import weakref
from collections.abc import Callable

Undo = Callable[[], None]


class Patch:
    def __init__(self) -> None:
        # The garbage collector can end a holder inside `hold`, on the same thread.
        self._lock = threading.RLock()
        self._holder_ids: set[int] = set()
        self._undo: Undo | None = None

    @property
    def is_applied(self) -> bool:
        return self._undo is not None

    def hold(self, holder: object, apply: Callable[[], Undo]) -> None:
        """Applies the patch unless it is applied, and keeps it until its last holder is freed."""
        with self._lock:
            if id(holder) not in self._holder_ids:
                self._holder_ids.add(id(holder))
                weakref.finalize(holder, self._release, id(holder)).atexit = False
            if self._undo is None:
                self._undo = apply()

    def _release(self, holder_id: int) -> None:
        with self._lock:
            self._holder_ids.discard(holder_id)
            if not self._holder_ids and (undo := self._undo) is not None:
                self._undo = None
                undo()
