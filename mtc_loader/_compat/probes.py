"""Looks names up in other libraries, without importing them and without trusting them to exist."""

import sys
from types import FunctionType
from typing import Any

MISSING: Any = object()


def attribute(owner: object, name: str) -> Any:
    """The only place that reads a name, so that a test can take any of them away."""
    return getattr(owner, name, MISSING)


def find(owner: object, path: str, default: Any = None) -> Any:
    for name in path.split("."):
        if (owner := attribute(owner, name)) is MISSING:
            return default
    return owner


def has(owner: object, *paths: str) -> bool:
    return all(find(owner, path, MISSING) is not MISSING for path in paths)


def loaded(module: str, path: str) -> Any:
    """A name from a module that the program has imported, or None."""
    return find(sys.modules[module], path) if sys.modules.get(module) else None


def is_unpatched(cls: type, name: str) -> bool:
    """Whether the method was written in its class's module. A proxy would claim that too."""
    method = find(cls, name)
    return type(method) is FunctionType and method.__globals__ is vars(sys.modules[cls.__module__])


def has_stock_method(instance: object, name: str) -> bool:
    return name not in vars(instance) and is_unpatched(type(instance), name)


def method_of(owner: object, name: str) -> Any:
    """The function behind a method, or None."""
    return find(owner, f"{name}.__func__", find(owner, name))
