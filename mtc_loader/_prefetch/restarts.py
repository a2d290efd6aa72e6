"""Whether a second `iter(source)` goes on where the first loop stopped."""

import inspect
import types
from collections.abc import Iterator
from typing import Any


class _Untouchable:
    """An object that raises an error for any use except being passed on."""

    __slots__ = ()

    def _refuse(self, *_: object) -> Any:
        raise TypeError

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __hash__ = _refuse


def goes_on(source: object) -> bool:
    """Whether the source is an iterator whose `__iter__` only returns it, and does not rewind."""
    if not isinstance(source, Iterator):
        return False
    method: Any = type(source).__iter__
    if isinstance(method, types.BuiltinFunctionType):
        return iter(source) is source  # pybind11 may return a copy.
    if not isinstance(method, types.FunctionType):
        return isinstance(method, types.WrapperDescriptorType)
    # A function that names nothing can act only on its argument, so a trial call is harmless.
    if any(inspect.getclosurevars(method)) or method.__defaults__ or method.__kwdefaults__:
        return False
    probe = _Untouchable()
    try:
        return method(probe) is probe
    except Exception:
        return False
