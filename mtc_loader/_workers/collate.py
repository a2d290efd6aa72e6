"""Packing for a DataLoader that no prefetcher reads."""

import os
import threading
import types
from collections.abc import Callable
from multiprocessing import context
from typing import Any

from torch.utils.data import default_collate

from .. import _compat
from .._options import Options, check
from .channel import Channel, open_channel
from .messages import message_for
from .stacking import Holes, collate

_NOTHING = object()
_METHODS = (types.MethodType, types.BuiltinFunctionType)


class _ResultPacker:
    """Takes over `put` of one worker's result queue, and packs the batch that passes through."""

    def __init__(self, results: Any, channel: Channel) -> None:
        self.latest: Any = _NOTHING
        self._channel = channel
        self._put, results.put = results.put, self.put

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        batch, self.latest = self.latest, _NOTHING
        match item:
            case (index, result) if result is batch:
                item = index, self._pack(batch)
            case (index, tuple((result, worker, state))) if result is batch:  # torchdata's loop
                item = index, (self._pack(batch), worker, state)
        self._put(item, *args, **kwargs)

    def _pack(self, batch: Any) -> Any:
        return message_for(batch, Holes(), self._channel, pin=False)


class PackedCollate:
    """Returns what the wrapped function returns, and shares its attributes.

    This object cannot know who calls it. So the batch is packed later, if it reaches the worker's
    queue.
    """

    __wrapped__: Callable[[Any], Any]
    __channel: Channel | None
    __packers: dict[int, _ResultPacker | None]

    def __init__(self, collate_fn: Callable[[Any], Any], channel: Channel | None) -> None:
        vars(self).update(
            __wrapped__=collate_fn, _PackedCollate__channel=channel, _PackedCollate__packers={}
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_PackedCollate__")):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A method takes no attributes, and PyTorch's own function is not ours to change.
        wrapped = self.__wrapped__
        if name.startswith("__") or wrapped is default_collate or isinstance(wrapped, _METHODS):
            vars(self)[name] = value
        else:
            setattr(wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return packed_collate, (self.__wrapped__,)
        return PackedCollate, (self.__wrapped__, self.__channel)

    def __call__(self, samples: Any) -> Any:
        packer = self.__packer() if threading.current_thread() is threading.main_thread() else None
        if packer is None:
            return self.__wrapped__(samples)
        batch = packer.latest = collate(self.__wrapped__, samples, holes=None)
        return batch

    def __packer(self) -> _ResultPacker | None:
        process = os.getpid()
        if process not in self.__packers:
            arguments = _compat.dataloader.own_worker_arguments()
            if arguments and arguments["collate_fn"] is self and self.__channel is not None:
                self.__packers[process] = _ResultPacker(arguments["data_queue"], self.__channel)
        return self.__packers.setdefault(process, None)


def note_loader(collate_fn: PackedCollate, loader: object) -> None:
    """Lets a prefetcher of the loader request the packets that this function makes."""
    if (channel := vars(collate_fn)["_PackedCollate__channel"]) is not None:
        channel.loader_ids.add(id(loader))


def packed_collate(collate_fn: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """Makes a DataLoader's workers send each batch as one block of reused shared memory.

    The loader's consumer sees ordinary CPU batches. A `Prefetcher` does this by itself.

    Args:
        collate_fn: The function to run first. None is `torch.utils.data.default_collate`.

    Raises:
        TypeError: `collate_fn` is not callable.

    Example:
        loader = DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=packed_collate())
        for batch in loader:
            train_step(start_copy(batch, "cuda").get())
    """
    if collate_fn is None:
        collate_fn = default_collate
    if not callable(collate_fn):
        raise TypeError(f"collate_fn must be callable, got {collate_fn!r}")
    return PackedCollate(collate_fn, open_channel(check(Options, {})))
