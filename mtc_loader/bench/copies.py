"""`start_copy(...).get()` beside its rivals."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from .._devices import CPU
from . import rivals, workloads
from .table import OURS, VIEWS, Table
from .timing import Bench


def rotation(name: str) -> list[Any]:
    return [getattr(workloads, name)(seed) for seed in range(4)]


def _checked_race(
    bench: Bench, movers: dict[str, rivals.Mover], batches: list[Any], target: torch.device
) -> dict[str, float]:
    for name, move in movers.items():
        for batch in [] if name == "wire" else batches if name == OURS else batches[:1]:
            result = move(batch)
            bench.synchronize()
            rivals.require_equal(result, batch, target)
    return bench.race(movers, batches)


def uploads(bench: Bench) -> Iterator[Table]:
    device = bench.device
    table = Table(
        f"CPU to {device}, {torch.get_num_threads()} torch threads", "ms", {}, (VIEWS, "wire")
    )
    loops = Table("The same in a loop, with the freeing of each result", "ms", {}, table.limits)
    for name in bench.workloads:
        batches = rotation(name)
        movers = rivals.movers(device) | rivals.through_tensordict(device, batches[0])
        movers[VIEWS] = rivals.ours(device, independent_outputs=False)
        if device.type == "cuda":
            movers["wire"] = rivals.wire(batches[0], device, upward=True)
        table.rows[name] = _checked_race(bench, movers, batches, device)
        loops.rows[name] = {way: _in_a_loop(bench, move, batches) for way, move in movers.items()}
    yield from (table, loops)


def _in_a_loop(bench: Bench, move: rivals.Mover, batches: list[Any]) -> float:
    results = map(move, itertools.cycle(batches))
    return bench.pace(results, lambda _: bench.synchronize(), warm_up=4, seconds=0.1)


def downloads(bench: Bench) -> Iterator[Table]:
    table = Table("GPU to CPU", "ms", limits=(VIEWS, "wire"))
    for name in ("meta", "images"):
        batches = rivals.plain_to(bench.device)(rotation(name))
        movers = rivals.movers(CPU) | {"wire": rivals.wire(batches[0], bench.device, upward=False)}
        movers[VIEWS] = rivals.ours(CPU, independent_outputs=False)
        table.rows[name] = _checked_race(bench, movers, batches, CPU)
    yield table


def _never_repeating(group: int) -> Iterator[Any]:
    for first in itertools.count(step=group):
        yield from [workloads.changing(seed) for seed in range(first, first + group)]


def structures(bench: Bench) -> Iterator[Table]:
    device = bench.device
    table = Table("Other structures", "ms")
    movers = rivals.movers(device)
    rivals.require_equal(movers[OURS](workloads.changing(0)), workloads.changing(0), device)
    # Making a batch takes milliseconds and empties the CPU's caches of every rival's code.
    for label, group in (("made 64 at a time", 64), ("made just before the call", 1)):
        row = bench.race(movers, _never_repeating(group), calls=16)
        table.rows[f"never the same twice, {label}"] = row
    # The peers leave a dataclass on the CPU.
    movers_of_dataclasses = rivals.movers(device, peers=False)
    table.rows["meta as dataclasses"] = _checked_race(
        bench, movers_of_dataclasses, rotation("meta_dataclass"), device
    )
    table.rows["1 tensor, 100,000 strings"] = _checked_race(
        bench, movers, rotation("strings"), device
    )
    yield table


def records(bench: Bench) -> Iterator[Table]:
    move = rivals.ours(bench.device)
    batches = {
        kind: [workloads.meta_as(kind, seed) for seed in range(4)] for kind in workloads.RECORDS
    }
    for rotating in batches.values():
        rivals.require_equal(move(rotating[0]), rotating[0], bench.device)

    def mover(rotating: list[Any]) -> rivals.Mover:
        return lambda seed: move(rotating[seed])

    row = bench.race({kind: mover(each) for kind, each in batches.items()}, range(4))
    yield Table("Other containers in place of dicts", "ms", {"meta": row})


def options(bench: Bench) -> Iterator[Table]:
    changes = {
        "use_pinned_staging": False,
        "pack_cpu_tensors": False,
        "use_background_thread": False,
        "independent_outputs": False,
    }
    movers = {"defaults": rivals.ours(bench.device)}
    for option, value in changes.items():
        movers[f"{option}={value}"] = rivals.ours(bench.device, **{option: value})
    table = Table("What each option contributes", "ms")
    for name in ("meta", "tokens", "detection", "images"):
        table.rows[name] = _checked_race(bench, movers, rotation(name), bench.device)
    yield table
