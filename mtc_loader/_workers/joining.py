"""Has the workers of a StatefulDataLoader pack, although they have started without us.

Such a loader starts them as soon as it is asked for its state, and their seeds and their order are
drawn by then. So they are not started again. Each is told through its queue of tasks, and packs
what it sends from then on.
"""

import contextlib
import multiprocessing
import queue
from functools import partial
from typing import Any

from .. import _compat
from .channel import Channel, inherit
from .collate import PackedCollate
from .messages import Message, guard_packets, message_for
from .stacking import Holes


def join_running_workers(iterator: object, loader: object, channel: Channel, pin: bool) -> None:
    """Tells a StatefulDataLoader's running workers to pack. Any other iterator is left alone."""
    workers = _compat.dataloader.stateful_workers(iterator)
    if workers is None:
        return
    group = channel.new_group(loader)
    for process, tasks in zip(workers.processes, workers.tasks, strict=True):
        if hasattr(process, "mtc_loader_channel"):
            continue
        if workers.pinner is not None:
            guard_packets(iterator)
            channel.relays.add(workers.pinner)
        process.mtc_loader_channel = channel
        # An iterator that has been read to its end has closed its queues.
        with contextlib.suppress(ValueError):
            tasks.put(Message(_start_packing, channel.inheritance(), pin, group))


def _start_packing(inheritance: tuple[Any, ...], pin: bool, group: int) -> None:
    """Runs in the worker, inside its wait for a task. That wait then seems to have timed out."""
    with contextlib.suppress(Exception):  # Its batches then travel the ordinary way.
        channel, arguments = inherit(*inheritance), _compat.dataloader.own_worker_arguments()
        if arguments is not None and not isinstance(arguments["collate_fn"], PackedCollate):
            multiprocessing.current_process().mtc_loader_channel = channel  # type: ignore[attr-defined]
            results = arguments["data_queue"]
            results.put = partial(_put_packed, results.put, channel, pin, group)
    raise queue.Empty


def _put_packed(
    put: Any, channel: Channel, pin: bool, group: int, item: Any, *args: Any, **kwargs: Any
) -> None:
    match item:
        case (int(index), tuple((batch, worker, state))) if not _compat.dataloader.is_signal(batch):
            item = index, (message_for(batch, Holes(), channel, pin, group), worker, state)
    put(item, *args, **kwargs)
