"""Our decoder gives Pillow's pixels, and any other file gives what Pillow gives."""

import io
import pickle
import random

import pytest
import torch
from photos import (
    SAMPLINGS,
    Image,
    arrives_alike,
    by_pillow,
    jpeg,
    picture,
    saved,
    stays_deferred,
    v1,
)
from support import library

from mtc_loader import defer, open_image, start_copy

PIXELS = v1.PILToTensor()


def random_file(rng, sampling):
    size = [rng.choice([rng.randint(1, 20), rng.randint(1, 150)]) for _ in range(2)]
    restarts = {"restart_marker_blocks": rng.choice([0, 0, 1, 2, 7, 50])}
    quality = rng.choice([1, 5, 30, 75, 95, 100])
    optimize = quality < 90 and rng.random() < 0.5
    return jpeg(*size, rng.randrange(99), sampling, quality=quality, optimize=optimize, **restarts)


def with_a_border(image):
    """Its side of 1 would otherwise take the plain route."""
    return PIXELS(image.crop((0, 0, image.width + 1, image.height + 1)))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_size_quality_and_restart_interval_gives_pillows_pixels(engine, sampling):
    rng = random.Random(sampling)
    files = [jpeg(1, 1, sampling=sampling), *(random_file(rng, sampling) for _ in range(150))]
    stays_deferred(with_a_border, files, engine)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("restarts", [0, 3])
def test_a_crop_has_the_pixels_that_it_has_in_the_whole_image(engine, sampling, restarts):
    def crop(image):
        left, top = random.randrange(60), random.randrange(60)
        right, bottom = random.randint(left + 2, 70), random.randint(top + 2, 67)
        return PIXELS(image.crop((left, top, right, bottom)))

    stays_deferred(crop, [jpeg(70, 67, 1, sampling, restart_marker_blocks=restarts)] * 200, engine)


def test_large_files_whose_codes_are_slow_to_fall_into_step(engine):
    files = [jpeg(640, 480, 1, "4:4:4", quality=100), saved(Image.new("RGB", (1500, 1100), "teal"))]
    files += [jpeg(700, 500, 2, restart_marker_blocks=n, quality=98) for n in (1, 500)]
    stays_deferred(PIXELS, files, engine)


def odd_files():
    image, good = picture(160, 120), jpeg(160, 120)
    exif = Image.Exif()
    exif[274] = 6
    return {
        "progressive": (saved(image, progressive=True), "are progressive"),
        "cmyk": (saved(image.convert("CMYK")), "are CMYK"),
        "rgb": (saved(image, keep_rgb=True), "stored as RGB"),
        "png": (saved(image, "PNG"), "no JPEG files"),
        "palette": (saved(image.convert("P"), "GIF"), "no JPEG files"),
        "wrong restart": (
            jpeg(restart_marker_blocks=2).replace(b"\xff\xd1", b"\xff\xd5"),
            "damaged",
        ),
        "mpo": (saved(image, "MPO", save_all=True, append_images=[image]), None),
        "turned": (saved(image, exif=exif, comment="seen", dpi=(9, 9)), None),
        "bytes after the end": (good + b"abc", None),
        "wide steps": (saved(image, qtables=[[300] * 64] * 2), None),
    }


@pytest.mark.parametrize("kind", odd_files())
def test_an_odd_file_gives_pillows_image_and_the_rest_stays_deferred(engine, kind):
    file, reason = odd_files()[kind]
    assert open_image(file) == by_pillow(file) == open_image(file)
    stats = arrives_alike(v1.Compose([v1.Resize(20), v1.ToTensor()]), [file], engine)
    assert (stats.deferred_images, stats.decoded_images) == (1, reason is None)
    assert [reason in route for route in stats.plain_routes] == ([True] if reason else [])


def damaged(rng):
    data = bytearray(random_file(rng, rng.choice(SAMPLINGS)))
    start = rng.choice([2, data.index(b"\xff\xda") + 10])
    for _ in range(rng.choice([1, 1, 3])):
        place = rng.randrange(min(start, len(data) - 1), len(data))
        data[place : place + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(
            rng.choice([0, 1, 1, 1, 5])
        )
    return bytes(data)


def outcome(opener, file):
    try:
        return opener(file).size
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_gives_pillows_image_or_its_error(engine, seed, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    rng = random.Random(seed)
    files = [damaged(rng) for _ in range(300)]
    outcomes = [outcome(by_pillow, file) for file in files]
    assert [outcome(open_image, file) for file in files] == outcomes
    readable = [file for file, size in zip(files, outcomes, strict=True) if type(size) is tuple]
    stats = arrives_alike(with_a_border, readable, engine)
    assert stats.decoded_images > 30
    assert any("in the training process" in route for route in stats.plain_routes)


def test_a_file_that_is_cut_short_fails_inside_open_image_and_is_named(tmp_path, monkeypatch):
    path, empty = tmp_path / "half.jpg", tmp_path / "empty.jpg"
    path.write_bytes(jpeg(200, 200)[:3000])
    empty.touch()
    with pytest.raises(OSError, match=r"truncated.*half\.jpg"):
        open_image(path)
    with pytest.raises(Image.UnidentifiedImageError, match=r"empty\.jpg"):
        open_image(str(empty))
    monkeypatch.setattr(library("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", True)
    assert open_image(path) == by_pillow(path)


def test_a_path_bytes_and_a_file_are_read_at_once(tmp_path):
    path, data = tmp_path / "photo.png", jpeg()
    path.write_bytes(data)
    with path.open("rb") as file:
        file.read(9)
        images = [open_image(x) for x in (path, str(path), file, io.BytesIO(data), bytearray(data))]
    with path.open() as text, pytest.raises((TypeError, UnicodeDecodeError)):
        open_image(text)
    path.unlink()
    assert images == [by_pillow(data)] * 5
    with pytest.raises(TypeError, match="a path, bytes or a binary file"):
        open_image(3)


def test_a_copy_of_an_undecoded_image_is_an_ordinary_image():
    restored = pickle.loads(pickle.dumps(open_image(jpeg())))
    assert type(restored) is Image.Image
    assert restored == by_pillow(jpeg())


def test_pillows_limit_on_pixels_holds(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError):
        open_image(jpeg())


@pytest.mark.gpu
def test_the_scratch_memory_is_bounded_whatever_the_batch():
    file, shrink = jpeg(2000, 1500, sampling="4:4:4"), v1.Compose([v1.Resize(9), PIXELS])
    batch = torch.stack([defer(shrink)(open_image(file)) for _ in range(100)])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    made = start_copy(batch, "cuda").get()
    assert torch.cuda.max_memory_allocated() - before < 2**30
    assert torch.equal(made.cpu(), shrink(by_pillow(file)).expand_as(made))
