"""Pulls batches from one iterator and starts their copies."""

import itertools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from .. import _compat
from .._devices import cuda_is_usable, prepare_to_pin
from .._extension import _C
from .._workers import Abandoned, Gate, Packet, Selection, current, gate_of, take_over_tasks
from .disposal import dispose
from .draws import Draws
from .history import History
from .source import Source
from .tables import Table, table_of

_ON_DEMAND = (
    "The loader is read on demand: it has a time-out or persistent workers, and its wait for them "
    "cannot be controlled."
)


class Feed:
    """One thread at a time may pull. See Note [Who owns a batch] in the C++ sources."""

    def __init__(self, source: Source, device: torch.device, mailbox: _C.Mailbox) -> None:
        self.source = source
        self.mailbox = mailbox
        self.history = History(source, mailbox)
        self.draws = [Draws(generator) for generator in source.generators()]
        self.iterator: Iterator[Any] | None = None
        self.ended = False
        self.closed = False
        #: Whether the puller is in the source's code, which may block for ever.
        self.in_source = False
        self.on_demand = source.waits_for_demand
        self.gate: Gate | None = None
        self.selection: Selection | None = None
        self.table: Table | None = None
        #: What a tap pulls from.
        self.tapped: Iterator[Any] | None = None
        #: What a pull reads, in the place of the iterator.
        self._pulled: Iterator[Any] | None = None
        self._device = device
        self._pins = source.pins
        classify = None if source.movement is None else source.movement.classify
        self._spec = _C.Spec(device, True, source.settings, self._pins, classify)
        self._readings = mailbox.readings
        #: The mailbox applies them as it delivers.
        self.last_steps = source.settings["transform"], source.settings["out"]
        if any(step is not None for step in self.last_steps):
            mailbox.finish_batches()

    def attach(self, iterator: Iterator[Any]) -> None:
        """Reads from this iterator from now on, and finds the routes that are safe for it."""
        self.ended = False
        if iterator is self.iterator:
            return
        source, settings, kind = self.source, self.source.settings, self._device.type
        self._reach_workers(iterator)
        #: Whether an abandoned `next()` can be repeated.
        self.resumable = self.gate is not None
        self._from_processes = source.passes_workers_on or _compat.workers_are_processes(iterator)
        self._wants_packets = source.has_workers and settings["pack_in_workers"]
        takes_packets = self._wants_packets and self._from_processes and kind in ("cpu", "cuda")
        self.selection = Selection.of(settings) if takes_packets else None
        # An upload takes every plain tensor through pinned memory of our own.
        stages_all = kind == "cuda" and settings["use_pinned_staging"] and not settings["exclude"]
        self._pin = _compat.take_over_pinning(iterator) if stages_all and source.pins else None
        gathers = kind == "cuda" or (kind == "cpu" and not self._pins)
        self.table = table_of(source.iterable, iterator) if gathers else None
        # A subclass whose __iter__ is a generator starts its workers at the first pull.
        self._may_start_workers = self.gate is None
        read = _compat.batch_reader(iterator) if source.is_read_in_background else None
        self._pulled = itertools.starmap(read, itertools.repeat(())) if read else iterator
        self.iterator = iterator

    @property
    def is_dry(self) -> bool:
        return self.ended or self.closed

    @property
    def is_light(self) -> bool:
        """Whether a pull takes little more than its copy."""
        return self.source.suits_any_thread or (self.table is not None and self.table.has_gathered)

    @property
    def unposted(self) -> bool:
        """Whether a pull that was cut short holds a batch."""
        entry = self.mailbox.pulling
        return entry is not None and entry.read and not entry.ended

    def tap(self, longest_pull: float) -> _C.Tap | None:
        """For a light feed. None where a pull takes more than to read a batch and to copy it."""
        # For the CPU, each copy must know whether the process has begun to use a GPU.
        if self.is_dry or (self._device.type != "cuda" and torch.cuda.is_available()):
            return None
        if self.draws or self.source.is_tracked:
            return None
        self.tapped = self.iterator if self.table is None else self.table.batches(self.iterator)
        if self.tapped is None:
            return None
        runs_users_code = self.table is not None and not self.table.has_stock_sampler
        return _C.Tap(self._spec, self._pins, longest_pull, self.table is not None, runs_users_code)

    def pull(self) -> _C.Entry | None:
        """The entry to post next. None at the end, and where the wait was abandoned.

        An interrupted call can be repeated, as each step leaves its result in the entry.
        """
        if self.mailbox.pulling is None:
            # A source other than a worker may refill the memory of its last batch.
            self._readings.release(not self._from_processes)
        entry = self.mailbox.begin_pull()
        try:
            self.in_source = True
            if self._may_start_workers and not entry.read:
                try:
                    with self.source.packing():
                        self._read(entry)
                finally:
                    self.source.guard_kept_iterator()
                self._find_gate()
            elif not entry.read:
                self._read(entry)
            if self.source.is_tracked and entry.read and not entry.ended:
                began = perf_counter()
                self.history.record(self.mailbox.posted + 1)
                entry.state_seconds += perf_counter() - began
        finally:
            self.in_source = False
        if entry.ended:
            self.ended = True
            self.mailbox.end_pull()
        if self.closed:
            entry.drop_error()
            return None
        if entry.ended or not entry.read:
            return None
        if entry.error is None:
            self._start_copy(entry)
        return entry

    def post(self, entry: _C.Entry) -> None:
        self.mailbox.put(entry)
        self._readings.release(False)

    def forget(self) -> None:
        """Drops all that was read ahead. No pull may be running our code."""
        self.mailbox.clear()
        for draws in self.draws:
            draws.forget()

    def release(self) -> None:
        """Lets go of a closed feed's iterator. A pull that is blocked in it will start no copy."""
        self.forget()
        self._readings.clear()
        self.gate = self.table = self.tapped = self._pulled = None
        last_reference: list[object] = [self.iterator]
        self.iterator = None
        if self.source.may_own_workers(last_reference[0]):
            dispose(last_reference)

    # These three make it a Waiter.

    def gives_up(self) -> bool:
        wanted = self.mailbox.streaming or self.mailbox.starved_seconds > 0
        return self.closed or (self.resumable and not wanted)

    def starved_seconds(self) -> float:
        return self.mailbox.starved_seconds

    def has_waited(self) -> None:
        for draws in self.draws:
            draws.before_draw()

    def _read(self, entry: _C.Entry) -> None:
        if (iterator := self._pulled) is None:
            return
        if self.draws:
            self.has_waited()
        outer, gate = current.waiter, self.gate
        idle = gate.idle_seconds if gate else 0.0
        try:
            current.waiter = self
            entry.read_from(iterator)
            self._note_draws()
            # Receiving from workers is our work. Any other source runs its own code.
            entry.sources_own_seconds = gate.idle_seconds - idle if gate else entry.source_seconds
        except Abandoned:
            return
        except BaseException:  # After Ctrl-C, the next draw may be the user's.
            self._note_draws()
            raise
        finally:
            current.waiter = outer

    def _note_draws(self) -> None:
        for draws in self.draws:
            draws.after_draw(self.mailbox.posted + 1, self.mailbox.delivered)

    def _reach_workers(self, iterator: object) -> None:
        self.gate = gate_of(iterator)
        # On the consumer's thread, Ctrl-C inside a stand-in for the queue would lose a batch.
        if self.source.is_read_in_background:
            take_over_tasks(iterator)

    def _find_gate(self) -> None:
        source = self.source
        if source.has_persistent_workers:
            self._reach_workers(source.kept_iterator())
        # Without a gate, a pull ahead of time could time out, or be impossible to end at a break.
        at_risk = source.has_persistent_workers or (source.has_workers and source.loader.timeout)
        if at_risk and self.gate is None:
            self.on_demand = True
            self.mailbox.set_limit(0)
            source.plain_routes[_ON_DEMAND] = None
        self._may_start_workers = source.starts_workers_late

    def _start_copy(self, entry: _C.Entry) -> None:
        began = perf_counter()
        if entry.copy is None:
            try:
                entry.copy = self._copy_of(entry)
            except Exception as error:
                entry.error = error
        if entry.copy is None:
            return
        self._readings.add(entry.copy)
        entry.start_seconds += perf_counter() - began
        if self._pin is not None or self.table is not None:
            entry.copy.send()  # As after pinning, the step may now write to the dataset's memory.

    def _copy_of(self, entry: _C.Entry) -> _C.Copy | None:
        """None where the consumer will start it."""
        batch = entry.batch
        if type(batch) is not Packet:
            if self._wants_packets or self.source.starts_workers_late:
                self.source.unpacked_batches += 1
            if self._pin is not None:
                batch = _pin_objects(batch, self._pin)
            settled = self._from_processes or self._pins
            return _C.copy_batch(batch, self._spec, True, settled, cuda_is_usable(self._device))
        entry.from_worker = True
        if self._device.type == "cuda":
            batch.channel.pin(batch.slot, self._spec)
        pin_results = self._pins and self._device.type == "cpu"
        if pin_results:
            prepare_to_pin()
        elif self.mailbox.takes_turns and entry.copy_late(batch.slot, batch.objects, self._spec):
            return None
        return _C.copy_slot(batch.slot, batch.objects, self._spec, pin_results)


def _pin_objects(node: Any, pin: Callable[[Any], Any]) -> Any:
    """Pins only what may reach the user unmoved."""
    cls = type(node)
    if isinstance(node, torch.Tensor) or cls is str:
        return node
    if cls is dict:
        return {key: _pin_objects(value, pin) for key, value in node.items()}
    if cls is list or cls is tuple:
        return cls(_pin_objects(item, pin) for item in node)
    return pin(node)
