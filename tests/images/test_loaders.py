"""Through any loader, deferred images give the plain loop's batches."""

import pytest
import torch
from photos import Photos, assorted, classic, jpeg, picture, saved, seeded, v1
from support import assert_same, by_to, library, stall
from torch.utils.data import DataLoader, default_collate

from mtc_loader import Pad, Prefetcher, packed_collate

FILES = assorted(12)


def loader(deferred, workers, files=FILES, transform=None, cls=DataLoader, **options):
    torch.manual_seed(0)  # torchdata's sampler draws as it is made.
    photos = Photos(files, transform or classic(), deferred)
    return cls(photos, 4, shuffle=True, num_workers=workers, **options)


def epochs(batches, count=2):
    return seeded(0, lambda: [batch for _ in range(count) for batch in batches])


def assert_alike(ours, plain, device):
    (batches, draws), (expected, expected_draws) = epochs(ours), epochs(plain)
    assert draws == expected_draws
    assert_same(batches, by_to(expected, device))


def own_collate(samples):
    images, labels = default_collate(samples)
    return {"images": images, "labels": labels}


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (0, {"pin_memory": True, "collate_fn": own_collate}),
        (2, {}),
        (2, {"persistent_workers": True, "pin_memory": True}),
        (1, {"collate_fn": own_collate}),
        (1, {"multiprocessing_context": "spawn", "persistent_workers": True}),
    ],
)
def test_a_prefetcher_makes_the_loaders_images(engine, workers, options):
    batches = Prefetcher(loader(True, workers, **options), engine)
    assert_alike(batches, loader(False, workers, **options), engine)
    stats = batches.stats()
    assert (stats.deferred_images, stats.decoded_images, stats.plain_routes) == (24, 24, ())
    assert "made 24 images" in str(stats)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_too(engine, workers):
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    batches = Prefetcher(loader(True, workers, cls=cls), engine)
    assert_alike(batches, loader(False, workers, cls=cls), engine)
    assert batches.stats().deferred_images == 24


@pytest.mark.parametrize("views", [True, False])
def test_reading_ahead_on_a_thread(engine, views):
    fixed = v1.Compose([v1.CenterCrop(20), v1.ToTensor()])
    source = loader(True, 0, transform=fixed)
    batches = Prefetcher(source, engine, background=True, independent_outputs=not views)
    assert_alike(batches, loader(False, 0, transform=fixed), engine)
    assert batches.stats().deferred_images == 24


@pytest.mark.parametrize("workers", [0, 1])
def test_dtype_transform_and_out(engine, workers):
    out = [torch.zeros(4, 3, 24, 24, device=engine), torch.zeros(4, device=engine)]
    options = {"dtype": torch.bfloat16, "transform": lambda x: [x[0] * 2, x[1]], "out": out}

    def run(deferred):
        batches = Prefetcher(loader(deferred, workers), engine, **options)
        return seeded(0, lambda: [x.clone() for x, _ in batches])[
            0
        ], batches.stats().deferred_images

    assert_same(run(True), (run(False)[0], 12))


@pytest.mark.parametrize("collate", [default_collate, own_collate])
def test_a_worker_stacks_samples_of_mixed_dtypes_as_it_does_plainly(engine, collate):
    def transform(image):
        return classic()(image).to(torch.half if image.width % 2 else torch.float)

    ours, plain = (loader(x, 1, transform=transform, collate_fn=collate) for x in (True, False))
    assert_alike(Prefetcher(ours, engine), plain, engine)


def kinds_of(samples):
    return [type(image) is torch.Tensor for image, _ in samples]


@pytest.mark.parametrize("workers", [0, 1])
def test_any_other_loop_gets_real_samples(device, workers):
    def source():
        return loader(True, workers, collate_fn=kinds_of)

    def hidden():
        yield from source()

    packed = loader(True, workers, collate_fn=packed_collate(kinds_of))
    for batches in (source(), packed, Prefetcher(hidden(), device), Prefetcher(source(), "cpu")):
        assert list(batches) == [[True] * 4] * 3
    assert_alike(loader(True, workers), loader(False, workers), "cpu")


def padded(samples):
    return Pad([image for image, _ in samples], side="left"), kinds_of(samples)


def test_workers_that_a_prefetcher_has_started_serve_a_bare_loop(engine):
    def run(deferred):
        source = loader(
            deferred, 1, transform=v1.ToTensor(), persistent_workers=True, collate_fn=padded
        )
        batches = Prefetcher(source, engine)
        return seeded(0, lambda: [list(batches), list(source), list(source)])[0]

    ours, plain = run(True), run(False)
    assert_same([vars(x) for x, _ in ours[0]], [vars(x) for x, _ in plain[0]])
    assert_same([x.tensors for x, _ in ours[1]], [x.tensors for x, _ in plain[1]])
    assert [ours[n][0][1] for n in range(3)] == [[False] * 4, [False] * 4, [True] * 4]


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_counts_why_images_were_not_deferred(engine, workers):
    good = jpeg(160, 120)
    damaged = good[: len(good) // 2] + good[len(good) // 2 + 900 :]
    files = [*FILES[:5], *[saved(picture(30, 30), progressive=True)] * 2, damaged]
    whole = v1.Compose([v1.Resize((20, 20)), v1.ToTensor()])
    batches = Prefetcher(loader(True, workers, files, whole), engine)
    assert_alike(batches, loader(False, workers, files, whole), engine)
    stats = batches.stats()
    assert (stats.deferred_images, stats.decoded_images) == (14, 10)
    assert stats.plain_routes[0] == "Pillow decoded files that are progressive. Images: 4."
    assert "files are damaged" in stats.plain_routes[1]


@pytest.mark.gpu
def test_a_batch_is_made_beside_a_busy_step_and_outlasts_it():
    plain, _ = epochs(loader(False, 2))
    torch.manual_seed(0)
    batches, sums = Prefetcher(loader(True, 2), "cuda"), []
    for _ in range(2):
        for images, _ in batches:
            stall(milliseconds=30)
            sums.append(images.clone())
    assert_same(sums, [x.cuda() for x, _ in plain])


@pytest.mark.gpu
def test_the_launches_do_not_grow_with_the_batch():
    def launches(count):
        photos = Photos([jpeg()] * count, v1.Compose([v1.Resize(20), v1.ToTensor()]), True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            list(
                Prefetcher(
                    DataLoader(photos, count, collate_fn=lambda all: [x for x, _ in all]), "cuda"
                )
            )
            torch.cuda.synchronize()
        return sum("mtc" in event.name and "(" in event.name for event in profile.events())

    assert 0 < launches(200) == launches(2)
