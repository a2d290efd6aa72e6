"""What a worker puts into its queue in place of a batch.

A message unpickles as the batch. So whatever reads the loader sees ordinary CPU batches, unless its
thread has asked for packets in order to upload them.
"""

import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._devices import CPU, prepare_to_pin
from .._extension import _C
from .._options import default_spec
from .channel import Channel
from .gate import current
from .pickling import dumps
from .stacking import Holes


class Packet(NamedTuple):
    """A batch that is still in its slot. Dropping it frees the slot."""

    channel: Channel
    slot: _C.Slot
    objects: list[Any]
    #: Whether its loader would have pinned it.
    pin: bool


class Message:
    """Unpickles as what the function returns."""

    def __init__(self, receive: Callable[..., Any], *arguments: Any) -> None:
        self._call = (receive, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def message_for(batch: Any, holes: Holes, channel: Channel, pin: bool) -> Any:
    """Packs the batch into a slot. Where it cannot, the batch goes whole, with its holes filled."""
    fallback = batch
    try:
        # Only what comes with a block is pinned on arrival.
        slot, objects, places = channel.file.pack(batch, channel.pack_spec, holes.tensors, pin)
        if slot is not None:
            holes.fill(places)
            pickled = dumps(objects)
            ticket = slot.ticket()
            slot.hand_over()
            return Message(_receive, channel.token, ticket, pickled, pin)
    except OSError as error:
        fallback = Message(_receive_unpacked, channel.token, str(error), batch)
    except Exception:
        pass  # Sent the ordinary way, the batch meets the same error in the trainer, or none.
    holes.fill([None] * len(holes.tensors))
    return fallback


def _receive(token: str, ticket: tuple[int, int], pickled: bytes, pin: bool) -> Any:
    channel = Channel.find(token)
    slot = channel.file.redeem(*ticket)
    objects = pickle.loads(pickled)
    packet = Packet(channel, slot, objects, pin)
    is_relayed = channel.relays and threading.current_thread() in channel.relays
    return Sealed(packet) if is_relayed else _unless_wanted(packet)


class Sealed:
    """A packet, in a form that a loader's pinning does not look into."""

    def __init__(self, packet: Packet) -> None:
        self._packet = packet

    def open(self) -> Any:
        return _unless_wanted(self._packet)


def _unless_wanted(packet: Packet) -> Any:
    """The ordinary batch, unless this thread has asked for such packets."""
    if (waiter := current.waiter) is not None and waiter.selection == packet.channel.selection:
        return packet
    if packet.pin:
        prepare_to_pin()
    spec = default_spec(CPU, True, packet.pin)
    return _C.unpack_slot(packet.slot, packet.objects, spec, packet.pin)


def _receive_unpacked(token: str, problem: str, batch: Any) -> Any:
    Channel.find(token).warn_once(f"workers send batches the ordinary, slower way ({problem})")
    return batch


class Unpacking(Iterator[Any]):
    """Stands in for a loader's iterator that others may read after a prefetcher has."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("iterator"), name)

    def __next__(self) -> Any:
        batch = next(self.iterator)
        return _unless_wanted(batch) if type(batch) is Packet else batch
