"""The steps that describe an image. See Note [Programs] in the C++ sources."""

import array
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from .._extension import _C


class Blob:
    """Bytes that steps refer to. They travel once in a batch, however many steps do."""

    __slots__ = ("data", "decoded")

    def __init__(self, data: bytes) -> None:
        self.data = data
        #: Pillow's image of a file, once one of its views has needed that.
        self.decoded: Any = None


#: An operation's code, a blob and numbers. A plain tuple is the quickest to make.
Step = tuple[int, Blob | None, tuple[Any, ...]]
#: The steps that make one image, or one sample of a tensor.
Steps = tuple[Step, ...]

#: By code, `replay(image, blob, *numbers)` does with Pillow what the engine's kernels do.
REPLAYS: dict[int, Callable[..., Any]] = {}

WRITE, PASTE = map(_C.image_operations.index, ("write", "paste"))


def operation(name: str, replay: Callable[..., Any]) -> int:
    """Registers the replay of an operation of the engine, and returns its code."""
    code = _C.image_operations.index(name)
    REPLAYS[code] = replay
    return code


def encode(items: Iterable[Steps], numbering: dict[Blob, int]) -> "array.array[float]":
    """The program for these items. New blobs are added to `numbering`."""
    flat: list[Any] = []
    for steps in items:
        flat.append(len(steps))
        for code, blob, numbers in steps:
            index = -1 if blob is None else numbering.setdefault(blob, len(numbering))
            flat += code, index, len(numbers)
            flat += numbers
    return array.array("d", flat)


def decode(program: bytes) -> Iterator[list[tuple[int, int, tuple[Any, ...]]]]:
    """The items of a program, with the numbers of their blobs in the place of the blobs."""
    flat: Iterator[Any] = (int(x) if x.is_integer() else x for x in array.array("d", program))
    for steps in flat:
        yield [(next(flat), next(flat), tuple(islice(flat, next(flat)))) for _ in range(steps)]
