"""Carries a function's changes to its copied arguments back to the caller's own."""

import dataclasses
from collections import UserDict, UserList, deque
from types import SimpleNamespace
from typing import Any

import torch

from .._compat.tensors import version_of


def _is_record(value: Any) -> bool:
    is_known = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_known and hasattr(value, "__dict__")


class Changes:
    """The stand-ins of one call, each with the object that it was made from."""

    def __init__(self, function: str) -> None:
        self._function = function
        # By the stand-in's id, which the Fixer keeps alive.
        self._originals: dict[int, Any] = {}
        self._tensors: list[tuple[str, torch.Tensor, int | None, object]] = []
        # Each has the original, what its stand-in held at first, and the stand-in.
        self._sequences: list[tuple[Any, list[Any], Any]] = []
        self._mappings: list[tuple[Any, dict[Any, Any], Any]] = []

    def watch_tensor(self, path: str, original: torch.Tensor, copy: torch.Tensor) -> None:
        self._originals[id(copy)] = original
        self._tensors.append((path, copy, version_of(copy), copy.grad_fn))

    def watch_container(self, original: Any, rebuilt: Any) -> None:
        self._originals[id(rebuilt)] = original
        if isinstance(rebuilt, (list, deque, UserList)):
            self._sequences.append((original, list(rebuilt), rebuilt))
        elif isinstance(rebuilt, (dict, UserDict)):
            self._mappings.append((original, dict(rebuilt.items()), rebuilt))
        elif _is_record(rebuilt):
            self._mappings.append((vars(original), dict(vars(rebuilt)), vars(rebuilt)))

    def carry_back(self) -> None:
        for original, items, rebuilt in self._sequences:
            if list(map(id, items)) != list(map(id, rebuilt)):
                original.clear()
                original.extend(map(self._original_of, rebuilt))
        for original, entries, rebuilt in self._mappings:
            self._update(original, entries, rebuilt)
        for path, copy, version, grad_fn in self._tensors:
            if version_of(copy) != version:
                self._write(path, copy, is_recorded=copy.grad_fn is not grad_fn)

    def _original_of(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def _update(self, original: Any, before: dict[Any, Any], after: Any) -> None:
        for key in before.keys() - after.keys():
            original.pop(key, None)
        for key, value in after.items():
            if key not in before or before[key] is not value:
                original[key] = self._original_of(value)

    def _write(self, path: str, copy: torch.Tensor, is_recorded: bool) -> None:
        original = self._originals[id(copy)]
        if copy.shape != original.shape:
            raise RuntimeError(
                f"{self._function} has changed the shape of {path} in place, and that argument was "
                "a copy. Pass a contiguous tensor, or leave it out of `parameters`."
            )
        with torch.set_grad_enabled(is_recorded):
            original.copy_(copy)
