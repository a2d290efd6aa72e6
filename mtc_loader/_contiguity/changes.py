"""Carries a function's changes to its copied arguments back to the caller's own."""

import dataclasses
from collections import UserList, deque
from typing import Any, NamedTuple

import torch

from .._compat.tensors import version_of
from .._overlap import find_overlap


class _Argument(NamedTuple):
    """A tensor of the caller's, and the one that the function got, which may be the same."""

    path: str
    original: torch.Tensor
    given: torch.Tensor
    version: int | None
    grad_fn: object


def _items_of(container: Any) -> list[Any]:
    return list(container) if isinstance(container, (list, deque, UserList)) else []


def _entries_of(container: Any) -> dict[Any, Any]:
    is_mapping = all(hasattr(type(container), x) for x in ("keys", "__setitem__", "__delitem__"))
    return {key: container[key] for key in container.keys()} if is_mapping else {}  # noqa: SIM118


def _attributes_of(container: Any) -> dict[str, Any]:
    fields = dataclasses.fields(container) if dataclasses.is_dataclass(container) else ()
    names = [*getattr(container, "__dict__", ()), *(field.name for field in fields)]
    return {name: getattr(container, name) for name in names if hasattr(container, name)}


def _changed(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in after.items() if key not in before or before[key] is not x}


class Changes:
    """The stand-ins of one call, each with the object that it was made from."""

    def __init__(self, function: str) -> None:
        self._function = function
        # By the stand-in's id, which the Fixer keeps alive.
        self._originals: dict[int, Any] = {}
        self._tensors: dict[int, _Argument] = {}
        # Each has the stand-in, and its items, entries and attributes before the call.
        self._containers: list[tuple[Any, list[Any], dict[Any, Any], dict[str, Any]]] = []
        self._written: set[int] = set()

    def watch_tensor(self, path: str, original: torch.Tensor, given: torch.Tensor) -> None:
        self._originals[id(given)] = original
        self._tensors[id(given)] = _Argument(
            path, original, given, version_of(given), given.grad_fn
        )

    def watch_container(self, original: Any, rebuilt: Any) -> None:
        self._originals[id(rebuilt)] = original
        parts = _items_of(rebuilt), _entries_of(rebuilt), _attributes_of(rebuilt)
        self._containers.append((rebuilt, *parts))

    def carry_back(self) -> None:
        for rebuilt, items, entries, attributes in self._containers:
            original = self._original_of(rebuilt)
            if list(map(id, items)) != list(map(id, _items_of(rebuilt))):
                original.clear()
                original.extend(map(self._original_of, rebuilt))
            self._update_entries(original, entries, _entries_of(rebuilt))
            self._update_attributes(original, attributes, _attributes_of(rebuilt))
        written = [x for x in self._tensors.values() if version_of(x.given) != x.version]
        # An expanded tensor has no place for what was written to each of its elements.
        written = [x for x in written if x.given is x.original or not _overlap(x)]
        for copied in (x for x in written if x.given is not x.original):
            self._require_a_place_for(copied, written)
        for copied in (x for x in written if x.given is not x.original):
            with torch.set_grad_enabled(copied.given.grad_fn is not copied.grad_fn):
                copied.original.copy_(copied.given)
            self._written.add(id(copied.given))

    def as_written(self, result: Any, args: tuple[Any, ...]) -> Any:
        """The result, with each copy that has been carried back replaced by the caller's tensor."""

        def callers(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(callers, value))
            return self._original_of(value) if id(value) in self._written else value

        # The context of an autograd Function must name the same tensors as its result does.
        is_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        if is_context and (dirty := getattr(args[0], "dirty_tensors", None)):
            args[0].mark_dirty(*callers(dirty))
        return callers(result) if self._written else result

    def _original_of(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def _update_entries(self, original: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
        for key in before.keys() - after.keys():
            del original[key]
        for key, value in _changed(before, after).items():
            original[key] = self._original_of(value)
        is_reordered = list(after) != [x for x in before | after if x in after]
        for key in after if is_reordered and isinstance(original, dict) else ():
            original[key] = original.pop(key)

    def _update_attributes(
        self, original: Any, before: dict[str, Any], after: dict[str, Any]
    ) -> None:
        for name in before.keys() - after.keys():
            object.__delattr__(original, name)
        for name, value in _changed(before, after).items():
            object.__setattr__(original, name, self._original_of(value))

    def _require_a_place_for(self, copied: _Argument, written: list[_Argument]) -> None:
        other = next((x for x in written if x is not copied and _overlap(copied, x)), None)
        if other is not None:
            deed = (
                f"written to {copied.path} and to {other.path}, which share memory, and the first"
            )
        elif copied.given.shape != copied.original.shape:
            deed = f"changed the shape of {copied.path} in place, and that argument"
        else:
            return
        raise RuntimeError(
            f"{self._function} has {deed} was a copy. Pass a contiguous tensor, or leave it out of "
            "`parameters`."
        )


def _overlap(*arguments: _Argument) -> bool:
    """Whether two elements of these tensors of the caller's have the same address."""
    tensors = [x.original for x in arguments]
    return all(x.layout == torch.strided for x in tensors) and find_overlap(tensors) is not None
