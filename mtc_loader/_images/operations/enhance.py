"""Brightness, colour, contrast and sharpness, and the conversion to gray in three channels."""

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from PIL import Image, ImageEnhance

from ..lazy import LazyImage, is_pending, is_recordable, steps_of, then
from ..stand_ins import Example, Place, Recorded, calls, in_module, in_v2
from ..steps import Step, operation

_KINDS = ["Brightness", "Color", "Contrast", "Sharpness"]
_LARGEST_FACTOR = 1e6


def _replay(image: Image.Image, _: None, kind: int, factor: float) -> Any:
    return getattr(ImageEnhance, _KINDS[kind])(image).enhance(factor)


_ENHANCE = operation("enhance", _replay)


def _degenerate(kind: str, _real: object, image: Any) -> Any:
    """The dull image that an enhancer blends with is its result for a factor of 0."""
    step = _ENHANCE, None, (_KINDS.index(kind), 0)
    return then(image, image.size, (step,), keeps_info=kind in ("Color", "Sharpness"))


class _Constructor(NamedTuple):
    """Stands in for an enhancer's `__init__`, and gives it a dull image that is not made yet."""

    kind: str

    def around(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def plainly(image: Any) -> Any:
            real(enhancer := SimpleNamespace(), image)
            return enhancer.degenerate

        recorded = Recorded(self.kind, functools.partial(_degenerate, self.kind), calls([]))
        degenerate_of = recorded.around(plainly)

        @functools.wraps(real)
        def stand_in(enhancer: Any, image: Any) -> None:
            if not is_recordable(image):
                real(enhancer, image)
                return
            enhancer.image, enhancer.degenerate = image, degenerate_of(image)
            if self.kind == "Color":
                enhancer.intermediate_mode = "L"

        return stand_in


def _blend(_real: object, im1: Any, im2: Any, alpha: Any) -> Any:
    """Records a blend of an image with its own dull image, if neither has changed since."""
    if not (is_pending(im1) and is_recordable(im2) and isinstance(alpha, (int, float))):
        return None
    *steps, (code, _, numbers) = im1.recorded_steps
    if code != _ENHANCE or numbers[1] != 0 or not abs(alpha) < _LARGEST_FACTOR:
        return None
    if _contents(steps) != _contents(steps_of(im2)):
        return None
    return LazyImage((*steps, (code, None, (numbers[0], alpha))), im1.size, im1.info.copy())


def _contents(steps: Iterable[Step]) -> list[Any]:
    return [(code, blob and blob.data, numbers) for code, blob, numbers in steps]


def _gray(_real: object, image: Any, num_output_channels: object = 1) -> Any:
    step = _ENHANCE, None, (_KINDS.index("Color"), 0)
    return then(image, image.size, (step,), False) if num_output_channels == 3 else None


def _enhancing(kind: str, factor: float) -> Example:
    def example(blend: Callable[..., Any], image: Any) -> Any:
        if is_pending(image):
            return blend(_degenerate(kind, None, image), image, factor)
        return getattr(ImageEnhance, kind)(image).enhance(factor)

    return example


def _constructor_of(kind: str) -> Place:
    return Place(lambda: (getattr(ImageEnhance, kind), "__init__"), _Constructor(kind))


_BLENDS = [_enhancing(kind, factor) for kind in _KINDS for factor in (0.1, 0.7, 1.9)]
_GRAY = Recorded("rgb_to_grayscale", _gray, calls([3]))
PLACES = [
    *map(_constructor_of, _KINDS),
    in_module("PIL.Image", "blend", Recorded("blend", _blend, _BLENDS)),
    in_module("torchvision.transforms.functional", "rgb_to_grayscale", _GRAY),
    in_module("torchvision.transforms.functional", "to_grayscale", _GRAY),
    in_v2("rgb_to_grayscale", ("PIL.Image", "Image"), _GRAY),
]
