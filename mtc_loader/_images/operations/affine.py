"""Affine transforms, which Pillow's rotations are made of too."""

import operator
from typing import Any

from PIL import Image

from ..lazy import Size, size_of, then
from ..stand_ins import Recorded, calls, method
from ..steps import operation
from .crop import colour_of, pixel_of

_FILTERS = Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
# Beyond this, Pillow's fixed-point numbers overflow or give way to other arithmetic.
_FARTHEST = 16000


def _replay(image: Image.Image, _: None, *numbers: Any) -> Image.Image:
    width, height, resample, fill, *matrix = numbers
    size, colour = (width, height), colour_of(fill)
    return image.transform(size, Image.Transform.AFFINE, matrix, resample, fillcolor=colour)


_AFFINE = operation("affine", _replay)


def affine(image: Any, size: Size, matrix: Any, resample: Any, colour: Any) -> Any:
    a, b, c, d, e, f = numbers = [x + 0.0 for x in matrix[:6]]
    reaches = [abs(x) * size[0] + abs(y) * size[1] + abs(z) for x, y, z in ((a, b, c), (d, e, f))]
    if resample not in _FILTERS or not all(reach < _FARTHEST for reach in reaches):
        return None
    step = _AFFINE, None, (*size, operator.index(resample), pixel_of(colour), *map(float, numbers))
    return then(image, size, (step,))


def _transform(
    _real: object,
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = Image.Resampling.NEAREST,
    fill: object = 1,
    fillcolor: Any = None,
) -> Any:
    is_affine = method == Image.Transform.AFFINE
    return affine(image, size_of(size), data, resample, fillcolor) if is_affine else None


_MATRICES = [(0.9, 0.31, -2.2, -0.31, 0.9, 4.7), (1, 0.1, 0, 0, 1, 0), (0.7, 0, -3.3, 0, 1.1, 0.45)]
_EXAMPLES = calls(
    *(((21, 20), 0, x, filter, 1, (7, 8, 9)) for x in _MATRICES for filter in _FILTERS),
    ((21, 20), 0, _MATRICES[0]),
)
PLACES = method(Recorded("transform", _transform, _EXAMPLES), for_decoded=True)
