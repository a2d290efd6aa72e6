"""Finds tensors that share a byte, however their strides interleave."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

#: The address, the element size, the shape and the strides.
_Place = tuple[int, int, tuple[int, ...], tuple[int, ...]]


def find_overlap(tensors: list[torch.Tensor]) -> int | None:
    """The index of the first tensor that overlaps itself or an earlier one, or None."""
    return _find(tuple((x.data_ptr(), x.itemsize, tuple(x.shape), x.stride()) for x in tensors))


@functools.lru_cache(maxsize=256)
def _find(places: tuple[_Place, ...]) -> int | None:
    arrays = list(map(_stand_in, places))
    for index, array in enumerate(arrays):
        # Two elements that coincide differ first in some dimension. Shifting both moves one of them
        # to index 0 there.
        slabs = (array[(0,) * dim] for dim in range(array.ndim))
        pairs = [(slab[:1], slab[1:]) for slab in slabs] + [(array, x) for x in arrays[:index]]
        if any(np.shares_memory(*pair) for pair in pairs):
            return index
    return None


def _stand_in(place: _Place) -> np.ndarray[Any, Any]:
    """An array at the tensor's address, which may be a GPU's and is never read."""
    address, size, shape, strides = place
    steps = tuple(size * stride for stride in strides)
    interface = {"data": (address, True), "typestr": f"|V{size}", "shape": shape, "strides": steps}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
