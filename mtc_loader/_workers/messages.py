"""What a worker puts into its queue in place of a batch.

A message unpickles as the batch. So whatever reads the loader sees ordinary CPU batches, unless it
is a prefetcher's queue that has requested packets, which leave the batch in its slot.
"""

import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .. import _compat
from .._devices import CPU, prepare_to_pin
from .._extension import _C
from .._images import ImageDemand, demand
from .._options import Settings, default_spec
from .channel import Channel, Selection
from .pickling import dumps
from .stacking import Holes


class PacketRequest(NamedTuple):
    """A queue's request for packets, from this loader's workers and with this selection."""

    loader_id: int
    selection: Selection
    images: ImageDemand

    @staticmethod
    def of(loader: object, settings: Settings, images: ImageDemand) -> "PacketRequest":
        return PacketRequest(id(loader), Selection.of(settings), images)

    def covers(self, channel: Channel) -> bool:
        return self.selection == channel.selection and self.loader_id in channel.loader_ids


class Message:
    """Unpickles as what the function returns."""

    def __init__(self, receive: Callable[..., Any], *arguments: Any) -> None:
        self._call = (receive, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def message_for(batch: Any, holes: Holes, channel: Channel, pin: bool, group: int = 0) -> Any:
    """Packs the batch into a slot. Where it cannot, the batch goes whole, with its holes filled.

    `group` is the number of this worker's set, from `Channel.new_group`.
    """
    fallback = batch
    try:
        # With `pin`, a batch without arrays gets a slot too, as only packets are pinned later.
        slot, objects, places = channel.file.pack(batch, channel.pack_spec, holes.tensors, pin)
        if slot is not None:
            holes.fill(places)
            pickled = dumps(objects)
            ticket = slot.ticket()
            worker = get_worker_info()
            slot.hand_over(group, 0 if worker is None else worker.id)
            return Message(
                _receive, channel.token, ticket, pickled, pin, demand.take_workers_notes()
            )
    except OSError as error:
        fallback = Message(_receive_unpacked, channel.token, str(error), batch)
    except Exception:
        pass  # Sent the ordinary way, the batch meets the same error in the trainer, or none.
    holes.fill([None] * len(holes.tensors))
    return fallback


def _receive(
    token: str, ticket: tuple[int, int], pickled: bytes, pin: bool, notes: dict[str, int]
) -> Any:
    if notes:
        demand.add_notes(notes)
    channel = Channel.find(token)
    slot = channel.file.redeem(*ticket)
    objects = pickle.loads(pickled)
    packet = _C.Packet(channel, slot, objects, pin)
    is_relayed = channel.relays and threading.current_thread() in channel.relays
    return packet if is_relayed else unpack_unless_requested(packet)


def unpack_unless_requested(packet: Any) -> Any:
    """A packet becomes its ordinary batch, unless this thread's asker has requested it."""
    if type(packet) is not _C.Packet:
        return packet
    request: Any = _C.asker()
    is_requested = type(request) is PacketRequest and request.covers(packet.channel)
    # The workers should prepare their next batches for whoever has got this one.
    packet.channel.file.wants_images = is_requested and request.images.from_loader
    if is_requested:
        return packet
    if not packet.pin:
        return _C.unpack_slot(packet.slot, packet.objects, default_spec(CPU, True), False)
    try:
        prepare_to_pin()
        return _C.unpack_slot(packet.slot, packet.objects, default_spec(CPU, True, True), True)
    except Exception:
        # The loader raises this error in the batch's place, and then goes on.
        return _compat.dataloader.error_for_delivery()


def _receive_unpacked(token: str, problem: str, batch: Any) -> Any:
    Channel.find(token).warn_once(f"workers send batches the ordinary, slower way ({problem})")
    return batch


def guard_packets(iterator: object) -> None:
    """Keeps the iterator's packets from any reader that has not requested them.

    A loader keeps a batch that arrives out of turn, and gives it to whoever asks next.
    """
    _compat.dataloader.change_deliveries(iterator, unpack_unless_requested)
