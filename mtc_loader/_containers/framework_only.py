"""What a framework moves, and our own walk leaves as it is."""

import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._extension import _C
from .protocol import Opener, Parts
from .standard import rebuild_mapping

_WITHOUT_OBJECTS = (str, bytes, bytearray, memoryview, range, array.array, torch.Size, np.generic)


def treatment_of(cls: type, opens_sequences: bool) -> _C.Treatment | Opener:
    if issubclass(cls, _WITHOUT_OBJECTS):
        return _C.Treatment.UNTOUCHED
    if callable(getattr(cls, "to", None)):
        return _open_mover
    if issubclass(cls, Mapping):
        return _open_mapping
    if opens_sequences:
        return _open_sequence if issubclass(cls, Sequence) else _C.Treatment.UNTOUCHED
    return _open_mover  # Those frameworks ask the instance, which may be a proxy.


def _open_mover(obj: Any) -> Parts | _C.Treatment:
    return ([], None, partial(_move, obj)) if hasattr(obj, "to") else _C.Treatment.UNTOUCHED


def _move(obj: Any, _children: list[Any], device: torch.device | None) -> Any:
    moved = obj.to(device)
    return obj if moved is None else moved


def _open_mapping(obj: Mapping[Any, Any]) -> Parts:
    items = dict(obj.items())
    return list(items.values()), list(items), partial(rebuild_mapping, type(obj), list(items))


def _open_sequence(obj: Sequence[Any]) -> Parts:
    cls: Any = type(obj)
    return list(obj), None, lambda children, _device: cls(children)
