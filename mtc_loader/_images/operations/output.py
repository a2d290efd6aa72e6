"""torchvision's conversions of an image to a tensor, and its normalisation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import has_torch_function

from ..contents import Contents, Picture
from ..lazy import steps_of
from ..replay import recording
from ..stand_ins import Recorded, calls, in_module, in_v2
from ..tables import Table
from ..tensor import on_each_element, wrap
from .tables import ramp

_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"


@functools.cache
def _converted(real: Callable[..., Any], *_defaults: object) -> tuple[Table | None, type]:
    with recording(False):
        result = real(ramp())
    return Table.of(result), type(result)


def _convert(real: Callable[..., Any], image: Any) -> Any:
    device = torch.get_default_device() if has_torch_function((0,)) else None  # A mode sets it.
    table, cls = _converted(real, torch.get_default_dtype(), device)
    width, height = image.size
    if table is None or width < 2 or height < 2:  # A side of 1 can have any stride.
        return None
    picture = Picture(steps_of(image), table)
    return wrap(Contents.of_picture(picture, torch.Size((3, height, width))), cls)


class _AsOneOperator:
    """Records a function as a whole, which saves the time of recording each operator in it."""

    @staticmethod
    def around(real: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(real)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            result = on_each_element(real, args, kwargs)
            return real(*args, **kwargs) if result is NotImplemented else result

        return stand_in


PLACES = [
    *(
        in_module(module, name, Recorded(name, _convert, calls([])))
        for module, name in [
            *((_V1, "to_tensor"), (_V1, "pil_to_tensor")),
            *((_V2, "to_image"), (_V2, "pil_to_tensor")),
        ]
    ),
    in_module(_V1, "normalize", _AsOneOperator()),
    *(
        in_v2(name, kind, _AsOneOperator())
        for name in ("normalize", "to_dtype")
        for kind in (("torch", "Tensor"), ("torchvision.tv_tensors", "Image"))
    ),
]
