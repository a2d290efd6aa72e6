"""Fabric's loaders, and a Prefetcher that is passed straight to a Lightning Trainer."""

import functools
import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._containers import Movement
from .._prefetch import Adapter, Prefetcher, Wrapping, pipeline_of, rebuilt
from .sharding import lacks_sharding

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
MOVEMENT = Movement(opens_sequences=True)

_UNSHARDED = (
    "Lightning cannot add its distributed sampler to a DataLoader inside a Prefetcher, so every "
    "rank would read the whole dataset. Pass the DataLoader itself, and add "
    "mtc_loader.lightning.PrefetchCallback() to the Trainer's callbacks."
)


def _sparing_prefetchers(trial: Callable[..., Any]) -> Callable[..., Any]:
    """Lightning calls iter() on what is not a DataLoader, only to see that it can.

    Passed on, that call would start workers and draw a seed, and so change the epoch's order.
    """

    @functools.wraps(trial)
    def guarded(loader: object, *args: Any, **kwargs: Any) -> Any:
        return None if isinstance(loader, Prefetcher) else trial(loader, *args, **kwargs)

    return guarded


def _preparing_inside(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """For predictions, Lightning makes a new loader that notes the indices of its batches."""

    @functools.wraps(prepare)
    def guarded(connector: object, dataloader: object, *args: Any, **kwargs: Any) -> Any:
        source = dataloader
        while isinstance(source, Prefetcher) and not pipeline_of(source).is_inner:
            source = pipeline_of(source).source.iterable
        hidden = source is not dataloader and lacks_sharding(source)
        if hidden and _compat.would_add_sampler(connector, source):
            raise RuntimeError(_UNSHARDED)
        return rebuilt(dataloader, lambda loader: prepare(connector, loader, *args, **kwargs))

    return guarded


def _rebuilding_inside(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def guarded(dataloader: object, *args: Any, **kwargs: Any) -> Any:
        return rebuilt(dataloader, lambda loader: update(loader, *args, **kwargs))

    return guarded


def _may_have_a_trainer() -> bool:
    """It searches the heap, once in a process that imports Lightning after its last Prefetcher."""
    trainers = tuple(filter(None, (_compat.loaded(package, "Trainer") for package in PACKAGES)))
    return gc.get_freeze_count() > 0 or any(issubclass(type(x), trainers) for x in gc.get_objects())


class LightningAdapter(Adapter):
    """A Trainer has no hook that sees a loader first, so three of its steps are wrapped.

    For anything but a Prefetcher, the wrappers only call what they wrap.
    """

    def __init__(self) -> None:
        self._guarded: set[str] = set()

    def wrapping_of(self, source: object) -> Wrapping | None:
        attributes = _compat.fabric_attributes(source)
        if attributes is None:
            return None
        return Wrapping(*attributes, getattr(source, attributes[1]), MOVEMENT)

    def sampler_inside(self, sampler: object) -> Any:
        return _compat.sampler_inside(sampler)

    def get_ready(self) -> None:
        for package in self._unguarded():
            if steps := _compat.loader_set_up_steps(package):
                guards: list[Any] = [(place, _sparing_prefetchers) for place in steps.trials]
                guards += [
                    (steps.preparing, _preparing_inside),
                    (steps.rebuilding, _rebuilding_inside),
                ]
                for (owner, name), guard in guards:
                    setattr(owner, name, guard(getattr(owner, name)))
                self._guarded.add(package)

    def before_iter(self, source: object) -> bool:
        if not self._unguarded():
            return False
        self.get_ready()
        if not self._unguarded():
            return _may_have_a_trainer()  # If so, its trial has begun without the guard.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and lacks_sharding(source):
            warnings.warn(f"If this Prefetcher feeds a Trainer: {_UNSHARDED}", stacklevel=3)
        return True

    def _unguarded(self) -> list[str]:
        return [name for name in PACKAGES if name in sys.modules and name not in self._guarded]
