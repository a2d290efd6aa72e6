"""torchvision's change of hue."""

from typing import Any

from PIL import Image

from ..lazy import then
from ..stand_ins import Recorded, calls, in_module, in_v2
from ..steps import operation


def _replay(image: Image.Image, _: None, shift: int) -> Image.Image:
    table = [(level + shift) % 256 for level in range(256)] + 2 * list(range(256))
    return image.convert("HSV").point(table).convert("RGB")


_HUE = operation("hue", _replay)


def _adjust_hue(_real: object, image: Any, hue_factor: Any) -> Any:
    if not isinstance(hue_factor, (int, float)) or not -0.5 <= hue_factor <= 0.5:
        return None
    return then(image, image.size, ((_HUE, None, (int(hue_factor * 255) % 256,)),), False)


_RECORDED = Recorded("adjust_hue", _adjust_hue, calls([-0.31], [-0.002], [0.0], [0.07], [0.5]))
PLACES = [
    in_module("torchvision.transforms.functional", "adjust_hue", _RECORDED),
    in_v2("adjust_hue", ("PIL.Image", "Image"), _RECORDED),
]
