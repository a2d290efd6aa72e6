"""Describes deferred tensors to the C++ walk, and finishes the tensors that the engine has made."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._extension import _C
from .._padding import Pad, Padded, Style, fill_of, new_pad, padded_shape, place_in, plan_padding
from .._paths import PADDED_SIZES, PADDED_VALUES
from . import demand
from .contents import Contents, Stack
from .replay import blob_of, canvas_of, replay_item
from .steps import PASTE, WRITE, Blob, Steps, decode, encode
from .tensor import DeferredTensor, items_of, wrap

# A kernel numbers the pixels of an item in 32 bits.
_MOST_PIXELS = 1 << 31


class Blobs:
    """Numbers the blobs of one batch. Each travels with the first tensor that needs it."""

    def __init__(self) -> None:
        self.numbering: dict[Blob, int] = {}
        #: A reader that is no prefetcher collects the blobs here, as it rebuilds the batch.
        self.received: dict[int, Blob] = {}


@dataclass
class Description:
    """One tensor's program. The C++ walk reads the first four fields."""

    program: bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    cls: Any
    first_blob: int
    received: dict[int, Blob]

    def finisher(self, rendering: _C.Rendering, first_item: int) -> Callable[..., Any]:
        """The function that rebuilds the tensor's node, whose one child the engine has made."""
        return functools.partial(self._finish, rendering, first_item)

    def _finish(self, rendering: _C.Rendering, first_item: int, made: list[Any], _: object) -> Any:
        left = rendering.left_to_pillow(first_item, torch.Size(self.shape[:-3]).numel())
        blob_at = functools.cache(lambda index: Blob(rendering.blob(index)))
        for index, steps in self._items(set(left), blob_at).items():
            place = canvas_of(made[0], index)
            # With the same strides the copy needs no kernel, and is complete when it returns.
            canvas = torch.empty_strided(
                place.shape, place.stride(), dtype=self.dtype, device="cpu"
            )
            replay_item(steps, canvas)
            with torch.inference_mode(place.is_inference()):
                place.copy_(canvas)
        return self._in_its_class(made[0])

    def __call__(self, blobs: list[torch.Tensor], _device: object) -> Any:
        """Rebuilds the tensor from a worker's block, for a reader that has not asked for that."""
        for index, blob in enumerate(blobs, self.first_blob):
            self.received[index] = blob_of(blob)
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        everything = range(torch.Size(self.shape[:-3]).numel())
        for index, steps in self._items(everything, self.received.__getitem__).items():
            replay_item(steps, canvas_of(tensor, index))
        return self._in_its_class(tensor)

    def _items(self, wanted: Any, blob_at: Callable[[int], Blob]) -> dict[int, Steps]:
        return {
            index: tuple((code, None if blob < 0 else blob_at(blob), x) for code, blob, x in steps)
            for index, steps in enumerate(decode(self.program) if wanted else ())
            if index in wanted
        }

    def _in_its_class(self, tensor: torch.Tensor) -> Any:
        return tensor if self.cls is torch.Tensor else tensor.as_subclass(self.cls)


def describe(
    tensor: DeferredTensor, blobs: Blobs, target: torch.device | None
) -> tuple[Description, list[bytes]] | torch.Tensor:
    """The description and the batch's new blobs, or else the real tensor."""
    contents, numbering = tensor.contents, blobs.numbering
    if not tensor.is_pending() or not demand.renders_on(target):
        return tensor.computed()
    first = len(numbering)
    program = encode(contents.items(), numbering).tobytes()
    facts = tuple(contents.shape), contents.strides, contents.dtype, tensor.plain_class
    new = [blob.data for blob in itertools.islice(reversed(numbering), len(numbering) - first)]
    return Description(program, *facts, first, blobs.received), new[::-1]


def open_deferred_pad(pad: Pad, target: torch.device | None) -> Any:
    """Opens a Pad of deferred images as a container's opener does. It is None for any other."""
    tensors, style = pad.tensors, (pad.value, pad.multiple_of, pad.side)
    has_pending = any(isinstance(x, DeferredTensor) and x.is_pending() for x in tensors)
    if not has_pending or any(getattr(x, "ndim", None) != 3 for x in tensors):
        return None
    if not demand.renders_on(target) or (items := items_of(tensors)) is None:
        return None
    dtype, sizes = tensors[0].dtype, [tuple(x.shape) for x in tensors]
    try:
        shape = padded_shape(sizes, pad.multiple_of, 3)
        fill = fill_of(pad.value, dtype, dtype)
    except ValueError:
        return None  # The plain route raises this in the batch's place.
    if torch.Size(shape).numel() > _MOST_PIXELS:
        return None
    background = PASTE, blob_of(fill.expand(shape[0])), (0, 0, 0, *shape, True)
    padded = [
        (background, *_moved(steps, [x.start for x in place_in(shape, size, pad.side)]))
        for steps, size in zip(items, sizes, strict=True)
    ]
    contents = Contents.of_stack(Stack(padded), torch.Size([len(items), *shape]), dtype)
    children = [wrap(contents, torch.Tensor), torch.tensor(sizes, device="cpu")]
    return children, [PADDED_VALUES, PADDED_SIZES], functools.partial(_rebuild_pad, style, dtype)


def _moved(steps: Steps, by: list[int]) -> Steps:
    """The same steps, with another origin on the canvas."""
    return tuple(
        (code, blob, (x[0] + by[0], x[1] + by[1], x[2] + by[2], *x[3:]))
        if code in (WRITE, PASTE)
        else (code, blob, x)
        for code, blob, x in steps
    )


def _rebuild_pad(style: Style, dtype: torch.dtype, children: list[Any], device: object) -> Any:
    values, sizes = children
    if device is not None:
        plan_padding(style, 3, dtype, values.dtype, False)  # The fill must fit a cast, too.
        return Padded(values, sizes, style[2])
    places = [place_in(values.shape[1:], size, style[2]) for size in sizes.tolist()]
    return new_pad([x[place].clone() for x, place in zip(values, places, strict=True)], style)
