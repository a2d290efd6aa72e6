"""Lookup tables, such as those of solarize, posterize and invert, and tables from a histogram."""

import functools
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

from ..lazy import then
from ..replay import recording
from ..stand_ins import Recorded, calls, in_module, method
from ..steps import Blob, operation
from ..tables import SIDE


def ramp() -> Image.Image:
    """A gray image that has each level once, in order."""
    return Image.frombytes("L", (SIDE, SIDE), bytes(range(256))).convert("RGB")


def _replay_point(image: Image.Image, table: Blob) -> Image.Image:
    return image.point([level for channel in range(3) for level in table.data[channel::4]])


def _replay_spread(image: Image.Image, _: None, equalizes: int) -> Image.Image:
    return ImageOps.equalize(image) if equalizes else ImageOps.autocontrast(image)


_POINT = operation("point", _replay_point)
_SPREAD = operation("spread", _replay_spread)


def _point(real: Callable[..., Any], image: Any, lut: Any, mode: object = None) -> Any:
    if mode is not None or isinstance(lut, Image.ImagePointHandler):
        return None
    with recording(False):
        table = Blob(real(ramp(), lut).tobytes("raw", "RGBX"))
    return then(image, image.size, ((_POINT, table, ()),))


def _spread(equalizes: bool, _real: object, image: Any) -> Any:
    return then(image, image.size, ((_SPREAD, None, (equalizes,)),))


_TABLES = calls([lambda level: 300 - 1.3 * level], [[7 * x % 251 for x in range(768)]])
PLACES = [
    *method(Recorded("point", _point, _TABLES), for_decoded=True),
    *(
        in_module("PIL.ImageOps", name, Recorded(name, functools.partial(_spread, x), calls([])))
        for name, x in (("autocontrast", False), ("equalize", True))
    ),
]
