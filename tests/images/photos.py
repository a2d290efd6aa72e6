"""Made-up photographs, and the plain programs that deferred ones must equal."""

import io
import random

import numpy as np
import torch
from support import assert_same, by_to, library

from mtc_loader import Prefetcher, defer, open_image

Image = library("PIL.Image")
v1 = library("torchvision.transforms")
v2 = library("torchvision.transforms.v2")
tv_tensors = library("torchvision.tv_tensors")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SAMPLINGS = ["4:4:4", "4:2:2", "4:2:0", "4:4:0", "gray"]


def picture(width, height, seed=0):
    """Smooth colours with some noise, or for an odd seed pure noise."""
    rng = np.random.default_rng(seed)
    noise = rng.integers(0, 256, (height, width, 3), np.uint8)
    smooth = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(noise if seed % 2 else np.asarray(smooth) // 8 * 7 + noise // 8)


def saved(image, form="JPEG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def jpeg(width=61, height=47, seed=0, sampling="4:2:0", **options):
    if sampling == "gray":
        return saved(picture(width, height, seed).convert("L"), **options)
    if sampling != "4:4:0":
        return saved(picture(width, height, seed), subsampling=sampling, **options)
    # Pillow cannot write it. The transposed size in 4:2:2 has as many units, and is relabelled.
    frame = lambda w, h, luma: h.to_bytes(2, "big") + w.to_bytes(2, "big") + b"\x03\x01" + luma  # noqa: E731
    data = jpeg(height, width, seed, "4:2:2", **options)
    return data.replace(frame(height, width, b"\x21"), frame(width, height, b"\x12"), 1)


def by_pillow(file):
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file).convert("RGB")


def seeded(seed, function):
    """The function's result, and a draw from each global generator after it."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return function(), (torch.rand(1).item(), random.random(), np.random.rand())


def arrives_alike(transform, files, device, seed=0, collate=list, **options):
    """Compares the deferred batch on the device with the plain one, and returns the stats."""
    plain, draws = seeded(seed, lambda: collate([transform(by_pillow(x)) for x in files]))
    made = (collate([defer(transform)(open_image(x)) for x in files]) for _ in [0])
    with_us, stats = seeded(seed, lambda: _through_a_prefetcher(made, device, options))[0]
    assert seeded(seed, lambda: [defer(transform)(open_image(x)) for x in files])[1] == draws
    assert_same(with_us, by_to(plain, device, copy=True))
    return stats


def _through_a_prefetcher(source, device, options):
    with Prefetcher(source, device, **options) as batches:
        (batch,) = batches
        return batch, batches.stats()


def stays_deferred(transform, files, device, **options):
    stats = arrives_alike(transform, files, device, **options)
    assert stats.plain_routes == ()
    assert stats.decoded_images == len(files)
    return stats


class Photos(torch.utils.data.Dataset):
    def __init__(self, files, transform, deferred):
        self.files, self.open = files, open_image if deferred else by_pillow
        self.transform = defer(transform) if deferred else transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(self.open(self.files[index])), index


def classic(size=24):
    crop = v1.RandomResizedCrop(size)
    return v1.Compose([crop, v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)])


def assorted(count):
    return [jpeg(40 + 7 * k % 50, 30 + 11 * k % 60, k, SAMPLINGS[k % 5]) for k in range(count)]
