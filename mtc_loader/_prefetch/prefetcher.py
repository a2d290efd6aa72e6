"""The drop-in wrapper around an iterable of batches."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, Protocol, overload

import numpy as np
import torch
from torch.utils.data import DataLoader
from typing_extensions import Self, TypeVar, Unpack

from .._containers import FrameworkRules
from .._copy import last_steps
from .._devices import DeviceLike, check_device, resolve_device
from .._options import PrefetchOptions, ReadingOptions, Settings, check, restored, stored, takes
from .._padding import Pad
from .adapters import ADAPTERS, iterate_around, wrapping_of
from .pipeline import Pipeline
from .stats import PrefetchStats

_REPOSITIONING = ("load_state_dict", "reset", "seek")

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True, default=Any)


class _Indexed(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


class Prefetcher(Generic[T_co]):
    """Yields the batches of `source` on `device`.

    The source's code runs when it would in a plain loop, and batches that a DataLoader's workers
    have finished are uploaded ahead. `depth=N` reads any other source N batches ahead.

    It can be iterated many times. Attribute reads and writes reach the source. It has
    `state_dict()` and `load_state_dict()` exactly when the source has, or the loader that a
    framework has wrapped in it, and they describe the last batch that was delivered.

    Example:
        with Prefetcher(loader, "cuda") as batches:
            for batch in batches:
                train_step(batch)
            print(batches.stats())
    """

    # Our own names are mangled, so that they hide none of the source's.
    __source: Any
    __pipeline: Pipeline
    __inner: "Prefetcher[Any] | None"
    __settings: Settings

    @overload
    def __init__(
        self: "Prefetcher[T]",
        source: Iterable[Any] | _Indexed,
        device: DeviceLike = None,
        *,
        transform: Callable[[Any], T],
        out: Any = None,
        **options: Unpack[ReadingOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Prefetcher[Any]",
        source: Iterable[Pad | np.ndarray[Any, Any]],
        device: DeviceLike = None,
        *,
        transform: None = None,
        out: Any = None,
        **options: Unpack[ReadingOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Prefetcher[T]",
        source: Iterable[T],
        device: DeviceLike = None,
        *,
        transform: None = None,
        out: Any = None,
        **options: Unpack[ReadingOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Prefetcher[Any]",
        source: Iterable[Any] | _Indexed,
        device: DeviceLike = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        out: Any = None,
        **options: Unpack[ReadingOptions],
    ) -> None: ...
    @takes(PrefetchOptions)
    def __init__(
        self, source: Any, device: DeviceLike = None, **options: Unpack[PrefetchOptions]
    ) -> None:
        """Reads nothing until it is iterated.

        Args:
            source: Any iterable, such as a DataLoader.
            device: The target. None is the current CUDA device, or the CPU where there is none.
                Which GPU is current is asked at each `iter()`.
                For a loader that a framework has prepared, it is the framework's device.

        Raises:
            TypeError: The source is not iterable, or an option is unknown or has the wrong type.
            ValueError: The device or an option's value is not valid.
            RuntimeError: The device is not available. An error of the source, of a copy or of
                `transform` is raised later, by the `next()` that would have delivered that batch.
        """
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"source must be iterable, got {type(source).__name__}")
        settings = check(PrefetchOptions, options, "Prefetcher")
        _set_up(self, source, check_device(device), settings)

    def __getstate__(self) -> tuple[Any, Settings]:
        return self.__source, {"device": self.__pipeline.device, **stored(self.__settings)}

    def __setstate__(self, state: tuple[Any, Settings]) -> None:
        source, options = state
        _set_up(self, source, options["device"], restored(options))

    def __iter__(self) -> Iterator[T_co]:
        source, pipeline = self.__source, self.__pipeline
        if self.__inner is not None and (wrapping := wrapping_of(source)):
            batches = iterate_around(source, wrapping, self.__inner)
            pipeline.outer_loops.add(batches)
            # A map, unlike a generator, goes on after `transform` or `out` has raised an error.
            finish = last_steps(resolve_device(pipeline.device), self.__settings)
            return batches if finish is None else map(finish, batches)
        loader = None if pipeline.is_inner else _loader_in(source)
        trials = [] if loader is None else [each.before_iter(pipeline, loader) for each in ADAPTERS]
        return _Deferred(pipeline) if any(trials) else pipeline.begin()

    def __len__(self) -> int:
        return len(self.__source)

    def __bool__(self) -> bool:
        return bool(self.__source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Prefetcher__")):
            raise AttributeError(name)
        return getattr(self.__source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        is_own = name in own or hasattr(type(self), name) or name == "__orig_class__"
        if is_own or "_Prefetcher__source" not in own:
            super().__setattr__(name, value)
        else:
            setattr(self.__source, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        depth = self.__settings["depth"]
        asked = "" if depth is None else f", depth={depth}"
        device = "" if self.__pipeline.device is None else f", {str(self.__pipeline.device)!r}"
        return f"Prefetcher({self.__source!r}{device}{asked})"

    def close(self) -> None:
        """Ends its iterators and frees what they hold. The source itself is not closed."""
        self.__pipeline.close()

    def stats(self) -> PrefetchStats:
        """Totals since it was made. Print them to learn what the bottleneck is."""
        return self.__pipeline.stats()


def _set_up(
    prefetcher: Prefetcher[Any],
    source: Any,
    device: torch.device | None,
    settings: Settings,
    rules: FrameworkRules | None = None,
) -> None:
    own = vars(prefetcher)
    own.update(_Prefetcher__source=source, _Prefetcher__settings=settings)
    if wrapping := wrapping_of(source):
        device = device or check_device(wrapping.target)
        # A wrapping loader that has a state asks for it after every batch, and keeps it.
        keeps_state = hasattr(source, "state_dict")
        # That loader may take a batch one step early, so `transform` and `out` are applied outside
        # it.
        inside = {"track_state": keeps_state or settings["track_state"], "transform": None}
        inner = inner_prefetcher(
            getattr(source, wrapping.inner),
            device,
            settings | inside | {"out": None},
            wrapping.rules,
        )
        own.update(_Prefetcher__inner=inner, _Prefetcher__pipeline=pipeline_of(inner))
        # A framework's checkpoints look inside its loader for these, but not inside a prefetcher.
        for name in () if keeps_state else ("state_dict", "load_state_dict"):
            if name in vars(inner) and not hasattr(type(prefetcher), name):
                own[name] = vars(inner)[name]
        return
    pipeline = Pipeline(source, device, settings, rules)
    own.update(_Prefetcher__inner=None, _Prefetcher__pipeline=pipeline)
    # The methods go into the instance, where a static look-up finds them without __getattr__.
    repositioning = {name: partial(pipeline.reposition, name) for name in _REPOSITIONING}
    for name, method in {"state_dict": pipeline.source_state, **repositioning}.items():
        if callable(getattr(source, name, None)) and not hasattr(type(prefetcher), name):
            own[name] = method
    for adapter in () if _loader_in(source) is None else ADAPTERS:
        adapter.get_ready(pipeline, rules)


def source_inside(source: Any) -> Any:
    """What the prefetchers have been put around, or the source itself if it is no prefetcher."""
    while isinstance(source, Prefetcher):
        source = vars(source)["_Prefetcher__source"]
    return source


def _loader_in(source: Any) -> DataLoader[Any] | None:
    return loader if isinstance(loader := source_inside(source), DataLoader) else None


def inner_prefetcher(
    source: Any, device: torch.device | None, settings: Settings, rules: FrameworkRules
) -> Prefetcher[Any]:
    """Makes a prefetcher that moves batches in a framework's place, by that framework's rules."""
    prefetcher = Prefetcher.__new__(Prefetcher)
    _set_up(prefetcher, source, device, settings, rules)
    return prefetcher


def rebuilt(loader: Any, rebuild: Callable[[Any], Any]) -> Any:
    """Returns `rebuild(loader)`. For a prefetcher, it rebuilds the source and wraps the result."""
    if not isinstance(loader, Prefetcher):
        return rebuild(loader)
    source, pipeline = vars(loader)["_Prefetcher__source"], pipeline_of(loader)
    if (new_source := rebuilt(source, rebuild)) is source:
        return loader
    twin = object.__new__(type(loader))
    methods = ("state_dict", *_REPOSITIONING)
    vars(twin).update({name: x for name, x in vars(loader).items() if name not in methods})
    _set_up(
        twin,
        new_source,
        pipeline.device,
        vars(loader)["_Prefetcher__settings"],
        pipeline.source.rules,
    )
    return twin


def pipeline_of(prefetcher: Prefetcher[Any]) -> Pipeline:
    pipeline: Pipeline = vars(prefetcher)["_Prefetcher__pipeline"]
    return pipeline


class _Deferred(Iterator[Any]):
    """Puts `iter(source)` off until the first `next()`, as it may start workers and draw a seed."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._pipeline.begin()
        return next(self._batches)

    def __len__(self) -> int:
        return self._pipeline.source.length_of_iterator()

    def __bool__(self) -> bool:
        return True
