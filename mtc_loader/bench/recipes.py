"""The photographs and the augmentations of the `photos` suite."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDE = 224
_SUFFIXES = (".jpg", ".jpeg")

Transform = Callable[[Any], Any]


def files_in(folder: Path) -> list[Path]:
    files = sorted(x for x in folder.rglob("*") if x.suffix.lower() in _SUFFIXES)
    if not files:
        raise ValueError(f"there is no JPEG file in {folder}")
    return files


def make_files(folder: Path, count: int = 256) -> list[Path]:
    """Made-up photographs of about ImageNet's size in pixels and in bytes."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for index in range(count):
        size = [500, int(rng.integers(330, 380))][:: 1 if index % 4 else -1]
        layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (6, 160)]
        image = Image.blend(layers[0].resize(size), layers[1].resize(size), 0.2)
        image.save(folder / f"{index}.jpg", quality=94, subsampling=0 if index % 5 else 2)
    return files_in(folder)


def seed(value: int) -> None:
    """Seeds the generators that the recipes draw from."""
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def classic(as_bytes: bool = False) -> Transform:
    from torchvision import transforms

    head = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    tail = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return transforms.Compose(head + ([transforms.PILToTensor()] if as_bytes else tail))  # type: ignore[no-any-return]


def timms() -> Transform:
    from timm.data import create_transform

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(SIDE, is_training=True, **policy)  # type: ignore[no-any-return]


def _blur(image: Any) -> Any:
    from PIL import ImageFilter

    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class TwoViews:
    """SimCLR's augmentation, twice for each image."""

    def __init__(self) -> None:
        from torchvision import transforms

        self._view = transforms.Compose(
            [
                transforms.RandomResizedCrop(SIDE, scale=(0.2, 1.0)),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                transforms.RandomGrayscale(0.2),
                transforms.RandomApply([transforms.Lambda(_blur)], 0.5),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD),
            ]
        )

    def __call__(self, image: Any) -> list[torch.Tensor]:
        return [self._view(image), self._view(image)]


def cifar() -> Transform:
    from torchvision import transforms

    head = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*head, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])  # type: ignore[no-any-return]


def normalised(pixels: torch.Tensor) -> torch.Tensor:
    """Normalises a batch of bytes on its device."""
    mean, std = (255 * torch.tensor(x).view(3, 1, 1) for x in (MEAN, STD))
    return (pixels - mean.to(pixels.device, non_blocking=True)).div_(
        std.to(pixels.device, non_blocking=True)
    )


def decoded_by_torchvision(files: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The classic recipe behind torchvision's GPU decoder. Its pixels are not Pillow's."""
    from torchvision.io import ImageReadMode, decode_jpeg
    from torchvision.transforms import RandomResizedCrop

    crops = []
    for image in decode_jpeg(files, ImageReadMode.RGB, device=device):
        top, left, height, width = RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        crop = image[None, :, top : top + height, left : left + width].float()
        crops.append(torch.nn.functional.interpolate(crop, SIDE, mode="bilinear", antialias=True))
    batch = torch.cat(crops)
    flips = torch.rand(len(batch), 1, 1, 1, device=device) < 0.5
    return normalised(torch.where(flips, batch.flip(3), batch))
