"""Does what `default_collate` does in a worker, without a shared-memory segment for each tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .. import _compat
from .._images import stack_or, stacking_deferred

_LARGEST_PACKED_BYTES = 256 * 1024
_PLAIN_LEAVES = (torch.Tensor, np.ndarray, int, float, bool, str, bytes)
_TV_TENSORS = ("Image", "Video", "Mask")


class Holes:
    """Large stacks that are put off, to be made straight in the slot. They hold no values yet."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._samples: list[Sequence[torch.Tensor]] = []

    def add(self, hole: torch.Tensor, samples: Sequence[torch.Tensor]) -> None:
        self.tensors.append(hole)
        self._samples.append(samples)

    def fill(self, places: Sequence[memoryview | None]) -> None:
        """Stacks each hole's samples into its place in the slot, or else into the hole itself."""
        for hole, samples, place in zip(self.tensors, self._samples, places, strict=True):
            out = hole if place is None else torch.frombuffer(place, dtype=hole.dtype)
            torch.stack(list(samples), out=out.view(hole.shape))


def collate(collate_fn: Callable[[Any], Any], samples: Any, holes: Holes | None) -> Any:
    """Returns `collate_fn(samples)`, with holes only where no user code can see one."""
    parts = _compat.dataloader.collation() if collate_fn is default_collate else None
    if parts is None or parts.handlers.get(torch.Tensor) is not parts.stack:
        with stacking_deferred():
            return collate_fn(samples)
    users_types = tuple(key for key, fn in parts.handlers.items() if fn not in parts.stock_handlers)
    # The first sample decides which handlers and constructors are called.
    if type(samples) is not list or not _is_plain(samples[:1], users_types, levels=16):
        holes = None

    def stack(tensors: Sequence[torch.Tensor], **options: Any) -> Any:
        return stack_or(partial(_stack, parts.stack, holes, **options), tensors)

    handlers = parts.handlers | {torch.Tensor: stack}
    return parts.collate(samples, collate_fn_map=handlers)


def _stack(
    stock: Callable[..., Any], holes: Holes | None, samples: Sequence[torch.Tensor], **options: Any
) -> Any:
    # torchvision's operators drop these classes, unless its set_return_type() says otherwise.
    if _is_tv_tensor(samples[0]) and type(samples[0].new_empty(0)) is torch.Tensor:
        samples = [x.as_subclass(torch.Tensor) if _is_tv_tensor(x) else x for x in samples]
    first = samples[0]
    if not _is_ordinary(first) or first.is_nested or first.is_quantized:
        return stock(samples, **options)
    out = first.new_empty((len(samples), *first.shape))
    large = holes is not None and out.nbytes > _LARGEST_PACKED_BYTES
    if holes is not None and large and all(_is_like(sample, first) for sample in samples):
        holes.add(out, samples)
        return out
    return torch.stack(list(samples), out=out)


def _is_plain(value: Any, users_types: tuple[Any, ...], levels: int) -> bool:
    if isinstance(value, users_types):
        return False
    if type(value) in (list, tuple, dict) and levels > 0:
        values = value.values() if type(value) is dict else value
        return all(_is_plain(item, users_types, levels - 1) for item in values)
    return type(value) in _PLAIN_LEAVES or isinstance(value, np.generic) or _is_tv_tensor(value)


def _is_tv_tensor(value: Any) -> bool:
    return type(value) is not torch.Tensor and any(
        type(value) is _compat.loaded("torchvision.tv_tensors", name) for name in _TV_TENSORS
    )


def _is_ordinary(sample: Any) -> bool:
    return type(sample) is torch.Tensor and sample.is_cpu and sample.layout == torch.strided


def _is_like(sample: Any, first: torch.Tensor) -> bool:
    return (
        _is_ordinary(sample)
        and not sample.requires_grad
        and (sample.dtype, sample.shape) == (first.dtype, first.shape)
    )
