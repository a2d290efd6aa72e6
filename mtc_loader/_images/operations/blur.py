"""Pillow's Gaussian blur."""

from typing import Any

from PIL import Image, ImageFilter

from ..lazy import then
from ..stand_ins import Recorded, calls, method
from ..steps import operation

# A kernel reads every pixel within the radius.
_LARGEST_RADIUS = 64


def _replay(image: Image.Image, _: None, across: float, down: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur((across, down)))


_BLUR = operation("blur", _replay)


def _filter(_real: object, image: Any, filter: Any) -> Any:
    if type(filter) is not ImageFilter.GaussianBlur:
        return None
    radius: Any = filter.radius
    across, down = (radius, radius) if isinstance(radius, (int, float)) else radius
    if not all(isinstance(x, (int, float)) and 0 <= x <= _LARGEST_RADIUS for x in (across, down)):
        return None
    return then(image, image.size, ((_BLUR, None, (across, down)),))


_RADII = calls(*([ImageFilter.GaussianBlur(x)] for x in (0.13, 1.7, (0, 0.9), 21)))
PLACES = method(Recorded("filter", _filter, _RADII), for_decoded=True)
