"""Starts a DataLoader's workers with a collate function that packs.

The function is handed to the worker's loop alone, as its process is made. No other code can call
it, so its result always goes straight into a queue that pickles it.
"""

import contextlib
import copy
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _compat
from .channel import Channel
from .collate import PackedCollate, note_loader
from .messages import message_for
from .stacking import Holes, collate

# Held while the attributes of a loader are exchanged.
_SWAPPING = threading.RLock()


def _collate_and_pack(
    fn: Callable[[Any], Any], channel: Channel, pin: bool, group: int, samples: Any
) -> Any:
    holes = Holes()
    return message_for(collate(fn, samples, holes), holes, channel, pin, group)


@dataclass
class _Launcher:
    """Takes the place of a multiprocessing context's `Process`."""

    make_process: Callable[..., Any]
    channel: Channel
    pin: bool
    group: int

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        call = keywords.get("target"), keywords.get("args", ())
        arguments = _compat.dataloader.worker_arguments(*call) or _compat.nodes.mapper_arguments(
            *call
        )
        if arguments is None:
            return self.make_process(*positional, **keywords)
        name = "collate_fn" if "collate_fn" in arguments else "udf"
        users = arguments[name]
        users = users.__wrapped__ if isinstance(users, PackedCollate) else users
        arguments[name] = partial(_collate_and_pack, users, self.channel, self.pin, self.group)
        process = self.make_process(*positional, **keywords | {"args": tuple(arguments.values())})
        process.mtc_loader_channel = self.channel  # Persistent workers outlive the prefetcher.
        return process


def _context_name(owner: Any) -> str:
    return (
        "multiprocessing_context"
        if isinstance(owner, DataLoader)
        else _compat.nodes.MAPPERS_CONTEXT
    )


def _process_class(owner: Any) -> Any:
    return (getattr(owner, _context_name(owner)) or torch.multiprocessing).Process


def starts_processes(owner: Any) -> bool:
    """Whether the workers of a DataLoader, or of a ParallelMapper, are processes."""
    cls = _process_class(owner)
    return owner.num_workers > 0 and isinstance(cls, type) and issubclass(cls, BaseProcess)


def can_pack(owner: Any) -> bool:
    """Whether the owner's workers are processes, and run a loop that we know."""
    return bool(
        owner.num_workers > 0 and _compat.dataloader.worker_loops() and starts_processes(owner)
    )


@contextlib.contextmanager
def packing_workers(owner: Any, channel: Channel, pin: bool) -> Iterator[None]:
    """Workers that the owner starts inside this context pack. Afterwards the owner is restored."""
    with _SWAPPING:
        theirs = _swap_in(owner, channel, pin)
    try:
        yield
    finally:
        with _SWAPPING:
            for name, value in theirs.items():
                setattr(owner, name, value)


def _swap_in(owner: Any, channel: Channel, pin: bool) -> dict[str, Any]:
    """Gives the owner our settings, and returns those that they have replaced."""
    process_class, name = _process_class(owner), _context_name(owner)
    if isinstance(process_class, _Launcher):
        return {}  # Another thread is in `packing_workers`, and will restore the owner.
    base = getattr(owner, name)
    is_context = isinstance(base, multiprocessing.context.BaseContext)
    context: Any = copy.copy(base if is_context else multiprocessing.get_context())
    context.Process = _Launcher(process_class, channel, pin, channel.new_group(owner))
    if isinstance(collate_fn := getattr(owner, "collate_fn", None), PackedCollate):
        note_loader(collate_fn, owner)  # Persistent workers may have started with that function.
    ours: dict[str, Any] = {name: context}
    if pin:  # The loader's pinning thread would unpack each batch before we see it.
        ours["pin_memory"] = False
    theirs = {key: getattr(owner, key) for key in ours}
    for key, value in ours.items():
        setattr(owner, key, value)
    return theirs
