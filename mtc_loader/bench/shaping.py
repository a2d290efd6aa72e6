"""`Pad`, `dtype=`, `out=` and `transform=`, beside the ways to do the same without them."""

import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from .. import Pad, Prefetcher, start_copy
from .._compat.tensors import copy_each
from . import jobs, rivals, whole_jobs, workloads
from .copies import rotation
from .table import OURS, Table
from .timing import Bench

Movers = dict[str, rivals.Mover]


def _ragged(count: int, least: int, most: int, make: Callable[[int], Any]) -> list[list[Any]]:
    draw = random.Random(0)
    return [[make(draw.randint(least, most)) for _ in range(count)] for _ in range(4)]


def _race(bench: Bench, movers: Movers, batches: list[Any]) -> dict[str, float]:
    """Checks each mover's result against the last mover's, and then times them all."""
    for batch in batches:
        *results, expected = (
            rivals.map_tensors(torch.clone, move(batch)) for move in movers.values()
        )
        for result in results:
            rivals.require_equal(result, expected, bench.device)
    return bench.race(movers, batches)


def _padding(bench: Bench) -> Table:
    device = bench.device
    move = rivals.ours(device)
    movers: Movers = {
        OURS: lambda items: move(Pad(items)).values,
        "pad_sequence + start_copy": lambda items: move(pad_sequence(items, True)),
        "pad_sequence + pin + copy": lambda items: (
            pad_sequence(items, True).pin_memory().to(device, non_blocking=True)
        ),
    }
    cases = {
        "64 spectrograms": _ragged(64, 200, 1600, lambda size: torch.rand(size, 80)),
        "256 token sequences": _ragged(256, 16, 512, lambda size: torch.randint(30_000, (size,))),
        "96 box lists": _ragged(96, 10, 70, lambda size: torch.rand(size, 4)),
    }
    return Table("Padding", "ms", {name: _race(bench, movers, x) for name, x in cases.items()})


def _casts(bench: Bench) -> Table:
    def movers(dtype: torch.dtype) -> Movers:
        def cast(leaf: torch.Tensor) -> torch.Tensor:
            return leaf.to(dtype) if leaf.is_floating_point() else leaf

        move = rivals.ours(bench.device)
        return {
            OURS: rivals.ours(bench.device, dtype=dtype),
            "start_copy + casts": lambda batch: rivals.map_tensors(cast, move(batch)),
        }

    doubles = rivals.map_tensors(lambda leaf: leaf.double().numpy(), rotation("meta"))
    rows = {
        "meta as float64 arrays, to float32": _race(bench, movers(torch.float32), doubles),
        "images to bfloat16": _race(bench, movers(torch.bfloat16), rotation("images")),
    }
    return Table("Casts", "ms", rows)


def _fixed_addresses(bench: Bench) -> Table:
    leaves = rivals.tensors_in(workloads.meta(0))[:200]
    batches = [[leaf.roll(shift, 0) for leaf in leaves] for shift in range(4)]
    ours, theirs = ([torch.empty_like(x, device=bench.device) for x in leaves] for _ in range(2))
    move = rivals.ours(bench.device)
    movers: Movers = {
        OURS: lambda batch: start_copy(batch, bench.device, out=ours).get(),
        "start_copy + _foreach_copy_": lambda batch: copy_each(theirs, move(batch)),
        "_foreach_copy_": lambda batch: copy_each(theirs, batch),
    }
    return Table("Into fixed tensors", "ms", {"200 small leaves": _race(bench, movers, batches)})


def _normalising(bench: Bench, timm: Any) -> Table:
    from torchvision.models import resnet50

    def normalise(batch: Any) -> Any:
        return batch[0].float().sub_(theirs.mean).div_(theirs.std), batch[1]

    def loader() -> DataLoader[Any]:
        return DataLoader(photos, 128, **jobs.WORKERS)

    def loss_of(batch: Any) -> torch.Tensor:
        pixels = batch[0].contiguous(memory_format=torch.channels_last)
        return functional.cross_entropy(model(pixels), batch[1])

    photos = jobs.Repeated(jobs.photos(), 128 * 48)
    model = resnet50().to(memory_format=torch.channels_last)
    step = jobs.trainer(model, loss_of)
    theirs = timm.PrefetchLoader(loader(), device=bench.device)
    with Prefetcher(loader(), bench.device, transform=normalise) as ours:
        rivals.require_equal(next(iter(ours)), next(iter(theirs)), bench.device)
        ways = {OURS: ours, "timm's PrefetchLoader": theirs}
        laps = [
            {name: whole_jobs.epoch(bench, each, step, len(each)) for name, each in ways.items()}
            for _ in range(bench.rounds + 1)
        ]
    row = {name: statistics.median(lap[name] for lap in laps[1:]) for name in ways}
    return Table("uint8 images, normalised on the GPU", "ms a step", {"ResNet-50": row})


def shapes(bench: Bench) -> Iterator[Table]:
    yield _padding(bench)
    yield _casts(bench)
    yield _fixed_addresses(bench)
    if timm := rivals.optional("timm.data.loader"):
        yield _normalising(bench, timm)
