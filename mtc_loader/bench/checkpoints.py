"""`load` beside the other ways to get a checkpoint to the GPU."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from .. import load
from . import rivals, workloads
from .costs import resident_mib
from .table import OURS, Table
from .timing import Bench


def loads(bench: Bench) -> Iterator[Table]:
    device = bench.device
    table = Table(f"Loading a checkpoint to {device}", "ms")
    memory = Table("Host memory while loading the checkpoint", "MiB")
    state = workloads.checkpoint(0)
    readers: dict[str, rivals.Mover] = {
        OURS: lambda path: load(path, device),
        "torch.load": lambda path: torch.load(path, map_location=device),
    }
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.pt"), Path(folder, "large.pt")
        torch.save(torch.rand(100, 100, 100), small)
        torch.save(state, large)
        table.rows["one 100x100x100 tensor"] = bench.race(readers, [small])
        rivals.require_equal(load(large, device), state, device)
        memory.rows["peak growth"] = {"load": _peak_growth(readers[OURS], large)}
        peers = _peers(device, state, large.with_suffix(".safetensors"))
        table.rows["1.2 GB, in the page cache"] = bench.race(readers | peers, [large], calls=2)
        if safe := peers.get("safetensors"):
            both = {OURS: readers[OURS], "safetensors": safe}
            path = large.with_suffix(".safetensors")
            table.rows["the same as .safetensors"] = bench.race(both, [path], calls=2)
        table.rows["1.2 GB, page cache dropped"] = {
            name: _cold(bench, read, large) for name, read in readers.items()
        }
    yield table
    yield memory


def _peers(device: torch.device, state: Any, twin: Path) -> dict[str, rivals.Mover]:
    peers: dict[str, rivals.Mover] = {}
    if safetensors := rivals.optional("safetensors.torch"):
        safetensors.save_file(state, twin)
        peers["safetensors"] = lambda _: safetensors.load_file(twin, str(device))
    if copier := rivals.optional("accvlab.multi_tensor_copier"):
        peers["mmap + accvlab"] = lambda path: copier.start_copy(
            torch.load(path, mmap=True), device
        ).get()
    return peers


def _peak_growth(read: rivals.Mover, path: Path) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_mib()
    read(path)
    return max(0, resident_mib("VmHWM") - before)


def drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _cold(bench: Bench, read: rivals.Mover, path: Path) -> float:
    drop_from_cache(path)
    began = perf_counter()
    result = read(path)
    bench.synchronize()
    elapsed = perf_counter() - began
    del result
    return 1000 * elapsed
