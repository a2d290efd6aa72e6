"""Keeps `default_collate` in a worker from making a shared-memory segment for every tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as stock

_LARGEST_PACKED_BYTES = 256 * 1024
_PLAIN_LEAVES = (torch.Tensor, np.ndarray, int, float, bool, str, bytes)


class Stacker:
    """Runs one collate call. Large stacks can be put off, to be made straight in the slot."""

    def __init__(self) -> None:
        self.holes: list[torch.Tensor] = []
        self._samples: list[Sequence[torch.Tensor]] = []
        self._may_defer = False

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
        # PyTorch documents this map as the way to change what default_collate does with a type.
        handlers = stock.default_collate_fn_map
        if handlers.get(torch.Tensor) is not stock.collate_tensor_fn:
            return collate_fn(samples)
        # A hole holds no values yet, so no code of the user's may get to see one.
        self._may_defer = collate_fn is default_collate and _is_plain(samples[:1], levels=16)
        handlers[torch.Tensor] = self._stack
        try:
            return collate_fn(samples)
        finally:
            handlers[torch.Tensor] = stock.collate_tensor_fn

    def fill(self, places: Sequence[memoryview | None]) -> None:
        """Stacks each hole's samples into its place in the slot, or else into the hole itself."""
        for hole, samples, place in zip(self.holes, self._samples, places, strict=True):
            out = hole if place is None else torch.frombuffer(place, dtype=hole.dtype)
            torch.stack(list(samples), out=out.view(hole.shape))

    def _stack(self, samples: Sequence[torch.Tensor], **options: Any) -> Any:
        first = samples[0]
        if first.is_nested or first.layout != torch.strided or first.is_quantized:
            return stock.collate_tensor_fn(samples, **options)
        out = first.new_empty((len(samples), *first.shape))
        large = out.nbytes > _LARGEST_PACKED_BYTES
        if self._may_defer and large and all(_is_like(sample, first) for sample in samples):
            self.holes.append(out)
            self._samples.append(samples)
            return out
        return torch.stack(list(samples), out=out)


def _is_plain(value: Any, levels: int) -> bool:
    if type(value) in (list, tuple, dict) and levels > 0:
        values = value.values() if type(value) is dict else value
        return all(_is_plain(item, levels - 1) for item in values)
    return type(value) in _PLAIN_LEAVES or isinstance(value, np.generic)


def _is_like(sample: Any, first: torch.Tensor) -> bool:
    return (
        type(sample) is torch.Tensor
        and sample.is_cpu
        and not sample.requires_grad
        and (sample.dtype, sample.shape) == (first.dtype, first.shape)
    )
