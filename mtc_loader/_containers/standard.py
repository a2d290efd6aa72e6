"""Python's own containers, and their subclasses.

They are rebuilt through their base class, so that no `__init__`, `__post_init__` or `__setitem__`
of the user's runs a second time.
"""

import dataclasses
import functools
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._extension import _C
from .._paths import Field, Position
from .protocol import Opener, Parts

EXACT_TYPES = (OrderedDict, defaultdict, deque)
_BASES = (*EXACT_TYPES, dict, list, tuple, UserDict, UserList, SimpleNamespace)


class _Shell(NamedTuple):
    """All of a container but its children, which are its items and then some attributes."""

    cls: type
    base: type
    item_keys: tuple[Any, ...] | None
    # A deque's maxlen, or a defaultdict's factory.
    setting: Any
    # The attributes, in order. None stands in for those that `moved` and `aliases` name.
    attributes: dict[str, Any]
    moved: tuple[str, ...]
    # Attributes that are the item of the same name. This is None if the mapping is its own
    # __dict__.
    aliases: tuple[str, ...] | None


def base_of(cls: type) -> type:
    return next((base for base in _BASES if issubclass(cls, base)), object)


def opener_for(cls: type) -> Opener | None:
    base = base_of(cls)
    if base is not object or dataclasses.is_dataclass(cls):
        return partial(open_record, base)
    return open_mapping if issubclass(cls, Mapping) else None


def pickles_its_own_way(cls: type) -> bool:
    """Whether the class customises pickling, so that a worker might not send its parts."""
    names = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    methods = [getattr(cls, name, None) for name in names]
    standard = (None, "builtins", "collections", "dataclasses")
    return any(getattr(method, "__module__", None) not in standard for method in methods)


def open_record(base: type, obj: Any) -> Parts:
    cls: type = type(obj)
    item_keys, children = _items(base, obj)
    attributes = _attributes(obj)
    if base in (UserDict, UserList):
        del attributes["data"]
    aliases: tuple[str, ...] | None = ()
    if getattr(obj, "__dict__", None) is obj:
        attributes, aliases = {}, None
    elif item_keys and attributes:
        items = dict(zip(item_keys, children, strict=True))
        aliases = tuple(name for name in attributes if items.get(name, obj) is attributes[name])
        attributes.update(dict.fromkeys(aliases))
    # Other attributes can lead back to a parent, so only those that show arrays are entered.
    fields = getattr(cls, "__dataclass_fields__", attributes if base is SimpleNamespace else ())
    moved = tuple(
        name
        for name, value in attributes.items()
        if (name in fields and value is not None) or _holds_arrays(value)
    )
    keys = item_keys if item_keys is not None else _field_names(cls)
    if moved:
        keys = (*(keys or map(Position, range(len(children)))), *map(Field, moved))
        children += [attributes[name] for name in moved]
        attributes.update(dict.fromkeys(moved))
    setting = obj.maxlen if base is deque else obj.default_factory if base is defaultdict else None
    shell = _Shell(cls, base, item_keys, setting, attributes, moved, aliases)
    return children, keys, partial(_rebuild_record, shell)


def _items(base: Any, obj: Any) -> tuple[tuple[Any, ...] | None, list[Any]]:
    if base is UserDict:
        return tuple(obj.data), list(obj.data.values())
    if base is UserList:
        return None, list(obj.data)
    if issubclass(base, dict):
        return tuple(base.keys(obj)), list(base.values(obj))
    return None, list(base.__iter__(obj)) if base in (list, tuple, deque) else []


@functools.lru_cache(maxsize=1024)
def _field_names(cls: type) -> tuple[Field, ...] | None:
    is_named = issubclass(cls, tuple) and hasattr(cls, "_fields")
    return tuple(map(Field, getattr(cls, "_fields", ()))) if is_named else None


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for owner in cls.__mro__
        if "__slots__" in vars(owner)
        for name, member in vars(owner).items()
        if isinstance(member, MemberDescriptorType)
    }


def _attributes(obj: Any) -> dict[str, Any]:
    cls: type = type(obj)
    attributes = dict(vars(obj)) if cls.__dictoffset__ else {}
    for name, member in slots_of(cls).items():
        try:
            attributes[name] = member.__get__(obj)
        except AttributeError:
            continue  # The slot was never set.
    return attributes


def _holds_arrays(value: Any, levels: int = 8) -> bool:
    if type(value) in (list, tuple, dict) and levels > 0:
        values = value.values() if type(value) is dict else value
        return any(_holds_arrays(item, levels - 1) for item in values)
    return isinstance(value, (torch.Tensor, np.ndarray))


def _rebuild_record(shell: _Shell, children: list[Any], _device: object) -> Any:
    count = len(children) - len(shell.moved)
    items: Any = children[:count]
    if shell.item_keys is not None:
        items = dict(zip(shell.item_keys, items, strict=True))
    obj = _new_record(shell, items)
    if shell.aliases is None:
        object.__setattr__(obj, "__dict__", obj)
    elif shell.attributes:
        attributes = shell.attributes | dict(zip(shell.moved, children[count:], strict=True))
        attributes.update((name, items[name]) for name in shell.aliases)
        for name, member in slots_of(shell.cls).items():
            if name in attributes:
                member.__set__(obj, attributes.pop(name))
        if attributes:
            vars(obj).update(attributes)
    return obj


def _new_record(shell: _Shell, items: Any) -> Any:
    cls: Any = shell.cls
    base: Any = shell.base
    if base is tuple:
        is_struct_sequence = hasattr(cls, "n_sequence_fields")
        return cls(items) if is_struct_sequence else tuple.__new__(cls, items)
    obj = base.__new__(cls)
    if base in (UserDict, UserList):
        object.__setattr__(obj, "data", items)
    elif base is deque:
        deque.__init__(obj, (), shell.setting)
        deque.extend(obj, items)
    elif base is list:
        list.extend(obj, items)
    elif issubclass(base, dict):
        if base is defaultdict:
            object.__setattr__(obj, "default_factory", shell.setting)
        for key, value in items.items():
            base.__setitem__(obj, key, value)
    return obj


def open_mapping(obj: Mapping[Any, Any]) -> Parts | _C.Treatment:
    """Opens any other mapping, but only if it holds arrays, since its constructor must run."""
    items = dict(obj)
    if not _holds_arrays(items):
        return _C.Treatment.UNTOUCHED
    return list(items.values()), list(items), partial(rebuild_mapping, type(obj), list(items))


def rebuild_mapping(
    cls: Callable[..., Any], keys: list[Any], children: list[Any], _device: object
) -> Any:
    try:
        return cls(dict(zip(keys, children, strict=True)))
    except TypeError as error:
        raise TypeError(
            f"{cls.__name__} cannot be built from a dict; describe it with register_container()"
        ) from error
