"""Lets a subclass of ours be found where its plain class is the key."""

from typing import Any


class Disguised(type):
    """The metaclass of a class that equals its `plain_class`.

    torchvision looks up `type(image)` in the dicts that users give as `fill` and `dtype`. Any other
    subclass would silently get the entry for "others".
    """

    plain_class: Any

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.plain_class

    def __hash__(cls) -> int:
        return hash(cls.plain_class)
