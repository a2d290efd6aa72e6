"""Casts what a checkpoint holds, and keeps its ties and its counters."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from .._copy import moved_part
from .filling import identity_of


class _Hidden:
    """The walk leaves this object alone."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class _Place(NamedTuple):
    key: Any = None
    #: Whether it lies in the state of an optimizer.
    in_optimizer: bool = False


def cast(content: Any, device: torch.device, dtype: Any) -> Any:
    """Casts as `start_copy` does. Tensors that were tied, and have one dtype then, are one."""
    identities: list[Hashable] = []
    made: dict[Hashable, torch.Tensor] = {}
    names_steps = isinstance(dtype, Mapping) and "step" in dtype

    def hide(tensor: torch.Tensor, place: _Place) -> Any:
        identities.append(identity_of(tensor))
        # bfloat16 cannot count past 256.
        is_counter = place.in_optimizer and place.key == "step" and not names_steps
        return _Hidden(tensor) if is_counter or not _can_cast(tensor.dtype) else tensor

    result = moved_part(_replaced(content, hide), device, dtype=dtype, convert_numpy=False)
    order = iter(identities)

    def tie(value: Any, _place: _Place) -> torch.Tensor:
        tensor = value.tensor.to(device) if isinstance(value, _Hidden) else value
        return made.setdefault((next(order), tensor.dtype), tensor)

    return _replaced(result, tie)


@functools.cache
def _can_cast(dtype: torch.dtype) -> bool:
    try:
        torch.empty(1, dtype=dtype, device="cpu").to(torch.complex128)
    except RuntimeError:
        return False
    return True


def _replaced(node: Any, replace: Callable[[Any, _Place], Any], place: _Place = _Place()) -> Any:  # noqa: B008
    """A copy of the dicts, lists and tuples, with each tensor in them replaced."""
    if isinstance(node, (torch.Tensor, _Hidden)):
        return replace(node, place)
    if isinstance(node, (dict, list)):
        in_optimizer = place.in_optimizer or (isinstance(node, dict) and "param_groups" in node)
        result = copy.copy(node)
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            result[key] = _replaced(value, replace, _Place(key, in_optimizer))
        return result
    if type(node) is tuple or (isinstance(node, tuple) and hasattr(node, "_make")):
        items = [_replaced(value, replace, _Place(None, place.in_optimizer)) for value in node]
        return tuple(items) if type(node) is tuple else node._make(items)  # type: ignore[attr-defined]
    return node
