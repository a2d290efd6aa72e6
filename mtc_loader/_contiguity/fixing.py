"""Finds the tensors in an argument that need a copy, and makes it."""

import dataclasses
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._containers import classify, opaque_types
from .._containers.standard import opener_for
from .._extension import _C
from .._paths import format_path
from .report import record_copy

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def format_to_copy_to(tensor: torch.Tensor, wanted: torch.memory_format) -> Any:
    """None if the tensor will do as it is."""
    if tensor.layout != torch.strided and not tensor.is_nested:
        return None
    if wanted == torch.preserve_format:
        if tensor.is_contiguous():
            return None
        # A crop of a channels-last tensor stays channels-last.
        channels_innermost = tensor.dim() in (4, 5) and tensor.stride(1) == 1
        last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        wanted = last if channels_innermost else torch.contiguous_format
    elif _RANKS.get(wanted) != tensor.dim():
        wanted = torch.contiguous_format
    return None if tensor.is_contiguous(memory_format=wanted) else wanted


class Fixer:
    """Serves one call. A container is rebuilt only if something in it was copied."""

    def __init__(self, function: str, memory_format: torch.memory_format) -> None:
        self._function = function
        self._format = memory_format
        # One tensor in two places arrives as one tensor. Holding it keeps its id unique.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._parents: set[int] = set()

    def fix(self, value: Any, name: str, path: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, torch.Tensor):
            return self._fix_tensor(value, name, path)
        parts = _open(value)
        if parts is None or id(value) in self._parents:
            return value
        children, keys, rebuild = parts
        self._parents.add(id(value))
        children = list(children)
        places = range(len(children)) if keys is None else keys
        fixed = [
            self.fix(child, name, (*path, key)) for key, child in zip(places, children, strict=True)
        ]
        self._parents.remove(id(value))
        if all(new is old for new, old in zip(fixed, children, strict=True)):
            return value
        return rebuild(fixed, None)

    def _fix_tensor(self, tensor: torch.Tensor, name: str, path: tuple[Any, ...]) -> torch.Tensor:
        wanted = format_to_copy_to(tensor, self._format)
        if wanted is None:
            return tensor
        if id(tensor) not in self._copies:
            with record_copy(self._function, format_path(name, path), tensor):
                self._copies[id(tensor)] = tensor, _contiguous(tensor, wanted)
        return self._copies[id(tensor)][1]


def _contiguous(tensor: torch.Tensor, wanted: torch.memory_format) -> torch.Tensor:
    result = tensor.contiguous(memory_format=wanted)
    if type(result) is not type(tensor) and not isinstance(tensor, torch.nn.Parameter):
        # torchvision's subclasses survive clone(), but not contiguous().
        return tensor.clone(memory_format=wanted)
    return result


def _open(value: Any) -> Any:
    cls = type(value)
    if cls in (list, tuple):
        return value, None, lambda children, _: cls(children)
    if cls is dict:
        keys = list(value)
        return value.values(), keys, lambda children, _: dict(zip(keys, children, strict=True))
    treatment: Any = classify(cls)
    if isinstance(treatment, _C.Treatment):
        treatment = opener_for(cls) if treatment == _C.Treatment.OWN_TO else None
    if treatment is None:
        opaque_types.add(cls)
        return None
    parts = treatment(value)
    return None if isinstance(parts, _C.Treatment) else parts


def fix_while_compiling(value: Any, wanted: torch.memory_format) -> Any:
    """The same in code that Dynamo traces without a break. The compiler places the copies."""
    return _traced(value, wanted)[0]


def _traced(value: Any, wanted: torch.memory_format) -> tuple[Any, bool]:
    """Also says whether it changed anything, as Dynamo cannot compare containers with `is`."""
    if isinstance(value, torch.Tensor):
        chosen = format_to_copy_to(value, wanted)
        return (value, False) if chosen is None else (value.contiguous(memory_format=chosen), True)
    if isinstance(value, torch.nn.Module):
        return value, False
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, (type, dict))
    if is_record:
        names = [field.name for field in dataclasses.fields(value)]
        children = [getattr(value, name) for name in names]
    elif type(value) in pytree.SUPPORTED_NODES or pytree.is_namedtuple_instance(value):
        node = pytree.SUPPORTED_NODES[pytree._get_node_type(value)]
        children, context = node.flatten_fn(value)
    else:
        return value, False
    results = [_traced(child, wanted) for child in children]
    if not any(changed for _, changed in results):
        return value, False
    fixed = [child for child, _ in results]
    if not is_record:
        return node.unflatten_fn(fixed, context), True
    clone = object.__new__(type(value))
    for name, child in zip(names, fixed, strict=True):
        object.__setattr__(clone, name, child)
    return clone, True
