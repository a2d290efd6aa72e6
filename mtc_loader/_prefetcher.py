"""The drop-in wrapper around an iterable of batches."""

import sys
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from . import _frameworks
from ._options import (
    DEFAULT_CHUNK_BYTES,
    CopyOptions,
    DeviceLike,
    key_set,
    positive_int,
    resolve_device,
)
from ._pipeline import Pipeline, Settings
from ._stats import PrefetchStats

MAX_DEPTH = 1024
_REPOSITIONING = ("load_state_dict", "reset", "seek")

PrefetcherT = TypeVar("PrefetcherT", bound="Prefetcher")


def checked_depth(depth: int) -> int:
    if positive_int("depth", depth) > MAX_DEPTH:
        raise ValueError(f"depth must be at most {MAX_DEPTH}, got {depth}")
    return int(depth)


class Prefetcher:
    """Yields the batches of `source` on `device`, keeping `depth` of them in flight.

    It can be iterated many times. Attribute reads and writes reach the source. It has
    `state_dict()` and `load_state_dict()` exactly when the source has, and they describe the last
    batch that was delivered.

    Args:
        source: Any iterable, such as a DataLoader.
        device: The target. None is the current CUDA device, or the CPU where there is none.
        depth: How many batches are read and copied ahead.
        background: Whether a thread of ours reads the source. None means yes, except for a
            DataLoader without workers, whose dataset may hold thread-bound handles.
        pack_in_workers: Have a DataLoader's workers send each batch as one block.

    The other arguments are the copy options of `start_copy`.
    """

    # Our own names are mangled, so that they hide none of the source's.
    __source: Any
    __pipeline: Pipeline
    __inner: "Prefetcher | None"

    def __init__(
        self,
        source: Iterable[Any],
        device: DeviceLike = None,
        *,
        depth: int = 2,
        background: bool | None = None,
        pack_in_workers: bool = True,
        use_pinned_staging: bool = True,
        pack_cpu_tensors: bool = True,
        min_packed_alignment_bytes: int = 16,
        max_packed_chunk_bytes: int = DEFAULT_CHUNK_BYTES,
        independent_outputs: bool = False,
        contiguous: bool = False,
        exclude: Iterable[Hashable] = (),
        convert_numpy: bool = True,
    ) -> None:
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise TypeError(f"source must be iterable, got {type(source).__name__}")
        if background not in (None, True, False):
            raise TypeError(f"background must be True, False or None, got {background!r}")
        options = CopyOptions(
            use_pinned_staging,
            pack_cpu_tensors,
            min_packed_alignment_bytes,
            max_packed_chunk_bytes,
            independent_outputs,
            contiguous,
            key_set(exclude),
            convert_numpy,
        )
        settings = Settings(
            resolve_device(device), checked_depth(depth), background, pack_in_workers, options
        )
        self.__setstate__((source, settings))

    def __getstate__(self) -> tuple[Any, Settings]:
        return self.__source, self.__pipeline.settings

    def __setstate__(self, state: tuple[Any, Settings]) -> None:
        source, settings = state
        own = vars(self)
        if wrapping := _frameworks.wrapping_of(source):
            inner = prefetcher_with(getattr(source, wrapping.inner), settings)
            own["_Prefetcher__pipeline"] = pipeline_of(inner)
        else:
            inner = None
            pipeline = own["_Prefetcher__pipeline"] = Pipeline(source, settings)
            # In the instance, since Lightning looks for them without calling __getattr__.
            for name, method in (
                ("state_dict", pipeline.source_state),
                *((name, partial(pipeline.reposition, name)) for name in _REPOSITIONING),
            ):
                if callable(getattr(source, name, None)) and not hasattr(type(self), name):
                    own[name] = method
        own.update(_Prefetcher__inner=inner, _Prefetcher__source=source)

    def __iter__(self) -> Iterator[Any]:
        if wrapping := _frameworks.wrapping_of(self.__source):
            return _frameworks.iterate_around(self.__source, wrapping, self.__inner)
        caller = sys._getframe(1)
        if not isinstance(self, _Inner):
            _frameworks.check_sharding(self.__source, caller)
        if _frameworks.is_lightnings_probe(caller):
            return iter(())
        return self.__pipeline.begin()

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
        if "_Prefetcher__source" not in own or name in own or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.__source, name, value)

    def __enter__(self: PrefetcherT) -> PrefetcherT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        settings = self.__pipeline.settings
        return f"Prefetcher({self.__source!r}, {str(settings.device)!r}, depth={settings.depth})"

    def close(self) -> None:
        """Ends its iterators and frees what they hold. The source itself is not closed."""
        self.__pipeline.close()

    def stats(self) -> PrefetchStats:
        """Totals since it was made. Print them to learn what the bottleneck is."""
        return self.__pipeline.stats()


class _Inner(Prefetcher):
    """Stands inside a framework, which has seen to the sharding."""


def prefetcher_with(source: Iterable[Any], settings: Settings) -> Prefetcher:
    prefetcher = _Inner.__new__(_Inner)
    prefetcher.__setstate__((source, settings))
    return prefetcher


def pipeline_of(prefetcher: Prefetcher) -> Pipeline:
    pipeline: Pipeline = vars(prefetcher)["_Prefetcher__pipeline"]
    return pipeline
