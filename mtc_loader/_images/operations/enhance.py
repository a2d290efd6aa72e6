"""Brightness, colour, contrast and sharpness, and the conversion to gray in three channels."""

import functools
from collections.abc import Callable
from typing import Any

from PIL import Image, ImageEnhance

from ..lazy import then
from ..stand_ins import Example, Recorded, calls, in_module, in_v2
from ..steps import operation

_KINDS = ["Brightness", "Color", "Contrast", "Sharpness"]
_LARGEST_FACTOR = 1e6


def _replay(image: Image.Image, _: None, kind: int, factor: float) -> Any:
    return getattr(ImageEnhance, _KINDS[kind])(image).enhance(factor)


_ENHANCE = operation("enhance", _replay)


class _Enhancer:
    """Stands for an object of one of ImageEnhance's classes, which is made if it is needed."""

    def __init__(self, kind: str, real: Callable[..., Any], image: Any) -> None:
        self._kind, self._make = kind, real
        self.image = image

    @functools.cached_property
    def _real(self) -> Any:
        return self._make(self.image)

    def enhance(self, factor: Any) -> Any:
        if not isinstance(factor, (int, float)) or not abs(factor) < _LARGEST_FACTOR:
            return self._real.enhance(factor)
        step = _ENHANCE, None, (_KINDS.index(self._kind), factor)
        return then(self.image, self.image.size, (step,), self._kind in ("Color", "Sharpness"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _enhancer(kind: str, real: Callable[..., Any], image: Any) -> _Enhancer:
    return _Enhancer(kind, real, then(image, image.size, ()))


def _gray(_real: object, image: Any, num_output_channels: object = 1) -> Any:
    step = _ENHANCE, None, (_KINDS.index("Color"), 0)
    return then(image, image.size, (step,), False) if num_output_channels == 3 else None


def _by(factor: float) -> Example:
    return lambda call, image: call(image).enhance(factor)


_FACTORS = [_by(factor) for factor in (0.1, 0.7, 1.3, 1.9)]
_GRAY = Recorded("rgb_to_grayscale", _gray, calls([3]))
PLACES = [
    *(
        in_module("PIL.ImageEnhance", x, Recorded(x, functools.partial(_enhancer, x), _FACTORS))
        for x in _KINDS
    ),
    in_module("torchvision.transforms.functional", "rgb_to_grayscale", _GRAY),
    in_module("torchvision.transforms.functional", "to_grayscale", _GRAY),
    in_v2("rgb_to_grayscale", ("PIL.Image", "Image"), _GRAY),
]
