"""Carries a function's changes to its copied arguments back to the caller's own."""

from collections.abc import MutableMapping, MutableSequence
from typing import Any

import torch

from .._compat.tensors import version_of


class Changes:
    """The stand-ins of one call, each with the object that it was made from."""

    def __init__(self, function: str) -> None:
        self._function = function
        # By the stand-in's id. The two lists keep every stand-in alive.
        self._originals: dict[int, Any] = {}
        self._tensors: list[tuple[str, torch.Tensor, int | None, object]] = []
        self._containers: list[tuple[Any, Any, Any]] = []

    def watch_tensor(self, path: str, original: torch.Tensor, copy: torch.Tensor) -> None:
        self._originals[id(copy)] = original
        self._tensors.append((path, copy, version_of(copy), copy.grad_fn))

    def watch_container(self, original: Any, rebuilt: Any) -> None:
        self._originals[id(rebuilt)] = original
        items = dict(rebuilt.items()) if isinstance(rebuilt, MutableMapping) else None
        items = list(rebuilt) if isinstance(rebuilt, MutableSequence) else items  # type: ignore[assignment]
        self._containers.append((rebuilt, items, dict(getattr(rebuilt, "__dict__", {}))))

    def carry_back(self) -> None:
        for rebuilt, items, attributes in self._containers:
            original = self._originals[id(rebuilt)]
            if isinstance(items, dict):
                self._update(original, items, rebuilt)
            elif items is not None and list(map(id, items)) != list(map(id, rebuilt)):
                original.clear()
                original.extend(map(self._original_of, rebuilt))
            if hasattr(rebuilt, "__dict__") and vars(rebuilt) is not rebuilt:
                self._update(vars(original), attributes, vars(rebuilt))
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
