"""Prefetching for Hugging Face's Trainer."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from transformers import Seq2SeqTrainer, Trainer
from typing_extensions import Unpack

from . import _compat
from ._devices import resolve_device
from ._integrations.accelerate import RULES
from ._options import PrefetchOptions, Settings, changes_batches, check, takes
from ._prefetch import Prefetcher, inner_prefetcher, wrapping_of

__all__ = ["enable_prefetch"]

_LOADER_METHODS = [f"get_{kind}_dataloader" for kind in ("train", "eval", "test", "resumed")]
# The loader inside each prefetcher that we have made.
_LOADERS: "weakref.WeakKeyDictionary[Prefetcher[Any], Any]" = weakref.WeakKeyDictionary()

TrainerT = TypeVar("TrainerT", bound=Trainer)


@takes(PrefetchOptions, convert_numpy=False)
def enable_prefetch(trainer: TrainerT, **options: Unpack[PrefetchOptions]) -> TrainerT:
    """Prefetches the batches of `train`, `evaluate` and `predict`, and returns the trainer.

    It takes the options of `Prefetcher`, but for `out`. It leaves NumPy arrays alone by default, as
    the Trainer does. A second call replaces the options of the first.

    Args:
        trainer: A `Trainer`, or an instance of a subclass, which may make its own loaders.

    Raises:
        TypeError: `trainer` is no Trainer, or an option is unknown or has the wrong type.
        ValueError: An option's value is not valid, or `out` is given.
        RuntimeError: As a loader is made, where it would have to stand aside although it has been
            given `dtype` or `transform`.

    Example:
        arguments = transformers.TrainingArguments("runs", dataloader_num_workers=4)
        trainer = enable_prefetch(transformers.Trainer(model, arguments, train_dataset=dataset))
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
    settings = check(PrefetchOptions, {"convert_numpy": False, **options}, "enable_prefetch")
    if settings["out"] is not None:
        raise ValueError(
            "out would be overwritten, because a Trainer holds several batches at once"
        )
    if (wrapper := vars(trainer).get("mtc_loader_wrapper")) is None:
        wrapper = vars(trainer)["mtc_loader_wrapper"] = _Wrapper(trainer)
        for name in filter(partial(hasattr, trainer), _LOADER_METHODS):
            own = vars(trainer).get(name) or partial(getattr(type(trainer), name), trainer)
            setattr(trainer, name, partial(wrapper, own))
    wrapper.settings = settings
    return trainer


class _Wrapper:
    """Puts a prefetcher around what one of a trainer's loader methods returns."""

    def __init__(self, trainer: Any) -> None:
        self.settings: Settings = {}
        self._trainer = trainer
        self._is_inside = False
        self._has_warned = False

    def __call__(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:  # One of the methods builds on another.
            return method(*args, **kwargs)
        try:
            self._is_inside = True
            named = {name: _unwrapped(value) for name, value in kwargs.items()}
            loader = method(*map(_unwrapped, args), **named)
        finally:
            self._is_inside = False
        obstacle = self._obstacle(loader)
        if obstacle is None:
            device = resolve_device(self._device(loader))
            prefetcher = inner_prefetcher(loader, device, self.settings, RULES)
            _LOADERS[prefetcher] = loader
            return prefetcher
        if changes_batches(self.settings):
            raise RuntimeError(
                f"enable_prefetch cannot apply dtype or transform, because {obstacle}."
            )
        if not self._has_warned and self._trainer.is_world_process_zero():
            warnings.warn(f"enable_prefetch stands aside, because {obstacle}.", stacklevel=2)
        self._has_warned = True
        return loader

    def _device(self, loader: Any) -> Any:
        return wrapping.target if (wrapping := _placing(loader)) else self._trainer.args.device

    def _obstacle(self, loader: Any) -> str | None:
        if isinstance(loader, Prefetcher):
            return "the loader is a Prefetcher already"
        if self._trainer.args.device.type == "xla":
            return "XLA has a device loader of its own"
        for name in () if _placing(loader) else _compat.transformers.TRAINERS_MOVERS:
            stock = [_compat.method_of(cls, name) for cls in (Trainer, Seq2SeqTrainer)]
            if _compat.method_of(self._trainer, name) not in stock:
                return (
                    f"{name} is overridden, and gets its batches on the CPU from a loader that "
                    "accelerator.prepare() has not given a device"
                )
        return None


def _unwrapped(argument: Any) -> Any:
    """`get_resumed_dataloader` is given the training loader, and makes another from it."""
    return _LOADERS.get(argument, argument) if type(argument) is Prefetcher else argument


def _placing(loader: Any) -> Any:
    """How Accelerate wraps the loader, if it also moves the batches."""
    wrapping = wrapping_of(loader)
    is_placing = wrapping and (wrapping.regroups or vars(loader).get(wrapping.device) is not None)
    return wrapping if is_placing else None
