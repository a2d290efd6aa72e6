"""Each recorded operation, alone and in chains, gives Pillow's pixels and stays deferred."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from photos import (
    Image,
    arrives_alike,
    assorted,
    by_pillow,
    jpeg,
    picture,
    saved,
    seeded,
    stays_deferred,
    v1,
    v2,
)
from support import assert_same, library, run_script

from mtc_loader import defer, open_image, start_copy

ImageOps, ImageEnhance, ImageFilter = map(
    library, ("PIL.ImageOps", "PIL.ImageEnhance", "PIL.ImageFilter")
)


def side():
    return random.choice([1, 2, random.randint(1, 12), random.randint(1, 90)])


def colour():
    return random.choice([0, 99, "teal", tuple(random.randbytes(3))])


def factor():
    return random.choice([0, 1, random.randint(0, 20) / 10, random.uniform(-1, 3)])


def crop(image):
    left, top = random.uniform(-9, image.width + 3), random.randint(-9, image.height + 3)
    return image.crop((left, top, left + 1 + side(), top + side()))


def affine(image):
    skew = random.choice([0, 0.6])
    matrix = [
        random.uniform(-x, x) + y
        for x, y in zip([0.5, skew, 9, skew, 0.5, 9], [1, 0, 0, 0, 1, 0], strict=True)
    ]
    options = {"resample": random.choice([0, 2, 3]), "fillcolor": random.choice([None, colour()])}
    return image.transform((side(), side()), Image.AFFINE, matrix, **options)


OPERATIONS = {
    "crop": crop,
    "expand": lambda x: ImageOps.expand(x, (random.randint(0, 5), random.randint(0, 5)), colour()),
    "pad": lambda x: v1.functional.pad(
        x, random.choice([0, 3, [2], [1, 4]]), random.choice([0, 77, 300, -4, 8.5, None, (1, 2, 3)])
    ),
    "corner": lambda x: v1.functional.crop(
        x, random.uniform(-9, 9), random.randint(-9, 9), side() + 1, width=side()
    ),
    "mirror": lambda x: v1.functional.hflip(x),
    "transpose": lambda x: x.transpose(random.randrange(7)),
    "resize": lambda x: x.resize((side(), side()), random.choice([None, 0, 2, 3])),
    "affine": affine,
    "rotate": lambda x: x.rotate(
        random.choice([90, random.uniform(-180, 180)]),
        random.choice([0, 2, 3]),
        random.random() < 0.5,
    ),
    "point": lambda x: x.point(list(random.randbytes(768))),
    "solarize": lambda x: ImageOps.solarize(x, random.randrange(256)),
    "posterize": lambda x: ImageOps.invert(ImageOps.posterize(x, random.randint(1, 8))),
    "autocontrast": lambda x: ImageOps.autocontrast(x.point(lambda level: level // 3 + 40)),
    "equalize": lambda x: ImageOps.equalize(x),
    "brightness": lambda x: ImageEnhance.Brightness(x).enhance(factor()),
    "color": lambda x: ImageEnhance.Color(x).enhance(factor()),
    "contrast": lambda x: ImageEnhance.Contrast(x).enhance(factor()),
    "sharpness": lambda x: ImageEnhance.Sharpness(x).enhance(factor()),
    "hue": lambda x: random.choice([v1, v2]).ColorJitter(hue=0.5)(x),
    "gray": lambda x: random.choice([v1, v2]).Grayscale(3)(x),
    "channels": v2.RandomChannelPermutation(),
    "upright": lambda x: ImageOps.exif_transpose(x),
    "blur": lambda x: x.filter(
        ImageFilter.GaussianBlur(random.choice([0, 30, random.uniform(0, 3)]))
    ),
}


def as_tensor(image):
    return v1.PILToTensor()(ImageOps.expand(image, 1))


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_pillows_pixels(engine, name):
    stays_deferred(lambda x: as_tensor(OPERATIONS[name](x)), assorted(120), engine)


def chain(image):
    for _ in range(random.randint(0, 8)):
        image = OPERATIONS[random.choice(list(OPERATIONS))](image)
    return as_tensor(image)


@pytest.mark.parametrize("seed", range(3))
def test_random_chains_give_pillows_pixels(engine, seed):
    stays_deferred(chain, assorted(200), engine, seed=seed)


def test_random_chains_replay_to_pillows_pixels():
    assert arrives_alike(chain, assorted(200), "cpu").deferred_images == 0


def test_the_passes_of_a_resize_come_in_pillows_order(engine):
    def resize(image):
        width, change = random.randint(2, 30), random.randint(-8, 8)
        height = max(image.height - 2 * (image.width - width) + change, 2)
        return as_tensor(image.resize((width, height)))

    stays_deferred(
        resize, [jpeg(random.Random(k).choice([3, 25]), 295 + k % 12, 1) for k in range(99)], engine
    )


def test_the_hue_of_many_colours(engine):
    turn = lambda x: v1.PILToTensor()(v1.ColorJitter(hue=0.5)(x))  # noqa: E731
    stays_deferred(turn, [jpeg(500, 500, 1, "4:4:4", quality=100)] * 3, engine)


def draw_on(image):
    library("PIL.ImageDraw").Draw(image).line((0, 0, 30, 20), "red")
    return image


OTHERS = {
    "lanczos": (lambda x: x.resize((20, 20), Image.LANCZOS), "resize()"),
    "box": (lambda x: x.resize((20, 20), box=(1, 2, 30, 30)), "resize()"),
    "perspective": (v1.RandomPerspective(p=1), "transform()"),
    "median": (lambda x: x.filter(ImageFilter.MedianFilter), "filter()"),
    "cutoff": (lambda x: ImageOps.autocontrast(x, cutoff=5), "autocontrast()"),
    "reflect": (v1.Pad(3, padding_mode="reflect"), "read by pad()"),
    "drawing": (draw_on, "read by draw_on()"),
    "array": (lambda x: Image.fromarray(np.asarray(x)[::2]), "read by"),
    "one channel": (v1.Grayscale(), "rgb_to_grayscale()"),
    "thumbnail": (lambda x: x.thumbnail((20, 20)) or x, "resize()"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_goes_through_pillow_and_is_named(engine, name):
    other, words = OTHERS[name]
    transform = v1.Compose([v1.CenterCrop(33), other, v1.Resize((16, 16)), v1.ToTensor()])
    (route,) = arrives_alike(transform, assorted(4), engine).plain_routes
    assert words in route
    assert route.endswith("Images: 4.")


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.crop((9, 0, 3, 5)),
        lambda x: x.resize((0, 5)),
        lambda x: x.resize((5.5, 5)),
        lambda x: x.transpose(-1),
        lambda x: x.point([1, 2]),
        lambda x: ImageOps.expand(x, 1, "no colour"),
        lambda x: v1.functional.adjust_hue(x, 0.7),
        lambda x: v1.functional.pad(x, -99),
        lambda x: v1.functional.pad(x, 1, 0, "no mode"),
        lambda x: v1.functional.crop(x, 0, 0, -3, 5),
        lambda x: v1.Normalize(0, 1)(v1.PILToTensor()(x)),
        lambda x: v1.Normalize(0, 0)(v1.ToTensor()(x)),
    ],
)
def test_wrong_arguments_raise_the_plain_error_at_once(wrong):
    with pytest.raises((TypeError, ValueError)) as plain:
        wrong(by_pillow(jpeg()))
    with pytest.raises(plain.type) as deferred:
        defer(wrong)(open_image(jpeg()))
    assert str(deferred.value) == str(plain.value)


@pytest.mark.parametrize("head", [v1.RandomCrop(32, 4), v1.Resize(9), v1.RandomHorizontalFlip(1)])
def test_a_damaged_file_that_pillow_has_only_opened_raises_its_error(head):
    damaged = bytearray(jpeg(64, 64))
    table = damaged.index(b"\xff\xc4")
    damaged[table + 5 : table + 21] = b"\xff" * 16
    with pytest.raises(OSError, match="broken data stream"):
        defer(v1.Compose([head, v1.ToTensor()]))(Image.open(io.BytesIO(damaged)))


def test_asking_for_an_opened_files_size_does_not_decode_it():
    def drafted(image):
        _, height, width = v1.functional.get_dimensions(image)
        image.draft("RGB", (width // 4, height // 4))
        return image.size

    assert defer(drafted)(Image.open(io.BytesIO(jpeg(256, 256)))) == (64, 64)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_transparent_colour_is_treated_as_pillow_treats_it(name):
    def transform(image):
        image.info["transparency"] = 1, 2, 3
        changed = OPERATIONS[name](image)
        return changed.info, changed.convert("RGBA").tobytes()

    for file in jpeg(), saved(picture(20, 20), "PNG"):
        plain = seeded(0, lambda file=file: transform(by_pillow(file)))[0]
        assert seeded(0, lambda file=file: defer(transform)(open_image(file)))[0] == plain


def test_torchscript_compiles_transforms_while_a_deferring_one_runs():
    script = """
        from photos import *
        steps = v1.CenterCrop(4), v1.RandomHorizontalFlip(1), v1.Normalize(MEAN, STD)
        plain, pixels = torch.nn.Sequential(*steps), torch.rand(3, 9, 9)
        print(torch.equal(defer(torch.jit.script)(plain)(pixels), plain(pixels)))
    """
    assert run_script(script).stdout.strip() == "True"


def test_a_write_to_an_image_reaches_the_caller_and_no_earlier_result(engine):
    def transform(image):
        before = image.resize((30, 30))
        return v1.ToTensor()(before), v1.ToTensor()(draw_on(image))

    for ours, theirs in (
        (picture(40, 40), picture(40, 40)),
        (open_image(jpeg()), by_pillow(jpeg())),
    ):
        made = start_copy(defer(transform)(ours), engine).get()
        assert_same([x.cpu() for x in made], list(transform(theirs)))
        assert ours == theirs


def test_an_enhancer_is_the_real_one_and_follows_changes_to_its_images(engine):
    class Tinted(ImageEnhance.Color):
        def __init__(self, image):
            ImageEnhance.Color.__init__(self, image)
            self.degenerate = self.degenerate.point(lambda level: level // 2)

    def transform(image):
        image = Tinted(image).enhance(0.5)
        enhancer = ImageEnhance.Contrast(image)
        assert type(copy.deepcopy(enhancer)) is ImageEnhance.Contrast
        draw_on(image)
        return as_tensor(enhancer.enhance(0.3))

    assert arrives_alike(transform, assorted(2), engine).deferred_images == 2


def test_pillow_and_torchvision_are_as_before_once_the_transform_has_ended():
    def functions():
        return Image.Image.resize, ImageOps.expand, Image.blend, v1.functional.to_tensor

    before, inside = functions(), []
    with pytest.raises(ZeroDivisionError):
        defer(lambda: inside.extend(functions()) or 1 / 0)()
    assert functions() == before
    assert not set(inside) & set(before)


def test_an_operation_that_differs_from_the_installed_pillows_takes_the_plain_route():
    script = """
        from photos import *
        from PIL import ImageOps
        import mtc_loader._images.demand
        mtc_loader._images.demand.RENDERING_DEVICES.add("cpu")
        ImageOps.equalize = lambda image: image.load() and image.point(lambda level: level // 2)
        transform = v1.Compose([v1.RandomEqualize(1), v1.ToTensor()])
        print(arrives_alike(transform, assorted(2), "cpu").plain_routes)
    """
    assert "equalize() on images, because ours gives other pixels" in run_script(script).stdout


def test_a_function_of_torchvision_that_the_program_has_replaced_keeps_its_effect():
    script = """
        from photos import *
        import mtc_loader._images.demand
        mtc_loader._images.demand.RENDERING_DEVICES.add("cpu")
        v1.functional.hflip = v1.functional.vflip
        stays_deferred(v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor()]), assorted(2), "cpu")
    """
    assert run_script(script).returncode == 0


def test_an_image_that_needs_too_much_memory_is_left_to_pillow(engine):
    def grow(image):
        for size in range(8800, 8804):
            image = image.resize((size, size), Image.NEAREST)
        return v1.PILToTensor()(image.crop((4000, 4000, 4010, 4010)))

    stats = arrives_alike(grow, [jpeg()], engine, collate=torch.stack)
    assert stats.deferred_images == 0
