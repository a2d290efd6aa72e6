"""Deferred images: a worker notes what a transform does, and the engine makes the pixels.

Pillow is optional, so this module and those that it imports load it only when they are called.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, ParamSpec, TypeVar

from . import demand
from .demand import ImageDemand
from .description import Blobs, describe, open_deferred_pad
from .tensor import DeferredTensor, stack_or, stacking_deferred

if TYPE_CHECKING:
    from PIL.Image import Image

    from .stand_ins import Recorder

__all__ = [
    "Blobs",
    "DeferredTensor",
    "ImageDemand",
    "defer",
    "demand",
    "describe",
    "open_deferred_pad",
    "open_image",
    "stack_or",
    "stacking_deferred",
]

P = ParamSpec("P")
R = TypeVar("R")


def open_image(f: str | os.PathLike[str] | bytes | IO[bytes]) -> "Image":
    """Reads a file, and returns what `PIL.Image.open(f).convert("RGB")` returns.

    A baseline JPEG file is not decoded until its pixels are needed, or by the GPU after `defer`.

    Args:
        f: A path, the file's bytes, or a binary file.

    Raises:
        OSError: The file cannot be read or decoded. This is Pillow's error, with the file's name.
        TypeError: `f` is none of the above.

    Example:
        with open("photo.jpg", "rb") as file:
            assert open_image(file).mode == "RGB"
    """
    from .files import open_file

    return open_file(f)


def defer(transform: Callable[P, R]) -> Callable[P, R]:
    """Wraps a transform of PIL images, so that a `Prefetcher` makes its pixels on the GPU.

    The result has the transform's arguments, results, random draws and attributes. The tensors that
    it returns for images are computed when they are first used, or as they are copied to a GPU.

    Args:
        transform: Any callable, such as a `Compose` of torchvision or timm.

    Raises:
        TypeError: `transform` is not callable.
        ImportError: Pillow is not installed.

    Example:
        from torchvision.transforms import Compose, RandomResizedCrop, ToTensor

        transform = defer(Compose([RandomResizedCrop(32), ToTensor()]))
        pixels = start_copy(transform(open_image("photo.jpg")), "cuda").get()
    """
    if not callable(transform):
        raise TypeError(f"transform must be callable, got {transform!r}")
    if importlib.util.find_spec("PIL") is None:
        raise ImportError("defer() needs Pillow: pip install pillow")
    return _Deferring(transform)


@functools.cache
def _recorder() -> "Recorder":
    from .operations import RECORDER

    return RECORDER


class _Deferring:
    __wrapped__: Callable[..., Any]

    def __init__(self, transform: Callable[..., Any]) -> None:
        vars(self)["__wrapped__"] = transform

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not demand.defers():
            return self.__wrapped__(*args, **kwargs)
        result = _recorder().run(self.__wrapped__, args, kwargs)
        is_computed = isinstance(result, DeferredTensor) and not result.is_pending()
        return result.computed() if is_computed else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return defer, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"defer({self.__wrapped__!r})"
