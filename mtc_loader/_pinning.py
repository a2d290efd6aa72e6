"""Spares a DataLoader without workers the pinning of tensors that we stage anyway."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ._source import package_and_class

# Each pins in `next()`, as its last step. A subclass of one may not.
_ITERATORS = {
    ("torch", "_SingleProcessDataLoaderIter"),
    ("torchdata", "_StatefulSingleProcessDataLoaderIter"),
}


def pins_in_next(iterator: Iterator[Any]) -> bool:
    return package_and_class(iterator) in _ITERATORS and bool(
        getattr(iterator, "_pin_memory", False)
    )


def next_for_upload(iterator: Any) -> Any:
    """The next batch, in which only what may reach the user unmoved is pinned."""
    iterator._pin_memory = False
    try:
        batch = next(iterator)
    finally:
        iterator._pin_memory = True
    return _pin_objects(batch)


def _pin_objects(node: Any) -> Any:
    cls = type(node)
    if cls is torch.Tensor or cls is str:
        return node
    if cls is dict:
        return {key: _pin_objects(value) for key, value in node.items()}
    if cls is list or cls is tuple:
        return cls(map(_pin_objects, node))
    return pin_memory(node)
