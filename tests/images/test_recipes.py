"""The recipes that people use stay deferred, with the same draws and the same bits."""

import random

import pytest
import torch
from photos import (
    MEAN,
    STD,
    arrives_alike,
    assorted,
    by_pillow,
    picture,
    seeded,
    stays_deferred,
    tv_tensors,
    v1,
    v2,
)
from support import assert_same, by_to, library, send_counting
from torch.utils.data import default_collate

from mtc_loader import Pad, defer, open_image, start_copy

ImageFilter = library("PIL.ImageFilter")
BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def heads(t):
    crop = t.RandomResizedCrop(24)
    return {
        "training": [crop, t.RandomHorizontalFlip(), t.RandomVerticalFlip()],
        "validation": [t.Resize(28, BICUBIC), t.CenterCrop(24)],
        "past the edge": [t.CenterCrop(80), t.Resize(24)],
        "padded": [t.RandomCrop(64, 4, pad_if_needed=True, fill=(1, 2, 3))],
        "trivial": [crop, t.TrivialAugmentWide(interpolation=BILINEAR)],
        "rand": [crop, t.RandAugment(fill=[9, 8, 7])],
        "auto": [crop, t.AutoAugment(interpolation=BICUBIC)],
        "turns": [crop, t.RandomRotation(30), t.RandomAffine(9, (0.1, 0.1), (0.9, 1.1), 5)],
        "views": [crop, t.ColorJitter(0.4, 0.4, 0.4, 0.1), t.RandomGrayscale(0.3), t.Lambda(blur)],
    }


def tails():
    normalize = v1.Normalize(MEAN, STD)
    return {
        "ToTensor": [v1.ToTensor(), normalize],
        "in place": [v1.ToTensor(), v1.Normalize(torch.tensor(MEAN), torch.tensor(STD), True)],
        "bytes": [v1.PILToTensor()],
        "ConvertImageDtype": [v1.PILToTensor(), v1.ConvertImageDtype(torch.float16), normalize],
        "double": [v2.PILToTensor(), v2.ConvertImageDtype(torch.float64), v2.Normalize(MEAN, STD)],
        "ToImage": [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)],
        "bfloat16": [v2.ToImage(), v2.ToDtype(torch.bfloat16, True), v2.Normalize(MEAN, STD, True)],
        "by type": [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None})],
        "pure": [
            v2.ToImage(),
            v2.ToPureTensor(),
            v2.ToDtype({torch.Tensor: torch.int64, "others": None}),
        ],
        "arithmetic": [v1.ToTensor(), lambda x: (1 - 2 * x + random.random()).clamp_(0, 1) / 3],
        "v1 erasing": [v1.ToTensor(), v1.RandomErasing(0.8, value="random"), normalize],
        "v2 erasing": [v2.ToImage(), v2.RandomErasing(0.8, value=(1, 2, 3)), v2.RandomErasing()],
    }


@pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("head", heads(v1))
def test_torchvisions_augmentations(engine, t, head):
    transform = t.Compose([*heads(t)[head], v1.ToTensor()])
    stats = stays_deferred(transform, assorted(60), engine, collate=default_collate)
    assert stats.deferred_images == 60


@pytest.mark.parametrize("collate", [list, torch.stack])
@pytest.mark.parametrize("tail", tails())
def test_a_tensor_has_the_plain_bits_class_and_strides(engine, tail, collate):
    transform = v1.Compose([v1.Resize((37, 41)), *tails()[tail]])
    stays_deferred(transform, assorted(8), engine, collate=collate)
    arrives_alike(transform, assorted(8), engine, collate=lambda all: [x[:] for x in all])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_training": True, "interpolation": "random", "grayscale_prob": 0.5},
        {
            "is_training": True,
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "re_prob": 0.5,
            "re_mode": "pixel",
        },
        {"is_training": True, "auto_augment": "v0", "re_prob": 1, "re_mode": "rand", "re_count": 3},
        {"is_training": True, "auto_augment": "3a", "normalize": False},
    ],
)
def test_timms_recipes(engine, options):
    transform = library("timm.data").create_transform(32, **options)
    stays_deferred(transform, assorted(100), engine, collate=default_collate)


def test_views_of_one_file_share_its_bytes_and_its_decoding(engine):
    view = v1.Compose([*heads(v1)["views"], v1.ToTensor()])

    def views(image):
        return [view(image), torch.stack([view(image) for _ in range(3)])]

    stats = stays_deferred(views, assorted(10), engine, collate=default_collate)
    assert stats.deferred_images == 40
    assert stats.packed_tensors == 10 + 1  # The files, and one table.


@pytest.mark.parametrize("way", ["prefetcher", "worker"])
@pytest.mark.parametrize("form", ["list", "right", "left"])
def test_detection_with_boxes_and_images_of_different_sizes(engine, way, form):
    fill = {library("PIL.Image").Image: (123, 117, 104), "others": 0}
    geometry = [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(fill, (1, 2)),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
    ]
    transform = v2.Compose(
        [*geometry, v2.ScaleJitter((50, 50)), *tails()["ToImage"], v2.SanitizeBoundingBoxes()]
    )

    def batch(opener, transform):
        images, targets = [], []
        for image in map(opener, assorted(6)):
            boxes = tv_tensors.BoundingBoxes(
                [[2, 3, 30, 28]], format="XYXY", canvas_size=image.size[::-1]
            )
            image, target = transform(image, {"boxes": boxes, "labels": torch.ones(1)})
            images.append(image)
            targets.append(target)
        images[2] = images[2][:, 1:]
        return images if form == "list" else Pad(
            images, -1, multiple_of=(4, 8, 8), side=form
        ), targets

    plain = start_copy(seeded(0, lambda: batch(by_pillow, transform))[0], engine).get()
    ours, stats = send_counting(
        seeded(0, lambda: batch(open_image, defer(transform)))[0], engine, way
    )
    parts = (lambda x: x) if form == "list" else vars
    assert_same([parts(ours[0]), ours[1]], [parts(plain[0]), plain[1]])
    assert stats.deferred_images == 5


def test_images_that_are_decoded_already(engine):
    transform = v1.Compose([v1.RandomCrop(32, 4), v1.RandomHorizontalFlip(), *tails()["ToTensor"]])
    images = [picture(32, 32, seed) for seed in range(9)]
    plain, _ = seeded(0, lambda: torch.stack([transform(x) for x in images]))
    ours, _ = seeded(0, lambda: torch.stack([defer(transform)(x) for x in images]))
    images[0].paste(0, (0, 0, 32, 32))
    made, stats = send_counting(ours, engine)
    assert_same(made, by_to(plain, engine))
    assert (stats.deferred_images, stats.decoded_images) == (9, 0)


def test_geometry_on_a_tensor_is_torchs_and_stats_says_where_it_belongs(engine):
    transform = v2.Compose([v2.ToImage(), v2.Resize((9, 9)), v2.RandomHorizontalFlip()])
    (route,) = arrives_alike(transform, assorted(3), engine, collate=default_collate).plain_routes
    assert "in front of the conversion" in route


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
def test_a_stack_has_the_class_that_torchvision_is_set_to_return(engine, return_type):
    with tv_tensors.set_return_type(return_type):
        transform = v2.Compose([v2.CenterCrop(9), v2.ToImage(), lambda x: x * 2])
        for collate in (list, torch.stack):
            arrives_alike(transform, assorted(3), engine, collate=collate)
