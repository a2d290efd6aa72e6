"""Makes with Pillow and PyTorch what the engine would make from the same steps."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .steps import PASTE, REPLAYS, WRITE, Blob, Steps


class _Mode(threading.local):
    #: Whether a deferring transform is running on this thread, and not a replay inside it.
    is_recording = False


MODE = _Mode()


@contextlib.contextmanager
def recording(is_on: bool) -> Iterator[None]:
    outer, MODE.is_recording = MODE.is_recording, is_on
    try:
        yield
    finally:
        MODE.is_recording = outer


def replay_image(steps: Steps) -> Any:
    """A new PIL image, or None if there are no steps."""
    image = None
    if steps:
        importlib.import_module(".operations", __package__)
    with recording(False):
        for code, blob, numbers in steps:
            image = REPLAYS[code](image, blob, *numbers)
    return image


def replay_item(steps: Steps, canvas: torch.Tensor) -> None:
    """Fills a CPU tensor of channels, rows and columns."""
    for code, blob, numbers in steps:
        if code == WRITE:
            pixels = np.asarray(replay_image(tuple(x for x in steps if x[0] not in (WRITE, PASTE))))
            levels = torch.from_numpy(np.moveaxis(pixels, 2, 0).astype(np.int64, order="C"))
            table = _elements(blob, canvas.dtype).view(3, -1)
            values = torch.stack([table[c].take(levels[c]) for c in range(3)])
            _part(canvas, numbers, values.shape).copy_(values)
        elif code == PASTE:
            *sizes, is_uniform = numbers[3:]
            values = _elements(blob, canvas.dtype).view((-1, 1, 1) if is_uniform else sizes)
            _part(canvas, numbers, sizes).copy_(values)


def canvas_of(tensor: torch.Tensor, item: int) -> torch.Tensor:
    """One item of a dense tensor that has any number of dimensions before the item's three."""
    shape = tensor.shape[-3:]
    offset = tensor.storage_offset() + item * shape.numel()
    return tensor.as_strided(shape, tensor.stride()[-3:], offset)


def blob_of(tensor: torch.Tensor) -> Blob:
    """The elements of a CPU tensor, in row-major order."""
    flat = tensor.as_subclass(torch.Tensor).resolve_neg().contiguous()
    return Blob(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().tobytes())


def _elements(blob: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(blob.data), dtype=dtype)


def _part(canvas: torch.Tensor, origin: tuple[int, ...], sizes: Any) -> torch.Tensor:
    return canvas[tuple(slice(x, x + size) for x, size in zip(origin, sizes, strict=False))]
