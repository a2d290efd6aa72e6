"""Describes the containers that the C++ walk takes apart itself, as `standard` would."""

import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from types import MemberDescriptorType

from .._extension import _C
from . import standard


@functools.lru_cache(maxsize=1024)
def record_of(cls: type) -> _C.Record | None:
    base, opener = standard.base_of(cls), standard.opener_for(cls)
    if opener is None:
        return None
    if cls is OrderedDict:
        return _C.Record(_C.RecordKind.ORDERED_DICT, (), opener)
    if base is tuple and _is_named_tuple(cls):
        return _C.Record(_C.RecordKind.NAMED_TUPLE, tuple(cls._fields), opener)  # type: ignore[attr-defined]
    if base is object and dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__:
        names = tuple(sys.intern(field.name) for field in dataclasses.fields(cls))
        if _stores_plainly(cls, names):
            return _C.Record(_C.RecordKind.DATACLASS, names, opener)
    return None


def _is_named_tuple(cls: type) -> bool:
    names = getattr(cls, "_fields", None)
    is_named = type(names) is tuple and all(type(name) is str for name in names)
    return is_named and not hasattr(cls, "n_sequence_fields") and not dataclasses.is_dataclass(cls)


def _stores_plainly(cls: type, names: tuple[str, ...]) -> bool:
    """Whether the fields are all in `__dict__` or all in slots, with no code between."""
    members = [inspect.getattr_static(cls, name, None) for name in names]
    slots = standard.slots_of(cls)
    if cls.__dictoffset__:
        return not slots and not any(map(inspect.isdatadescriptor, members))
    return set(slots) == set(names) and all(type(each) is MemberDescriptorType for each in members)
