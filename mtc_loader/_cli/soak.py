"""Sends random batches through workers, with stalls, breaks and epochs, and checks every byte."""

import itertools
import os
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from .._compat.tensors import keep_gpu_busy
from .._prefetch import Prefetcher

_DTYPES = (torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128)
_MIB = 1024 * 1024
_SMALL_BYTES, _LARGE_BYTES, _MOST_TENSORS = 4096, 6 * _MIB, 12
# Pools grow to suit the largest batch. Batches below this index are that large, for the warm-up.
_LARGEST_BELOW = 100


class _RandomBatches(Dataset[Any]):
    """A batch follows from its index alone, so the trainer can make it again to compare."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._noise = torch.from_numpy(
            np.random.default_rng(seed).integers(256, size=2 * _LARGE_BYTES, dtype="u1")
        )

    def __len__(self) -> int:
        return 1 << 24

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index < _LARGEST_BELOW:
            largest = self._noise[index : index + _LARGE_BYTES + _MOST_TENSORS * _SMALL_BYTES]
            return {"index": index, "tensors": [largest]}
        draw = random.Random(self._seed << 24 | index)
        if draw.random() < 0.002:
            time.sleep(0.003)
        limits = [_SMALL_BYTES] * draw.randint(1, _MOST_TENSORS)
        if draw.random() < 0.03:
            limits[draw.randrange(len(limits))] = _LARGE_BYTES
        return {"index": index, "tensors": [self._tensor(draw, limit) for limit in limits]}

    def _tensor(self, draw: random.Random, most_bytes: int) -> torch.Tensor:
        dtype = draw.choice(_DTYPES)
        rows = draw.randrange(most_bytes) // (4 * dtype.itemsize)
        start = 16 * draw.randrange(_MIB // 4)
        tensor = self._noise[start : start + rows * 4 * dtype.itemsize].view(dtype).view(rows, 4)
        style = draw.random()
        return tensor.t() if style < 0.1 else tensor[::2, 1:] if style < 0.2 else tensor


def _as_is(batch: Any) -> Any:
    return batch


def _all_bytes(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = [tensor.clone(memory_format=torch.contiguous_format).view(-1) for tensor in tensors]
    return torch.cat([tensor.view(torch.uint8) for tensor in flat])


def _outline(tensors: list[torch.Tensor]) -> list[tuple[torch.dtype, torch.Size]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


def _usage(prefetchers: list[Prefetcher], device: torch.device) -> dict[str, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    stats = [prefetcher.stats() for prefetcher in prefetchers]
    return {
        "host MiB": pages * os.sysconf("SC_PAGE_SIZE") // _MIB,
        "pinned MiB": (stats[0].staging_bytes + sum(s.pinned_slot_bytes for s in stats)) // _MIB,
        "GPU MiB": torch.cuda.memory_reserved(device) // _MIB if device.type == "cuda" else 0,
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
    }


def soak(batches: int, device: torch.device, workers: int, seed: int) -> bool:
    """Prints the resources in use after every tenth of the run. True if every byte was right."""
    torch.set_num_threads(1)
    draw = random.Random(seed)
    dataset = _RandomBatches(seed)
    indexes: list[int] = []

    def loader(**options: Any) -> DataLoader[Any]:
        return DataLoader(dataset, None, sampler=indexes, collate_fn=_as_is, **options)

    prefetchers = [
        Prefetcher(loader(num_workers=workers), device, depth=3),
        Prefetcher(loader(num_workers=workers, persistent_workers=True), device, depth=1),
        Prefetcher(loader(num_workers=workers), device, independent_outputs=False),
        Prefetcher(loader(), device, background=True),
        Prefetcher(loader(), device),
    ]
    done = mismatches = reports = 0
    with tqdm(total=batches, unit="batch", disable=None) as progress:
        for epoch, prefetcher in enumerate(itertools.cycle(prefetchers)):
            if done == batches:
                break
            length = min(batches - done, draw.randint(1, max(1, min(4000, batches // 10))))
            extra = draw.choice((0, 50))  # With extra batches, the epoch ends in a break.
            indexes[:] = draw.sample(range(len(dataset)), length + extra)
            if epoch < 2 * len(prefetchers):
                length = min(length, _LARGEST_BELOW // 2)
                indexes[:] = range(length + extra)
            for batch, index in zip(prefetcher, indexes[:length], strict=False):
                if device.type == "cuda" and draw.random() < 0.02:
                    keep_gpu_busy(draw.randrange(2_000_000))
                # The read is queued and the batch dropped, so memory that is reused early shows.
                outline, seen = _outline(batch["tensors"]), _all_bytes(batch.pop("tensors"))
                expected = dataset[index]["tensors"]
                same = batch["index"] == index and outline == _outline(expected)
                if not same or not torch.equal(seen.cpu(), _all_bytes(expected)):
                    mismatches += 1
                    progress.write(f"MISMATCH in batch {index}")
                done += 1
                progress.update()
            if 10 * done // batches > reports:
                reports = 10 * done // batches
                usage = _usage(prefetchers, device).items()
                progress.write(f"{done:>9}: " + ", ".join(f"{v} {name}" for name, v in usage))
    print(f"{done} batches, {mismatches} mismatches")
    return mismatches == 0
