"""Gives a prefetcher a say in how long a DataLoader waits for its workers."""

import queue
import select
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from .. import _compat
from .channel import Selection

# How often a waiting thread looks whether it is to leave, in seconds.
_SLICE = 0.01


class Abandoned(BaseException):
    """Ends a wait. The loader's iterator lets it pass, and can be asked for the batch again."""


class Waiter(Protocol):
    """Whoever is inside a loader's `next()` for a prefetcher."""

    gate: "Gate | None"
    #: Batches that were packed with this selection arrive as packets.
    selection: Selection | None

    def gives_up(self) -> bool: ...

    def starved_seconds(self) -> float:
        """For how long the training loop has been waiting."""

    def has_waited(self) -> None: ...


class _Current(threading.local):
    waiter: Waiter | None = None


#: Set it with a plain try and finally: an interrupt can fall between the calls of a `with`.
current = _Current()


class Gate:
    """Stands in for the queue of a loader's results. Without a waiter it changes nothing."""

    def __init__(self, results: Any) -> None:
        self._results = results
        self._pipe = _compat.pipe_of(results)
        #: All that waiters have spent waiting.
        self.idle_seconds = 0.0
        #: Is applied to each result, for any caller.
        self.opener: Callable[[Any], Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        result = self._await(block, timeout)
        return result if self.opener is None else self.opener(result)

    def _await(self, block: bool, timeout: float | None) -> Any:
        waiter = current.waiter
        if waiter is None or waiter.gate is not self or timeout is None:
            return self._results.get(block, timeout)
        began = monotonic()
        while True:
            leaving = waiter.gives_up()
            try:
                result = self._get_within(0 if leaving else min(_SLICE, timeout))
            except queue.Empty:
                if leaving:
                    raise Abandoned from None
                # The plain loader's time-out runs only while the training loop waits.
                if min(monotonic() - began, waiter.starved_seconds()) >= timeout:
                    raise
            else:
                waiter.has_waited()
                return result

    def _get_within(self, seconds: float) -> Any:
        if self._pipe is None:
            began = monotonic()
            try:
                return self._results.get(timeout=seconds)
            finally:
                self.idle_seconds += monotonic() - began
        # The queue's own timed wait builds a selector each time, which shows with small batches.
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        began = monotonic()
        is_ready = poller.poll(1000 * seconds)
        self.idle_seconds += monotonic() - began
        if not is_ready:
            raise queue.Empty
        return self._results.get()


def gate_of(iterator: object) -> Gate | None:
    """None unless it is a known iterator over workers."""
    gate: Gate | None = _compat.wrap_worker_queue(iterator, Gate)
    return gate
