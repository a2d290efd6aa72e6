"""Pulls batches from one iterator and starts their copies."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from ._extension import _C
from ._hand_off import Packet, receiving_packets
from ._options import cuda_is_usable
from ._pinning import next_for_upload, pins_in_next
from ._source import Source, comes_from_workers


@dataclass(slots=True)
class Snapshot:
    """The source's state at one moment, or the error that asking for it gave."""

    state: Any = None
    error: Exception | None = None

    def restore(self) -> Any:
        if self.error is not None:
            raise self.error
        return copy.deepcopy(self.state)


@dataclass(slots=True)
class Entry:
    """What one pull gave: a copy under way, an error, or with neither the end."""

    copy: _C.Copy | None = None
    error: BaseException | None = None
    snapshot: Snapshot | None = None
    from_worker: bool = False
    source_seconds: float = 0.0
    start_seconds: float = 0.0


class Feed:
    """One thread at a time may pull."""

    def __init__(self, source: Source, device: torch.device, spec: _C.Spec) -> None:
        self.pulled = 0
        self.in_source = False
        self._source = source
        self._device = device
        self._spec = spec
        with source.packing():
            iterator = iter(source.iterable)
        self._iterator: Iterator[Any] | None = iterator
        self._fresh = comes_from_workers(iterator)
        self._pins = source.pins
        self._skips_pinning = device.type == "cuda" and source.stages_all and pins_in_next(iterator)
        tuned = device.type in ("cpu", "cuda")
        self._selection = source.selection if self._fresh and tuned else None
        # Copies that may still be reading their sources, oldest first.
        self._reading: list[_C.Copy] = []

    def snapshot(self) -> Snapshot | None:
        if not self._source.is_stateful:
            return None
        try:
            return Snapshot(state=copy.deepcopy(self._source.iterable.state_dict()))
        except Exception as error:
            return Snapshot(error=error.with_traceback(None))

    def release_sources(self, wait: bool) -> None:
        self._reading = [copy for copy in self._reading if not copy.release_sources(wait)]

    def pull(self) -> Entry:
        # A source other than a worker may refill the memory of its last batch.
        self.release_sources(wait=not self._fresh)
        self.pulled += 1
        try:
            return self._next_entry()
        except StopIteration:
            return Entry()
        except BaseException as error:
            return Entry(error=error, snapshot=self.snapshot())

    def close(self) -> None:
        """Lets go of the iterator. A pull that is blocked in it will start no copy."""
        self._iterator = None
        self._reading = []

    def _next_entry(self) -> Entry:
        began = perf_counter()
        self.in_source = True
        try:
            batch = self._read()
        finally:
            self.in_source = False
        if self._iterator is None:
            raise StopIteration
        entry = Entry(snapshot=self.snapshot(), from_worker=isinstance(batch, Packet))
        read = perf_counter()
        entry.copy = self._start(batch)
        entry.source_seconds, entry.start_seconds = read - began, perf_counter() - read
        self._reading.append(entry.copy)
        if self._skips_pinning:
            entry.copy.send()  # As after pinning, the step may now write to the dataset's memory.
        return entry

    def _read(self) -> Any:
        iterator = self._iterator
        if iterator is None:
            raise StopIteration
        if self._selection is not None:
            with receiving_packets(self._selection):
                return next(iterator)
        if self._skips_pinning:
            return next_for_upload(iterator)
        # A subclass whose __iter__ is a generator starts its workers only now.
        with self._source.packing() if self.pulled == 1 else contextlib.nullcontext():
            return next(iterator)

    def _start(self, batch: Any) -> _C.Copy:
        if not isinstance(batch, Packet):
            settled = self._fresh or self._pins
            return _C.copy_batch(batch, self._spec, True, settled, cuda_is_usable(self._device))
        if self._device.type == "cuda":
            batch.channel.pin(batch.slot, self._spec)
        pin_results = self._pins and self._device.type == "cpu"
        if pin_results:
            torch.cuda.init()
        return _C.copy_slot(batch.slot, batch.objects, self._spec, pin_results)
