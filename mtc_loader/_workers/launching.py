"""Starts a DataLoader's workers with a collate function that packs.

The function is handed to the worker's loop alone, as its process is made. No other code can call
it, so its result always goes straight into a queue that pickles it.
"""

import contextlib
import copy
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _compat
from .channel import Channel
from .collate import PackedCollate
from .messages import message_for
from .stacking import Holes, collate


def _collate_and_pack(fn: Callable[[Any], Any], channel: Channel, pin: bool, samples: Any) -> Any:
    holes = Holes()
    return message_for(collate(fn, samples, holes), holes, channel, pin)


@dataclass
class _Launcher:
    """Takes the place of a multiprocessing context's `Process`."""

    make_process: Callable[..., Any]
    channel: Channel
    pin: bool

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        arguments = _compat.worker_arguments(keywords.get("target"), keywords.get("args", ()))
        if arguments is None:
            return self.make_process(*positional, **keywords)
        users = arguments["collate_fn"]
        users = users.__wrapped__ if isinstance(users, PackedCollate) else users
        arguments["collate_fn"] = partial(_collate_and_pack, users, self.channel, self.pin)
        process = self.make_process(*positional, **keywords | {"args": tuple(arguments.values())})
        process.mtc_loader_channel = self.channel  # Persistent workers outlive the prefetcher.
        return process


def _process_class(loader: DataLoader[Any]) -> Any:
    return (loader.multiprocessing_context or torch.multiprocessing).Process


def can_pack(loader: DataLoader[Any]) -> bool:
    """Whether its workers would be processes, with a loop that we know."""
    cls = _process_class(loader)
    return isinstance(cls, type) and issubclass(cls, BaseProcess) and bool(_compat.worker_loops())


@contextlib.contextmanager
def packing_workers(loader: DataLoader[Any], channel: Channel, pin: bool) -> Iterator[None]:
    """Workers that the loader starts in here pack. The loader is as it was afterwards."""
    theirs, pin_memory = loader.multiprocessing_context, loader.pin_memory
    ours: Any = copy.copy(theirs or multiprocessing.get_context())
    ours.Process = _Launcher(_process_class(loader), channel, pin)
    try:
        # The loader's pinning thread would unpack each batch before we see it.
        loader.multiprocessing_context, loader.pin_memory = ours, False
        yield
    finally:
        loader.multiprocessing_context, loader.pin_memory = theirs, pin_memory
