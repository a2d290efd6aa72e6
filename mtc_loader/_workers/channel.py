"""The shared memory through which one loader's workers send their batches."""

import itertools
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Hashable
from multiprocessing import context, reduction
from typing import Any, NamedTuple

from .._devices import CPU
from .._extension import _C
from .._options import Options, Settings, only

_CHANNELS: "weakref.WeakValueDictionary[str, Channel]" = weakref.WeakValueDictionary()


class Selection(NamedTuple):
    """The options that decide which arrays a worker packs."""

    exclude: frozenset[Hashable]
    convert_numpy: bool

    @staticmethod
    def of(options: Settings) -> "Selection":
        return Selection(options["exclude"], options["convert_numpy"])


class Channel:
    """One nameless file, which is gone with the last process that holds it.

    See Note [Slots] in the C++ sources for who owns which part of it when.
    """

    def __init__(self, options: Settings, inherited: tuple[str, int] | None = None) -> None:
        self._options = only(Options, options)  # Spawned workers get these by pickle.
        self.token, self._fd = inherited or (secrets.token_hex(8), _C.SlotFile.create())
        weakref.finalize(self, os.close, self._fd).atexit = False
        self.selection = Selection.of(options)
        # The layout is the target's, so that each of its buffers is one range of the slot.
        layout = options | {"independent_outputs": False, "contiguous": False}
        self.pack_spec = _C.Spec(CPU, True, layout)
        self._process = os.getpid()
        self._file = _C.SlotFile(self._fd)
        if inherited is None:
            # Closing the file is not enough: every process that was forked since holds it too.
            weakref.finalize(self, self._file.trim).atexit = False
        #: The threads that pass this channel's packets on to the loader's iterator, and must leave
        #: them whole.
        self.relays: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        #: The ids of the loaders whose workers send through this channel.
        self.loader_ids: set[int] = set()
        self._groups = itertools.count(1)
        self._can_pin = True
        self._warned = False
        _CHANNELS[self.token] = self

    @staticmethod
    def find(token: str) -> "Channel":
        try:
            return _CHANNELS[token]
        except KeyError:
            raise RuntimeError("a packed batch has outlived the loader that it came from") from None

    @property
    def file(self) -> _C.SlotFile:
        if self._process != os.getpid():
            self._process, self._file = os.getpid(), _C.SlotFile(self._fd)
        return self._file

    def new_group(self, loader: object) -> int:
        """A number for a set of the loader's workers that begin to use this channel."""
        self.loader_ids.add(id(loader))
        return next(self._groups)

    def pin(self, slot: _C.Slot, spec: _C.Spec) -> bool:
        if self._can_pin:
            try:
                slot.pin(spec)
            except RuntimeError as error:
                self._can_pin = False
                self.warn_once(f"batches from workers take one more copy on the host ({error})")
        return self._can_pin

    def warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"mtc_loader: {problem}", RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return Channel, (self._options,)
        return inherit, self.inheritance()

    def inheritance(self) -> tuple[Any, ...]:
        """The arguments of `inherit`, for one other process."""
        return self._options, self.token, reduction.DupFd(self._fd)


def inherit(options: Settings, token: str, fd: Any) -> Channel:
    return Channel(options, (token, fd.detach()))


def open_channel(options: Settings) -> Channel | None:
    """Makes a channel, or warns and returns None where the system refuses the shared memory."""
    try:
        return Channel(options)
    except OSError as error:
        message = f"mtc_loader: workers send batches the ordinary, slower way ({error})"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
