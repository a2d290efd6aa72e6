"""Hugging Face Accelerate."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from .._compat import loaded
from .._containers import FrameworkRules
from .._prefetch import Adapter, Prefetcher, Wrapping, rebuilt, source_inside
from .._signatures import signature_of
from .patches import Patch, Undo
from .sharding import lacks_sharding

RULES = FrameworkRules(opens_sequences=False)
_LOADERS = "accelerate.data_loader"
_ACCELERATOR = "accelerate.accelerator", "Accelerator"


class AccelerateAdapter(Adapter):
    def __init__(self) -> None:
        self._patches = {name: Patch() for name in _WRAPPED}
        # The prefetchers that were made before Accelerate was imported.
        self._unseen: weakref.WeakSet[Any] = weakref.WeakSet()

    def wrapping_of(self, source: Any) -> Wrapping | None:
        cls = loaded(_LOADERS, "DataLoaderAdapter")
        # The loader's `__class__` claims to be that of its inner loader, which fools isinstance().
        if not cls or not issubclass(type(source), cls) or "base_dataloader" not in vars(source):
            return None
        dispatcher = loaded(_LOADERS, "DataLoaderDispatcher")
        regroups = bool(dispatcher) and issubclass(type(source), dispatcher)
        target = vars(source).get("device")
        if target is None and (state := _state()) is not None:
            target = state.device
        return Wrapping("base_dataloader", "device", target, RULES, regroups)

    def get_ready(self, holder: object, rules: FrameworkRules | None) -> None:
        if loaded(*_ACCELERATOR) is None:
            self._unseen.add(holder)
        for name, (module, wrapper) in _WRAPPED.items() if rules in (None, RULES) else ():
            if function := loaded(module, name):
                apply = functools.partial(_wrap_in_place, inspect.unwrap(function), wrapper)
                self._patches[name].hold(holder, apply)

    def before_iter(self, holder: object, loader: object) -> bool:
        self.get_ready(holder, None)
        if holder in self._unseen and _accumulates_gradients():
            raise RuntimeError(
                "This Prefetcher was made before Accelerate was imported, so prepare() cannot have "
                "seen its DataLoader, and each epoch would lose its last gradient step. Import "
                "accelerate first, or use Prefetcher(accelerator.prepare(loader))."
            )
        if (state := _state()) is not None and state.num_processes > 1 and lacks_sharding(loader):
            warnings.warn(
                "This Prefetcher's DataLoader is not sharded. Use "
                "Prefetcher(accelerator.prepare(loader)).",
                stacklevel=3,
            )
        return False


def _state() -> Any:
    """Accelerate's process state, or None until the program has made an Accelerator."""
    is_initialized = loaded("accelerate.state", "is_initialized")
    return (
        loaded("accelerate.state", "PartialState")()
        if is_initialized and is_initialized()
        else None
    )


def _accumulates_gradients() -> bool:
    if _state() is None or not torch.is_grad_enabled():
        return False
    gradients = loaded("accelerate.state", "GradientState")()
    return bool(gradients.num_steps > 1 and gradients.sync_with_dataloader)


def _skipping_inside(skip: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate would take a prefetcher for a plain DataLoader, and build one of those."""
    return rebuilt(dataloader, lambda source: skip(source, *args, **kwargs))


def _preparing_inside(
    prepare: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any
) -> Any:
    """Accelerate would return a prefetcher as it is, and so miss the end of each epoch."""
    prepared = prepare(accelerator, *map(source_inside, args), **kwargs)
    if not any(isinstance(each, Prefetcher) for each in args):
        return prepared
    pairs = zip(args, prepared if len(args) > 1 else [prepared], strict=True)
    wrapped = tuple(rebuilt(given, lambda _, made=made: made) for given, made in pairs)  # type: ignore[misc]
    return wrapped if len(args) > 1 else wrapped[0]


def _preparing_loader_inside(
    prepare: Callable[..., Any], accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    return rebuilt(data_loader, lambda source: prepare(accelerator, source, *args, **kwargs))


# The functions that are to look inside a prefetcher, each with its module and its wrapper.
_WRAPPED: dict[str, tuple[str, Callable[..., Any]]] = {
    "skip_first_batches": (_LOADERS, _skipping_inside),
    "Accelerator.prepare": ("accelerate.accelerator", _preparing_inside),
    "Accelerator.prepare_data_loader": ("accelerate.accelerator", _preparing_loader_inside),
}


def _relay(*args: Any, _wrapper: Any, **kwargs: Any) -> Any:
    return _wrapper(*args, **kwargs)


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> Undo:
    """Makes the function call `wrapper(its old self, ...)`.

    Programs look the function up before they make a prefetcher, so a new attribute would be late.
    """
    if type(function) is not FunctionType or function.__closure__:
        warnings.warn(
            f"Call this Accelerate's {function.__name__}() before you wrap.", stacklevel=2
        )
        return lambda: None
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = signature_of(function)  # type: ignore[attr-defined]
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, original)}
    function.__code__, function.__defaults__ = _relay.__code__, None

    def undo() -> None:
        function.__code__, function.__defaults__ = original.__code__, original.__defaults__
        function.__kwdefaults__ = original.__kwdefaults__
        del function.__signature__  # type: ignore[attr-defined]

    return undo
