"""Whole epochs over JPEG files, with deferred images and without."""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .. import Prefetcher, defer, open_image, start_copy
from . import recipes, rivals
from .jobs import Step, trainer
from .recipes import Transform
from .table import OURS, RESIDENT, Table
from .timing import Bench

BATCH, FEW_WORKERS, MANY_WORKERS = 256, 4, 14
EPOCHS_TITLE = f"Whole epochs, with {FEW_WORKERS} workers unless a column says otherwise"
PLAIN, PLAIN_WITH_MANY = "plain", f"plain, {MANY_WORKERS} workers"


@dataclass
class Samples(Dataset[Any]):
    """It goes round its sources. A sample's label is the CPU time that its worker has used."""

    sources: Sequence[Any]
    open: Callable[[Any], Any]
    transform: Transform

    def __getitem__(self, index: int) -> Any:
        image = self.open(self.sources[index % len(self.sources)])
        return self.transform(image), time.process_time()


@dataclass
class Epoch:
    """A sampler whose length can be changed, so that a short epoch can start the workers."""

    batches: int

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.batches * BATCH))


@dataclass
class Way:
    samples: Samples
    #: Gives the batches of the loader on the GPU.
    wrap: Callable[[Any], Iterable[Any]]
    workers: int = FEW_WORKERS
    collate: Callable[[Any], Any] | None = None


def epochs(bench: Bench) -> Iterator[Table]:
    with _files(bench) as files:
        classic, timms = (_ways(bench, files, x()) for x in (recipes.classic, recipes.timms))
        tiles = list(np.random.default_rng(0).integers(0, 256, (999, 32, 32, 3), np.uint8))
        resnets = {depth: _resnet(depth) for depth in (50, 18)}
        rows: dict[str, tuple[dict[str, Way], Step | None, int]] = {
            "classic": (classic | _other_ways(bench, files), None, 48),
            "classic, ResNet-50": (_only(classic, OURS, PLAIN_WITH_MANY), resnets[50], 48),
            "classic, ResNet-18": (_only(classic, OURS, PLAIN_WITH_MANY), resnets[18], 48),
            "timm": (_only(timms, OURS, PLAIN), None, 24),
            "timm, ResNet-50": (_only(timms, OURS), resnets[50], 48),
            "two views": (_only(_ways(bench, files, recipes.TwoViews()), OURS, PLAIN), None, 16),
            "CIFAR": (_only(_ways(bench, tiles, recipes.cifar()), OURS, PLAIN), None, 192),
        }
        table = Table(EPOCHS_TITLE, f"ms a batch of {BATCH}", limits=(RESIDENT,))
        cpu = Table("A worker's CPU time", "ms an image")
        for row, (ways, step, batches) in rows.items():
            results = {name: _time(bench, way, step, batches) for name, way in ways.items()}
            table.rows[row] = {name: each[0] for name, each in results.items()}
            if step is None:
                cpu.rows[row] = {name: results[name][1] for name in (OURS, PLAIN) if name in ways}
            else:
                table.rows[row][RESIDENT] = _time_resident(bench, step, batches)
        yield from (table, cpu)


def kernels(bench: Bench) -> Iterator[Table]:
    """The GPU's time for a batch, from the files' bytes to normalised floats."""
    table = Table(f"A batch of {BATCH} files, with nothing else on the GPU", "ms")
    transforms: dict[str, Transform] = {
        "classic": recipes.classic(),
        "timm": recipes.timms(),
        "two views": recipes.TwoViews(),
    }
    with _files(bench) as files:
        for row, transform in transforms.items():
            paths = itertools.cycle(files)
            groups = [list(itertools.islice(paths, BATCH)) for _ in range(4)]
            batches = [_checked_batch(bench, transform, x, checks=x is groups[0]) for x in groups]
            whole = bench.race({OURS: rivals.ours(bench.device)}, batches)[OURS]
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                for batch in batches:
                    start_copy(batch, bench.device).get()
            times = {
                name: sum(x.device_time_total for x in trace.key_averages() if word in x.key) / 4000
                for name, word in _KERNELS.items()
            }
            table.rows[row] = times | {"start_copy and get(), with the upload": whole}
    yield table


_KERNELS = {
    "Huffman codes": "decode_scans",
    "inverse DCT": "transform_blocks",
    "the rest": "make_pixels",
    "all kernels": "mtc::",
}


def _checked_batch(bench: Bench, transform: Transform, files: list[Path], checks: bool) -> Any:
    def batch(opener: Callable[[Any], Any], function: Transform) -> Any:
        recipes.seed(0)
        return torch.utils.data.default_collate([function(opener(x)) for x in files])

    deferred = batch(open_image, defer(transform))
    if checks:
        made = start_copy(deferred, bench.device).get()
        rivals.require_equal(made, batch(_by_pillow, transform), bench.device)
    return deferred


@contextlib.contextmanager
def _files(bench: Bench) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as folder:
        yield recipes.files_in(bench.photos) if bench.photos else recipes.make_files(Path(folder))


def _by_pillow(source: Any) -> Any:
    from PIL import Image

    is_array = isinstance(source, np.ndarray)
    return Image.fromarray(source) if is_array else Image.open(source).convert("RGB")


def _ways(bench: Bench, sources: Sequence[Any], transform: Transform) -> dict[str, Way]:
    opener = _by_pillow if isinstance(sources[0], np.ndarray) else open_image
    plain = Samples(sources, _by_pillow, transform)
    by_hand = partial(map, rivals.non_blocking(bench.device))
    return {
        OURS: Way(
            Samples(sources, opener, defer(transform)), lambda x: Prefetcher(x, bench.device)
        ),
        PLAIN: Way(plain, by_hand),
        PLAIN_WITH_MANY: Way(plain, by_hand, MANY_WORKERS),
    }


def _other_ways(bench: Bench, files: list[Path]) -> dict[str, Way]:
    from torchvision.io import read_file

    def as_bytes(loader: Any) -> Iterator[Any]:
        return ((recipes.normalised(x.to(bench.device, non_blocking=True)), y) for x, y in loader)

    def decoding(loader: Any) -> Iterator[Any]:
        for data, sizes, labels in loader:
            yield recipes.decoded_by_torchvision(list(data.split(sizes)), bench.device), labels

    samples = Samples(files, _by_pillow, recipes.classic(as_bytes=True))
    return {
        f"uint8, {MANY_WORKERS} workers": Way(samples, as_bytes, MANY_WORKERS),
        "torchvision's GPU decoder": Way(Samples(files, str, read_file), decoding, collate=_joined),
    }


def _joined(samples: list[Any]) -> Any:
    """One tensor for all files is the quickest way out of a worker."""
    files, labels = zip(*samples, strict=True)
    return torch.cat(files), [len(x) for x in files], torch.tensor(labels)


def _only(ways: dict[str, Way], *names: str) -> dict[str, Way]:
    return {name: ways[name] for name in names}


def _time(bench: Bench, way: Way, step: Step | None, batches: int) -> tuple[float, float]:
    """The ms a batch of an epoch, from `iter()` until the GPU is idle, and a worker's ms an image.

    The workers are persistent, and an epoch of one batch for each has started them.
    """
    epoch = Epoch(way.workers)
    options: dict[str, Any] = {"pin_memory": True, "persistent_workers": True}
    loader = DataLoader(
        way.samples,
        BATCH,
        sampler=epoch,
        num_workers=way.workers,
        collate_fn=way.collate,
        **options,
    )
    wrapped, times = way.wrap(loader), []
    is_ours = isinstance(wrapped, Prefetcher)
    for lap in range(1 + bench.rounds):
        began, clocks = time.perf_counter(), []
        for images, labels in wrapped if is_ours or lap == 0 else way.wrap(loader):
            clocks.append(labels)
            if step is not None:
                step(images)
        bench.synchronize()
        times.append(1000 * (time.perf_counter() - began) / epoch.batches)
        epoch.batches = batches
    first_workers = clocks[:: way.workers]
    used = float(first_workers[-1][0] - first_workers[0][0]) / (BATCH * (len(first_workers) - 1))
    return statistics.median(times[1:]), 1000 * used


def _time_resident(bench: Bench, step: Step, batches: int) -> float:
    images = torch.randn(BATCH, 3, recipes.SIDE, recipes.SIDE, device=bench.device)
    return bench.pace(itertools.repeat(images, batches), step, 4, seconds=1)


def _resnet(depth: int) -> Step:
    from torchvision.models import get_model

    def loss_of(images: torch.Tensor) -> torch.Tensor:
        pixels = images.to(torch.bfloat16, memory_format=torch.channels_last)
        return torch.nn.functional.cross_entropy(model(pixels), labels)

    model = get_model(f"resnet{depth}").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (BATCH,), device="cuda")
    return trainer(model, loss_of)
