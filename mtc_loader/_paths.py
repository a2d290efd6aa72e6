"""Names places in a batch, as in `batch["boxes"][3]`."""

import json
from collections.abc import Iterable
from typing import Any

_LONGEST_PATH = 24


class Field(str):
    """A key that is an attribute's name. It equals the plain string, so `exclude` matches it."""

    __slots__ = ()


class QualifiedField(Field):
    """A field that is spelled `Class.name`, so that a key in the user's options never matches."""

    __slots__ = ()


PADDED_VALUES, PADDED_SIZES = QualifiedField("Padded.values"), QualifiedField("Padded.sizes")


class Position:
    """An index among keys. It equals no number, so `exclude` never matches it."""

    def __init__(self, index: int) -> None:
        self._index = index

    def __repr__(self) -> str:
        return str(self._index)


def format_path(root: str, keys: Iterable[Any]) -> str:
    steps = [_format_step(key) for key in keys]
    if len(steps) > _LONGEST_PATH:
        steps[_LONGEST_PATH // 2 : -_LONGEST_PATH // 2] = ["..."]
    return root + "".join(steps)


def _format_step(key: Any) -> str:
    if isinstance(key, QualifiedField):
        return f".{key.partition('.')[2]}"
    if isinstance(key, Field):
        return f".{key}"
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"
