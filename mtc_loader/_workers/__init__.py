"""Carries batches from a DataLoader's workers to the training process, each as one block."""

from .channel import Channel, Selection, open_channel
from .collate import PackedCollate, packed_collate
from .gate import Abandoned, Gate, Waiter, current, gate_of
from .joining import join_running_workers
from .launching import can_pack, packing_workers
from .messages import Packet, Unpacking
from .tasks import take_over_tasks

__all__ = [
    "Abandoned",
    "Channel",
    "Gate",
    "PackedCollate",
    "Packet",
    "Selection",
    "Unpacking",
    "Waiter",
    "can_pack",
    "current",
    "gate_of",
    "join_running_workers",
    "open_channel",
    "packed_collate",
    "packing_workers",
    "take_over_tasks",
]
