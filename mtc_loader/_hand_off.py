"""Carries a batch from a DataLoader worker to the training process as one block.

The worker's collate function returns a message that unpickles as the batch. So whatever reads the
loader sees ordinary CPU batches, unless its thread has asked for packets in order to upload them.
"""

import contextlib
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, get_worker_info

from ._channel import Channel, Selection, open_channel
from ._extension import _C
from ._options import CPU, CopyOptions, make_spec
from ._stacking import Stacker

_receiver = threading.local()


class Packet(NamedTuple):
    """A batch that is still in its slot. Dropping it frees the slot."""

    channel: Channel
    slot: _C.Slot
    objects: list[Any]


class _Message:
    def __init__(self, receive: Callable[..., Any], *arguments: Any) -> None:
        self._call = (receive, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class PackingCollate:
    """A collate function that packs its result when it runs in a worker."""

    def __init__(self, collate_fn: Callable[[Any], Any], channel: Channel, pin: bool) -> None:
        self.__wrapped__ = collate_fn
        self._channel = channel
        self._pin = pin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, samples: Any) -> Any:
        if not _is_called_by_worker():
            return self.__wrapped__(samples)
        stacker = Stacker()
        batch = stacker.collate(self.__wrapped__, samples)
        try:
            message = self._pack(batch, stacker)
        except OSError as error:
            message = _Message(_receive_unpacked, self._channel.token, str(error), batch)
        except Exception:
            # Sent the ordinary way, the batch meets the same error in the trainer, or none.
            message = None
        else:
            if message is not None:
                return message
        stacker.fill([None] * len(stacker.holes))
        return batch if message is None else message

    def _pack(self, batch: Any, stacker: Stacker) -> _Message | None:
        slot, objects, places = self._channel.file.pack(
            batch, self._channel.pack_spec, stacker.holes
        )
        if slot is None:
            return None
        stacker.fill(places)
        pickled = bytes(ForkingPickler.dumps(objects))
        ticket = slot.ticket()
        slot.hand_over()
        return _Message(_receive, self._channel.token, ticket, pickled, self._pin)


def _is_called_by_worker() -> bool:
    """Whether the result goes straight into a worker's queue, and not to code that reads it."""
    if get_worker_info() is None:
        return False
    fetcher = sys._getframe(2)
    loop = fetcher.f_back
    return (
        fetcher.f_code.co_name == "fetch"
        and loop is not None
        and loop.f_code.co_name == "_worker_loop"
    )


def _receive(token: str, ticket: tuple[int, int], pickled: bytes, pin: bool) -> Any:
    channel = Channel.find(token)
    slot = channel.file.redeem(*ticket)
    objects = pickle.loads(pickled)
    if getattr(_receiver, "selection", None) == channel.selection:
        return Packet(channel, slot, objects)
    if pin:
        torch.cuda.init()
    return _C.unpack_slot(slot, objects, make_spec(CPU, True, *CopyOptions()), pin)


def _receive_unpacked(token: str, problem: str, batch: Any) -> Any:
    Channel.find(token).warn_once(f"workers send batches the ordinary, slower way ({problem})")
    return batch


@contextlib.contextmanager
def receiving_packets(selection: Selection | None) -> Iterator[None]:
    """On this thread, batches that were packed with this selection arrive as packets."""
    _receiver.selection = selection
    try:
        yield
    finally:
        _receiver.selection = None


def packed_collate(collate_fn: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """Makes a DataLoader's workers send each batch as one block of reused shared memory.

    The loader's consumer sees ordinary CPU batches. A `Prefetcher` does this by itself.

    Args:
        collate_fn: The function to run first. None is `torch.utils.data.default_collate`.
    """
    if collate_fn is None:
        collate_fn = default_collate
    if not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable, got {collate_fn!r}")
    channel = open_channel(CopyOptions())
    return collate_fn if channel is None else PackingCollate(collate_fn, channel, pin=False)
