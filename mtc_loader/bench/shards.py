"""`load_into` beside the other ways to get a folder of shards into a model."""

import contextlib
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from .. import load, load_into
from . import rivals, workloads
from .checkpoints import drop_from_cache
from .table import OURS, Table
from .timing import Bench

WIRE = "wire"
State = dict[str, torch.Tensor]
Way = Callable[[Path], Any]


def loads(bench: Bench) -> Iterator[Table]:
    """Each table is given as soon as it is measured, since the last one takes minutes."""
    if rivals.optional("safetensors.torch") is None:
        return
    for name, width, count in (("1.2 GB", 1024, 3), ("12 GB", 3232, 6)):
        saved = workloads.checkpoint(0, width, bench.device)
        cached = Table(f"{name} in {count} cached shards, into a model", "ms", limits=(WIRE,))
        with tempfile.TemporaryDirectory() as temporary:
            folder, model = Path(temporary), model_like(saved, bench.device)
            _save(saved, folder, count)
            if count == 3:
                # Before any peer, since a file that stays mapped cannot be dropped from the cache.
                cold = _cold(bench, partial(load_into, model), folder)
                yield Table("1.2 GB in three shards, page cache dropped", "ms", cold)
                load_into(model, folder)  # This brings the files back into the cache.
                first = _first_calls(bench, folder)
                yield Table("The first call in a process, 1.2 GB", "ms", first)
                halved = _ways(model_like(saved, bench.device).bfloat16(), folder, saved)
                cached.rows["into bfloat16"] = bench.race(halved, [folder], calls=1)
            ways = _ways(model, folder, saved) | {WIRE: _wire(saved, bench.device)}
            cached.rows["into float32"] = bench.race(ways, [folder], calls=1)
        yield cached


def _wire(state: State, device: torch.device) -> Way:
    """As many bytes from pinned memory, in sixteen copies."""
    size = sum(tensor.nbytes for tensor in state.values()) // 16
    host = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    remote = host.to(device)
    return lambda _: [remote.copy_(host, non_blocking=True) for _ in range(16)]


def model_like(state: State, device: torch.device) -> torch.nn.Module:
    model = torch.nn.Module()
    for key, value in state.items():
        *path, name = key.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, torch.nn.Module())
            module = getattr(module, step)
        setattr(module, name, torch.nn.Parameter(torch.zeros_like(value, device=device)))
    return model


def _save(state: State, folder: Path, count: int) -> None:
    homes = {key: f"{index * count // len(state)}.safetensors" for index, key in enumerate(state)}
    for shard in set(homes.values()):
        part = {key: state[key] for key in state if homes[key] == shard}
        rivals.optional("safetensors.torch").save_file(part, folder / shard)
        with (folder / shard).open("rb") as file:
            os.fsync(file.fileno())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def _files(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def _by_safetensors(target: State, device: torch.device, folder: Path) -> None:
    for file in _files(folder):
        for key, value in rivals.optional("safetensors.torch").load_file(file, str(device)).items():
            target[key].copy_(value)


def _by_instanttensor(target: State, device: torch.device, backend: Any, folder: Path) -> None:
    options = {"framework": "pt", "device": device, "copy": False, "backend": backend}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with rivals.optional("instanttensor").safe_open(_files(folder), **options) as file:
            for key, value in file.tensors():
                target[key].copy_(value)


def _by_fastsafetensors(target: State, device: torch.device, folder: Path) -> None:
    peer = rivals.optional("fastsafetensors")
    with peer.fastsafe_open(_files(folder), device=str(device), nogds=True) as file:
        for key in list(file.keys()):
            target[key].copy_(file.get_tensor(key))


def _ways(model: torch.nn.Module, folder: Path, saved: State) -> dict[str, Way]:
    """The loaders that are installed, work on this file system and give the right weights."""
    target = model.state_dict()
    device = next(iter(target.values())).device
    ways: dict[str, Way] = {OURS: partial(load_into, model)}
    ways["safetensors"] = partial(_by_safetensors, target, device)
    if peer := rivals.optional("instanttensor"):
        os.environ.setdefault("INSTANTTENSOR_CACHE_BUFFER", "1")
        for name in ("MMAP", "URING_BUFFERED"):  # Other back ends miss the page cache.
            way = partial(_by_instanttensor, target, device, getattr(peer.Backend, name))
            with contextlib.suppress(RuntimeError, ValueError):
                way(folder)
                ways[f"InstantTensor, {name}"] = way
    if rivals.optional("fastsafetensors"):
        ways["fastsafetensors"] = partial(_by_fastsafetensors, target, device)
    for name, run in ways.items():
        for tensor in target.values():
            tensor.zero_()
        run(folder)
        for key in saved:
            if not torch.equal(target[key], saved[key].to(target[key].dtype)):
                raise AssertionError(f"{name} has loaded {key} wrongly")
    return ways


def time_first_calls(function: str, folder: str, device: str) -> None:
    """Runs in a new process that has used the GPU, and prints the ms of each call."""
    gpu = torch.device(device)
    model = model_like(load(folder, "meta"), gpu)
    for _ in range(4):
        torch.cuda.synchronize(gpu)
        began = perf_counter()
        result = load_into(model, folder) if function == "load_into" else load(folder, gpu)
        torch.cuda.synchronize(gpu)
        print(1000 * (perf_counter() - began))
        del result


def _first_calls(bench: Bench, folder: Path) -> dict[str, dict[str, float]]:
    rows = {}
    program = f"import sys, {__name__} as shards; shards.time_first_calls(*sys.argv[1:])"
    for function in ("load_into", "load"):
        command = [sys.executable, "-c", program, function, str(folder), str(bench.device)]
        outputs = [subprocess.check_output(command) for _ in range(min(bench.rounds, 3))]
        runs = [list(map(float, output.split())) for output in outputs]
        later = statistics.median(ms for run in runs for ms in run[1:])
        rows[function] = {"first": statistics.median(run[0] for run in runs), "later": later}
    return rows


def _read_in_parallel(threads: int, chunk: int, flags: int, folder: Path) -> None:
    """Reads the files into memory that is used again and again: all that the disk can give."""
    descriptors = [os.open(file, os.O_RDONLY | flags) for file in _files(folder)]
    chunks = [(fd, at) for fd in descriptors for at in range(0, os.fstat(fd).st_size, chunk)]

    def read(first: int) -> None:
        with mmap.mmap(-1, chunk) as memory:
            for fd, offset in chunks[first::threads]:
                os.preadv(fd, [memory], offset)

    try:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(threads)))
    finally:
        for fd in descriptors:
            os.close(fd)


def _cold(bench: Bench, ours: Way, folder: Path) -> dict[str, dict[str, float]]:
    ways = {OURS: ours}
    ours(folder)
    for kind, flags in (("buffered", 0), ("O_DIRECT", os.O_DIRECT)):
        for threads, kib in ((4, 16_384), (12, 256), (64, 1024)):
            way = partial(_read_in_parallel, threads, kib << 10, flags)
            with contextlib.suppress(OSError):  # Not every file system has O_DIRECT.
                os.close(os.open(_files(folder)[0], os.O_RDONLY | flags))
                ways[f"limit: {kind}, {threads} threads of {kib} KiB"] = way
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(bench.rounds):
        for name, run in ways.items():
            for file in _files(folder):
                drop_from_cache(Path(file))
            began = perf_counter()
            run(folder)
            bench.synchronize()
            times[name].append(1000 * (perf_counter() - began))
    return {name: {"median": statistics.median(x), "best": min(x)} for name, x in times.items()}
