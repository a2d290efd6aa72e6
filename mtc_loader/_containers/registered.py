"""Containers that were registered, with us or with PyTorch's pytree."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .. import _compat
from .._paths import Field, Position
from .protocol import Parts

REGISTRY: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}
#: The registered classes that stand for their subclasses too.
INHERITED: set[type] = set()


def owner_of(cls: type) -> type | None:
    """The registered class whose functions serve this one."""
    if cls in REGISTRY:
        return cls
    return next((base for base in cls.__mro__ if base in INHERITED), None) if INHERITED else None


def open_registered(obj: Any) -> Parts:
    owner = owner_of(type(obj)) or type(obj)
    flatten, _ = REGISTRY[owner]
    children, context = flatten(obj)
    if isinstance(children, Mapping):  # Iterating it would give the keys, and lose the tensors.
        raise TypeError("flatten must return a sequence of children; put the mapping in a list")
    return children, None, partial(_rebuild_registered, owner, context)


def _rebuild_registered(cls: type, context: Any, children: list[Any], _device: object) -> Any:
    if cls not in REGISTRY:
        raise RuntimeError(f"{cls.__name__} was registered in a worker but not in this process")
    _, unflatten = REGISTRY[cls]
    return unflatten(children, context)


def is_pytree_node(cls: type) -> bool:
    pytree = _compat.tensors.pytree()
    return pytree is not None and cls in pytree.SUPPORTED_NODES


def open_pytree_node(obj: Any) -> Parts:
    pytree = _compat.tensors.pytree()
    node = pytree.SUPPORTED_NODES[type(obj)]
    if node.flatten_with_keys_fn is None:
        children, context = node.flatten_fn(obj)
        keys = None
    else:
        entries, context = node.flatten_with_keys_fn(obj)
        children = [child for _, child in entries]
        keys = [_plain_key(pytree, key, index) for index, (key, _) in enumerate(entries)]
    return children, keys, partial(_rebuild_pytree_node, type(obj), context)


def _plain_key(pytree: Any, key: Any, position: int) -> Any:
    if isinstance(key, pytree.GetAttrKey):
        return Field(key.name)
    return key.key if isinstance(key, pytree.MappingKey) else Position(position)


def _rebuild_pytree_node(cls: type, context: Any, children: list[Any], _device: object) -> Any:
    return _compat.tensors.pytree().SUPPORTED_NODES[cls].unflatten_fn(children, context)
