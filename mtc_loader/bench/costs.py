"""What the library costs beyond one copy on an idle GPU: latency under load, CPU and memory."""

import ctypes
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import torch

from .. import Prefetcher
from .._extension import _C
from . import rivals, workloads
from .copies import rotation
from .table import OURS, Table
from .timing import Bench, gpu_stall

MIB = 1024 * 1024


def resident_mib(field: str = "VmRSS") -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def latency(bench: Bench) -> Iterator[Table]:
    batches = rotation("meta")
    table = Table("Time that the caller waits for meta", "ms")
    movers = rivals.movers(bench.device)
    stall = gpu_stall(50)

    def behind_kernels(move: rivals.Mover) -> float:
        times = []
        for _ in range(bench.rounds + 1):
            stall()
            began = perf_counter()
            result = move(batches[0])
            times.append(perf_counter() - began)
            bench.synchronize()
            del result
        return 1000 * statistics.median(times)

    views = rivals.ours(bench.device, independent_outputs=False)
    waiting = {name: move for name, move in movers.items() if "non_blocking" not in name}
    table.rows["get() behind 50 ms of kernels"] = {
        name: behind_kernels(move) for name, move in waiting.items()
    }
    table.rows["the same, with views"] = {OURS: behind_kernels(views)}

    times = []
    prefetched = iter(Prefetcher(itertools.cycle(batches), bench.device, depth=2))
    for _ in range(20 * bench.rounds):
        time.sleep(0.003)
        began = perf_counter()
        batch = next(prefetched)
        times.append(perf_counter() - began)
        del batch
    del prefetched
    plain = bench.race({".to()": movers[".to()"]}, batches)
    table.rows["next() on a ready batch"] = {OURS: 1000 * statistics.median(times), **plain}
    yield table


def scaling(bench: Bench) -> Iterator[Table]:
    table = Table("Growth with the number of tensors", "per tensor")
    move = rivals.ours(bench.device)
    for samples in (16, 160, 1600):
        batches = [workloads.meta(seed, samples) for seed in range(2)]
        count = len(rivals.tensors_in(batches[0]))
        _trim_heap()
        host_before, gpu_before = resident_mib(), torch.cuda.memory_allocated()
        # As many tensors in all, which makes the host's figure larger than its noise.
        kept = [move(batches[0]) for _ in range(4 * 1600 // samples)]
        row = {
            "host bytes": (resident_mib() - host_before) * MIB / count / len(kept),
            "GPU bytes": (torch.cuda.memory_allocated() - gpu_before) / count / len(kept),
        }
        del kept
        microseconds = 1000 * bench.race({OURS: move}, batches)[OURS] / count
        table.rows[f"{count} tensors"] = {"us": microseconds, **row}
    yield table


def _trim_heap() -> None:
    """Gives freed memory back to the system, so that the next growth shows."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def resources(bench: Bench) -> Iterator[Table]:
    table = Table("Resources", "as named")
    batches = rotation("meta")
    prefetched = iter(Prefetcher(itertools.cycle(batches), bench.device, depth=2))
    next(prefetched)
    time.sleep(0.5)
    cpu, wall = time.process_time(), perf_counter()
    for _ in range(40):
        time.sleep(0.05)
        next(prefetched)
    share = (time.process_time() - cpu) / (perf_counter() - wall)
    del prefetched
    table.rows["% of a core at 20 meta batches a second"] = {"value": 100 * share}

    images = workloads.images(0)
    move = rivals.ours(bench.device)
    move(images)
    table.rows["pinned staging MiB after images"] = {"value": _C.staging_bytes() / MIB}
    move(torch.ones(4096 * MIB, dtype=torch.uint8))
    table.rows["pinned staging MiB after a 4 GiB tensor"] = {"value": _C.staging_bytes() / MIB}

    before = torch.cuda.memory_allocated()
    prefetched = iter(Prefetcher(itertools.repeat(images), bench.device, depth=3))
    next(prefetched)
    time.sleep(0.5)
    held = (torch.cuda.memory_allocated() - before) / sum(tensor.nbytes for tensor in images)
    table.rows["batches of GPU memory in flight at depth=3"] = {"value": held}
    del prefetched
    yield table
