"""Finds the tensors in an argument that need a copy, and makes it."""

import dataclasses
from typing import Any

import torch

from .. import _compat
from .._containers import classify, opaque_types
from .._containers.standard import opener_for
from .._extension import _C
from .._paths import format_path
from .changes import Changes
from .report import record_copy

# The registry is looked up at import, where Dynamo does not trace the look-up.
_PYTREE_NODES: dict[Any, Any] = getattr(_compat.tensors.pytree(), "SUPPORTED_NODES", {})
_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def format_to_copy_to(tensor: torch.Tensor, wanted: torch.memory_format) -> Any:
    """The memory format to copy the tensor to, or None if it needs no copy."""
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
    """Fixes the arguments of one call. It rebuilds only the containers that hold a copy."""

    def __init__(self, function: str, memory_format: torch.memory_format) -> None:
        self._function = function
        self._format = memory_format
        # One tensor in two places arrives as one tensor. Holding it keeps its id unique.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # So does one container, whose changes are then carried back once.
        self._rebuilt: dict[int, Any] = {}
        self._parents: set[int] = set()
        self.changes = Changes(function)

    def fix(self, value: Any, name: str, path: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, torch.Tensor):
            return self._fix_tensor(value, name, path)
        if id(value) in self._rebuilt:
            return self._rebuilt[id(value)]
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
        rebuilt = self._rebuilt[id(value)] = rebuild(fixed, None)
        self.changes.watch_container(value, rebuilt)
        return rebuilt

    def _fix_tensor(self, tensor: torch.Tensor, name: str, path: tuple[Any, ...]) -> torch.Tensor:
        wanted = format_to_copy_to(tensor, self._format)
        if wanted is None:
            self.changes.watch_tensor(format_path(name, path), tensor, tensor)
            return tensor
        if id(tensor) not in self._copies:
            with record_copy(self._function, format_path(name, path), tensor):
                copy = _contiguous(tensor, wanted)
            self._copies[id(tensor)] = tensor, copy
            self.changes.watch_tensor(format_path(name, path), tensor, copy)
        return self._copies[id(tensor)][1]


def _contiguous(tensor: torch.Tensor, wanted: torch.memory_format) -> torch.Tensor:
    if torch.is_inference_mode_enabled():  # An inference tensor would not count its writes.
        with torch.inference_mode(False), torch.no_grad():
            return _contiguous(tensor, wanted)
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
    """Does a Fixer's work in code that Dynamo traces without a graph break."""
    return _traced(value, wanted)[0]


def _traced(value: Any, wanted: torch.memory_format) -> tuple[Any, bool]:
    """Returns the fixed value and whether it changed, as Dynamo cannot test that with `is`."""
    if isinstance(value, torch.Tensor):
        chosen = format_to_copy_to(value, wanted)
        return (value, False) if chosen is None else (value.contiguous(memory_format=chosen), True)
    if isinstance(value, torch.nn.Module):
        return value, False
    parts = _open_traced(value)
    if parts is None:
        return value, False
    children, rebuild = parts
    results = [_traced(child, wanted) for child in children]
    if not any(changed for _, changed in results):
        return value, False
    return rebuild([child for child, _ in results]), True


def _open_traced(value: Any) -> Any:
    cls = type(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, dict)):
        names = [field.name for field in dataclasses.fields(value)]
        children = [getattr(value, name) for name in names]
        return children, lambda fixed: _rebuild_record(cls, names, fixed)
    if cls in (list, tuple):
        return value, cls
    if cls is dict:
        return value.values(), lambda fixed: dict(zip(value, fixed, strict=True))
    if cls in _PYTREE_NODES:
        children, context = _PYTREE_NODES[cls].flatten_fn(value)
        return children, lambda fixed: _PYTREE_NODES[cls].unflatten_fn(fixed, context)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return value, lambda fixed: cls(*fixed)
    return None


def _rebuild_record(cls: type, names: list[str], children: list[Any]) -> Any:
    clone: Any = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(clone, name, child)
    return clone
