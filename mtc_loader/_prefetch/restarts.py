"""Where a second `iter(source)` begins. Each function says yes only where it can prove it."""

import collections
import inspect
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .adapters import ADAPTERS
from .samplers import STOCK_SAMPLERS

_COLLECTIONS = (list, tuple, range, dict, set, frozenset, collections.deque, str, bytes)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
# None stands for an object that is iterated by its indices.
_FROM_THE_START: list[object] = [
    None,
    *(vars(cls)["__iter__"] for cls in (*_COLLECTIONS, *_VIEWS, *STOCK_SAMPLERS)),
    np.ndarray.__iter__,
    torch.Tensor.__iter__,
]


class _Untouchable:
    """Any use of it but to return it raises an error."""

    __slots__ = ()

    def _refuse(self, *_: object) -> Any:
        raise TypeError

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __hash__ = _refuse


def goes_on(source: object) -> bool:
    """Whether it is an iterator whose `__iter__` only returns it. Many a one rewinds there."""
    if not isinstance(source, Iterator):
        return False
    method: Any = type(source).__iter__
    if isinstance(method, types.BuiltinFunctionType):
        return iter(source) is source  # pybind11 may return a copy.
    if not isinstance(method, types.FunctionType):
        return isinstance(method, types.WrapperDescriptorType)
    # A function that names nothing can act only on its argument, so a trial call is harmless.
    if any(inspect.getclosurevars(method)) or method.__defaults__ or method.__kwdefaults__:
        return False
    probe = _Untouchable()
    try:
        return method(probe) is probe
    except Exception:
        return False


def starts_afresh(source: Any) -> bool:
    method = getattr(type(source), "__iter__", None)
    if method in _FROM_THE_START or any(adapter.starts_afresh(source) for adapter in ADAPTERS):
        return True
    if method is data.BatchSampler.__iter__:
        return starts_afresh(source.sampler)
    if method is data.DataLoader.__iter__ or any(a.is_like_torchs(source) for a in ADAPTERS):
        if not isinstance(source.dataset, data.IterableDataset):
            batched = source.batch_sampler is not None
            return starts_afresh(source.batch_sampler if batched else source.sampler)
        # New workers get new copies of the dataset, so nothing is left to go on from.
        return bool(source.num_workers > 0 and not source.persistent_workers)
    return False
