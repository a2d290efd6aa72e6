"""Hugging Face Accelerate."""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .._compat import loaded
from .._containers import FrameworkRules
from .._prefetch import Adapter, Wrapping, rebuilt
from .patches import Patch, Undo
from .sharding import lacks_sharding

RULES = FrameworkRules(opens_sequences=False)
_LOADERS = "accelerate.data_loader"


class AccelerateAdapter(Adapter):
    def __init__(self) -> None:
        self._patch = Patch()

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
        if rules in (None, RULES) and (skip := loaded(_LOADERS, "skip_first_batches")):
            self._patch.hold(holder, lambda: _wrap_in_place(inspect.unwrap(skip), _skipping_inside))

    def before_iter(self, holder: object, loader: object) -> bool:
        self.get_ready(holder, None)
        if (state := _state()) is not None and state.num_processes > 1 and lacks_sharding(loader):
            warnings.warn(
                "This Prefetcher's DataLoader is not sharded, and accelerator.prepare() cannot see "
                "into a Prefetcher. Use Prefetcher(accelerator.prepare(loader)).",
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


def _skipping_inside(skip: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate would take a prefetcher for a plain DataLoader, and build one of those."""
    return rebuilt(dataloader, lambda source: skip(source, *args, **kwargs))


def _relay(*args: Any, _wrapper: Any, **kwargs: Any) -> Any:
    return _wrapper(*args, **kwargs)


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> Undo:
    """Makes the function call `wrapper(its old self, ...)`.

    Programs import it by name before they make a prefetcher, so a new attribute would miss them.
    """
    if type(function) is not FunctionType or function.__closure__:
        warnings.warn("Call this Accelerate's skip_first_batches() before you wrap.", stacklevel=2)
        return lambda: None
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, original)}
    function.__code__, function.__defaults__ = _relay.__code__, None

    def undo() -> None:
        function.__code__, function.__defaults__ = original.__code__, original.__defaults__
        function.__kwdefaults__ = original.__kwdefaults__
        del function.__signature__  # type: ignore[attr-defined]

    return undo
