"""Compares the engine's arithmetic, run on the CPU, with the installed Pillow."""

import random
from typing import Any

import torch
from PIL import Image

from .._extension import _C
from .lazy import LazyImage, Size, is_pending
from .steps import WRITE, Blob, Steps, encode
from .tensor import DeferredTensor

_LEVELS = Blob(bytes(range(256)) * 3)


def noise(size: Size) -> Image.Image:
    """The same image at each call. It draws from no generator of the program's."""
    return Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1]))


def rendered(items: list[Steps], like: torch.Tensor) -> torch.Tensor | None:
    """What the kernels make, in the shape and order of `like`. None if they leave it to Pillow."""
    numbering: dict[Blob, int] = {}
    program = encode(items, numbering)
    result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    left = _C.render_on_host(program.tolist(), [blob.data for blob in numbering], result)
    return None if left else result


def rendered_bytes(image: LazyImage) -> bytes | None:
    """What `tobytes()` would give if the kernels had made the image."""
    like = torch.empty(image.height, image.width, 3, dtype=torch.uint8, device="cpu")
    steps = (*image.recorded_steps, (WRITE, _LEVELS, (0, 0, 0)))
    result = rendered([steps], like.permute(2, 0, 1))
    return None if result is None else result.permute(1, 2, 0).numpy().tobytes()


def agree(recorded: Any, plain: Any) -> bool:
    """Whether both the kernels and the replay make the plain result from the recorded one."""
    if isinstance(recorded, DeferredTensor):
        facts = [(x.shape, x.stride(), x.dtype) for x in (recorded, plain)]
        made = rendered(recorded.contents.items(), recorded)
        is_alike = recorded.plain_class is type(plain) and facts[0] == facts[1]
        return is_alike and made is not None and torch.equal(made, plain)
    if isinstance(recorded, list):
        return bool(recorded == plain)
    if not is_pending(recorded) or (recorded.size, recorded.info) != (plain.size, plain.info):
        return False
    made_bytes = rendered_bytes(recorded)
    recorded.make_pixels()
    return bool(made_bytes == recorded.tobytes() == plain.tobytes())
