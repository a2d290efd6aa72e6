"""Crops, borders, flips and quarter turns."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from PIL import ExifTags, Image

from ..lazy import fits, is_pending, then
from ..stand_ins import Recorded, Shortcut, calls, in_module, method
from ..steps import operation

_FARTHEST = 1 << 20
# By Pillow's number: whether to mirror the columns, whether the rows, and whether to swap the two.
_TRANSPOSES = [(1, 0, 0), (0, 1, 0), (1, 0, 1), (1, 1, 0), (0, 1, 1), (0, 0, 1), (1, 1, 1)]


@functools.lru_cache(maxsize=64, typed=True)
def _pixel_of(_spelling: str, colour: Any) -> int:
    return int.from_bytes(Image.new("RGB", (1, 1), colour).tobytes(), "little")


def pixel_of(colour: Any) -> int:
    """What Pillow makes of a colour, as the engine's pixel."""
    return _pixel_of(repr(colour), colour)


@functools.lru_cache(maxsize=64)
def _grey(level: int) -> int:
    return pixel_of((level,) * 3)


def colour_of(pixel: int) -> tuple[int, ...]:
    return tuple(pixel.to_bytes(3, "little"))


def _replay_crop(image: Image.Image, _: None, *numbers: int) -> Image.Image:
    left, top, width, height, fill = numbers
    if fill == 0:
        return image.crop((left, top, left + width, top + height))
    framed = Image.new("RGB", (width, height), colour_of(fill))
    framed.paste(image, (-left, -top))
    return framed


def _replay_transpose(image: Image.Image, _: None, *numbers: int) -> Image.Image:
    return image.transpose(Image.Transpose(_TRANSPOSES.index(numbers)))  # type: ignore[arg-type]


_CROP = operation("crop", _replay_crop)
_TRANSPOSE = operation("transpose", _replay_transpose)


def _cut(image: Any, box: Iterable[int], fill: int, keeps_info: bool) -> Any:
    left, top, right, bottom = box
    size = right - left, bottom - top
    if abs(left) + abs(top) > _FARTHEST or not fits(*size):
        return None
    return then(image, size, ((_CROP, None, (left, top, *size, fill)),), keeps_info)


def _crop(_real: object, image: Any, box: Any = None) -> Any:
    return _cut(image, (0, 0, *image.size) if box is None else map(round, box), 0, True)


def _expand(_real: object, image: Any, border: Any = 0, fill: Any = 0) -> Any:
    borders = (
        border * (4 // len(border)) if type(border) is tuple and len(border) > 1 else [border] * 4
    )
    left, top, right, bottom = map(operator.index, borders)
    width, height = image.size
    box = -left, -top, width + right, height + bottom
    return _cut(image, box, pixel_of(fill), False)


def _transpose(_real: object, image: Any, method: int) -> Any:
    if method < 0:
        return None
    numbers = _TRANSPOSES[method]
    size = image.size[::-1] if numbers[2] else image.size
    return then(image, size, ((_TRANSPOSE, None, numbers),))


def _exif_transpose(_real: object, image: Any) -> Any:
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return then(image, image.size, ()) if is_upright else None


def _pad(
    _real: object, image: Any, padding: Any, fill: Any = 0, padding_mode: Any = "constant"
) -> Any:
    is_constant = type(padding_mode) is str and padding_mode == "constant"
    if not (is_constant and type(padding) is int and type(fill) is int):
        return None
    width, height = image.size
    return _cut(image, (-padding, -padding, width + padding, height + padding), _grey(fill), False)


def _crop_from(_real: object, image: Any, top: Any, left: Any, height: Any, width: Any) -> Any:
    box = left, top, left + width, top + height
    return _cut(image, map(round, box), 0, True) if is_pending(image) else None


def _mirror(real: object, image: Any) -> Any:
    return _transpose(real, image, 0) if is_pending(image) else None


def _dimensions(_real: object, image: Any) -> list[int]:
    width, height = image.size
    return [3, height, width]


_BOXES = calls([(2, 3, 11, 9)], [(-2.5, 3.5, 40, 9.4)], [(50, -9, 53, -2)])
_BORDERS = calls([2], [(1, 3), (9, 80, 250)], [(1, -2, 0, 4), 77])
_SHORTCUTS = [
    Shortcut("pad", _pad, calls([2], [-1], [3, 77], [1, 300, "constant"])),
    Shortcut("crop", _crop_from, calls([3, 2, 6, 9], [-2, 3.5, 40, 9.4])),
    Shortcut("hflip", _mirror, calls([])),
    Shortcut("get_dimensions", _dimensions, calls([])),
]
# Pillow crops and flips a decoded image sooner than its pixels could be copied.
PLACES = [
    *method(Recorded("crop", _crop, _BOXES), for_decoded=False),
    *method(Recorded("transpose", _transpose, calls(*zip(range(7)))), for_decoded=False),
    in_module("PIL.ImageOps", "expand", Recorded("expand", _expand, _BORDERS)),
    in_module(
        "PIL.ImageOps", "exif_transpose", Recorded("exif_transpose", _exif_transpose, calls([]))
    ),
    *(in_module("torchvision.transforms.functional", each.name, each) for each in _SHORTCUTS),
]
