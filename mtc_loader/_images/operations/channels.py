"""torchvision's permutation of the channels."""

from typing import Any

from PIL import Image

from ..lazy import then
from ..stand_ins import Recorded, calls, in_v2
from ..steps import operation


def _replay(image: Image.Image, _: None, *sources: int) -> Image.Image:
    return Image.merge("RGB", [image.getchannel(source) for source in sources])


_PERMUTE = operation("permute", _replay)


def _permute(_real: object, image: Any, permutation: Any) -> Any:
    sources = tuple(map(int, permutation))
    if sorted(sources) != [0, 1, 2]:
        return None
    return then(image, image.size, ((_PERMUTE, None, sources),), keeps_info=False)


_RECORDED = Recorded("permute_channels", _permute, calls([[1, 2, 0]]))
PLACES = [in_v2("permute_channels", ("PIL.Image", "Image"), _RECORDED)]
