"""Fabric's loaders, and a Prefetcher that is passed straight to a Lightning Trainer."""

import functools
import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ... import _compat
from ..._containers import FrameworkRules
from ..._prefetch import Adapter, Prefetcher, Wrapping, pipeline_of, rebuilt
from ..patches import Patch, Undo
from ..sharding import lacks_sharding

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
RULES = FrameworkRules(opens_sequences=True)

_UNSHARDED = (
    "Lightning cannot add its distributed sampler to a DataLoader inside a Prefetcher, so every "
    "rank would read the whole dataset. Pass the DataLoader itself, and add "
    "mtc_loader.lightning.PrefetchCallback() to the Trainer's callbacks."
)


def _inside(loader: object) -> object:
    """The source inside the user's own prefetchers, or the loader itself if it is none."""
    while isinstance(loader, Prefetcher) and not pipeline_of(loader).is_inner:
        loader = pipeline_of(loader).source.iterable
    return loader


def _sparing_prefetchers(trial: Callable[..., Any]) -> Callable[..., Any]:
    """Lightning calls iter() on what is not a DataLoader, only to see that it can.

    Passed on, that call would start workers and draw a seed, and so change the epoch's order.
    """

    @functools.wraps(trial)
    def guarded(loader: object, *args: Any, **kwargs: Any) -> Any:
        return None if isinstance(_inside(loader), DataLoader) else trial(loader, *args, **kwargs)

    return guarded


def _preparing_inside(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """For predictions, Lightning makes a new loader that notes the indices of its batches."""

    @functools.wraps(prepare)
    def guarded(connector: object, dataloader: object, *args: Any, **kwargs: Any) -> Any:
        source = _inside(dataloader)
        hidden = source is not dataloader and lacks_sharding(source)
        if hidden and _compat.lightning.would_add_sampler(connector, source):
            raise RuntimeError(_UNSHARDED)
        return rebuilt(dataloader, lambda loader: prepare(connector, loader, *args, **kwargs))

    return guarded


def _rebuilding_inside(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def guarded(dataloader: object, *args: Any, **kwargs: Any) -> Any:
        return rebuilt(dataloader, lambda loader: update(loader, *args, **kwargs))

    return guarded


def _guard(steps: _compat.lightning.SetUpSteps) -> Undo:
    guards: list[Any] = [(place, _sparing_prefetchers) for place in steps.trials]
    guards += [(steps.preparing, _preparing_inside), (steps.rebuilding, _rebuilding_inside)]
    made = [(owner, name, guard(getattr(owner, name))) for (owner, name), guard in guards]
    for owner, name, guarded in made:
        setattr(owner, name, guarded)

    def undo() -> None:
        for owner, name, guarded in made:
            if getattr(owner, name) is guarded:  # Else another library's patch calls ours.
                setattr(owner, name, guarded.__wrapped__)

    return undo


def _may_have_a_trainer() -> bool:
    """Searches the heap. This runs once, for a Prefetcher made before Lightning's import."""
    trainers = tuple(filter(None, (_compat.loaded(package, "Trainer") for package in PACKAGES)))
    return gc.get_freeze_count() > 0 or any(issubclass(type(x), trainers) for x in gc.get_objects())


class LightningAdapter(Adapter):
    """A Trainer has no hook that sees a loader first, so three of its steps are wrapped.

    The wrappers stay while the user has a Prefetcher around a DataLoader. For anything else, they
    only call what they wrap.
    """

    def __init__(self) -> None:
        self._patches = {package: Patch() for package in PACKAGES}

    def wrapping_of(self, source: object) -> Wrapping | None:
        attributes = _compat.lightning.fabric_attributes(source)
        if attributes is None:
            return None
        return Wrapping(*attributes, getattr(source, attributes[1]), RULES)

    def get_ready(self, holder: object, rules: FrameworkRules | None) -> None:
        for package, patch in self._patches.items() if rules is None else ():
            if package in sys.modules and (steps := _compat.lightning.loader_set_up_steps(package)):
                patch.hold(holder, functools.partial(_guard, steps))

    def before_iter(self, holder: object, loader: object) -> bool:
        was_guarded = self._is_guarded()
        self.get_ready(holder, None)
        if was_guarded:
            return False
        if self._is_guarded():
            return _may_have_a_trainer()  # This iter() may be a Trainer's unpatched trial.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and lacks_sharding(loader):
            warnings.warn(f"If this Prefetcher feeds a Trainer: {_UNSHARDED}", stacklevel=3)
        return True

    def _is_guarded(self) -> bool:
        return all(x.is_applied for package, x in self._patches.items() if package in sys.modules)
