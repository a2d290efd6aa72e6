"""What a worker puts into its queue in place of a batch.

A message unpickles as the batch. So whatever reads the loader sees ordinary CPU batches, unless its
thread has asked for packets in order to upload them.
"""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from .._devices import CPU
from .._extension import _C
from .._options import default_spec
from .channel import Channel
from .gate import current
from .stacking import Holes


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


def message_for(batch: Any, holes: Holes, channel: Channel, pin: bool) -> Any:
    """Packs the batch into a slot. Where it cannot, the batch goes whole, with its holes filled."""
    fallback = batch
    try:
        slot, objects, places = channel.file.pack(batch, channel.pack_spec, holes.tensors)
        if slot is not None:
            holes.fill(places)
            pickled = bytes(ForkingPickler.dumps(objects))
            ticket = slot.ticket()
            slot.hand_over()
            return _Message(_receive, channel.token, ticket, pickled, pin)
    except OSError as error:
        fallback = _Message(_receive_unpacked, channel.token, str(error), batch)
    except Exception:
        pass  # Sent the ordinary way, the batch meets the same error in the trainer, or none.
    holes.fill([None] * len(holes.tensors))
    return fallback


def _receive(token: str, ticket: tuple[int, int], pickled: bytes, pin: bool) -> Any:
    channel = Channel.find(token)
    slot = channel.file.redeem(*ticket)
    objects = pickle.loads(pickled)
    if (waiter := current.waiter) is not None and waiter.selection == channel.selection:
        return Packet(channel, slot, objects)
    if pin:
        torch.cuda.init()
    return _C.unpack_slot(slot, objects, default_spec(CPU, True), pin)


def _receive_unpacked(token: str, problem: str, batch: Any) -> Any:
    Channel.find(token).warn_once(f"workers send batches the ordinary, slower way ({problem})")
    return batch
