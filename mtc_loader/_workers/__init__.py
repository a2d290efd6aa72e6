"""Carries batches from a DataLoader's workers to the training process, each as one block."""

from .channel import Channel, open_channel
from .collate import PackedCollate, packed_collate
from .joining import join_running_workers
from .launching import can_pack, packing_workers, starts_processes
from .messages import PacketRequest, guard_packets

__all__ = [
    "Channel",
    "PackedCollate",
    "PacketRequest",
    "can_pack",
    "guard_packets",
    "join_running_workers",
    "open_channel",
    "packed_collate",
    "packing_workers",
    "starts_processes",
]
