"""Resizes with the nearest, bilinear and bicubic filters."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from PIL import Image

from .. import checks
from ..lazy import Size, size_of, then
from ..replay import recording
from ..stand_ins import Recorded, calls, method
from ..steps import operation
from .affine import affine

_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
# Whether Pillow resizes the rows before the columns, in its versions 11, 12 and 13.
_RULES: list[Callable[[Size, Size], bool]] = [
    lambda old, new: False,
    lambda old, new: old[1] > new[1] and old[1] > 100 * old[0],
    lambda old, new: old[1] > new[1] and old[1] - new[1] > 2 * (old[0] - new[0]),
]
# These lie on both sides of each rule's boundaries.
_TRIALS = [
    *(((12 + d, 10 + 2 * d + e), (12, 10)) for d in (-2, 1, 9) for e in (0, 1)),
    *(((3, 300 + e), (5, 40)) for e in (0, 1)),
    ((9, 12), (14, 11)),
    ((9, 12), (14, 13)),
    ((3, 301), (2, 302)),
    ((50, 37), (22, 22)),
    ((33, 50), (22, 22)),
]


def _replay(image: Image.Image, _: None, width: int, height: int, *flags: int) -> Image.Image:
    return image.resize((width, height), _FILTERS[flags[0]])


_RESIZE = operation("resize", _replay)


@functools.cache
def _rule() -> Callable[[Size, Size], bool] | None:
    """The rule that the installed Pillow follows, or None if it is none that is known."""
    rules = _RULES
    with recording(False):
        for old, new in _TRIALS:
            image = checks.noise(old)
            halfway = [image.resize((new[0], old[1])), image.resize((old[0], new[1]))]
            fits = [x.resize(new) == image.resize(new) for x in halfway]
            rules = [rule for rule in rules if fits[rule(old, new)]]
    return rules[0] if len(rules) == 1 else None


def _resize(
    _real: object,
    image: Any,
    size: Any,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
) -> Any:
    old, new, rule = image.size, size_of(size), _rule()
    if box is not None or reducing_gap is not None or rule is None:
        return None
    resample = Image.Resampling.BICUBIC if resample is None else operator.index(resample)
    if resample == Image.Resampling.NEAREST:
        return affine(image, new, (old[0] / new[0], 0, 0, 0, old[1] / new[1], 0), resample, None)
    is_cubic = _FILTERS.index(resample)
    return then(image, new, ((_RESIZE, None, (*new, is_cubic, rule(old, new))),))


_SIZES = [(size, filter) for size in ((7, 31), (40, 5), (19, 17)) for filter in (0, 2, 3)]
PLACES = method(Recorded("resize", _resize, calls(*_SIZES)), for_decoded=True)
