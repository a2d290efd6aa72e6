"""How long saving a checkpoint holds the training step up."""

import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from .. import start_copy
from .._devices import CPU
from . import rivals, workloads
from .table import OURS, Table
from .timing import Bench

# Starts a save into an empty folder, and returns its future if it goes on in the background.
Saver = Callable[[Path], Any]


def stalls(bench: Bench) -> Iterator[Table]:
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import async_save

    table = Table("The step's wait for a save of 1.2 GB", "ms")
    state = rivals.plain_to(bench.device)(workloads.checkpoint(0))
    with ThreadPoolExecutor(1) as writer, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About running in one process.

        def ours(folder: Path) -> Any:
            handle = start_copy(state, CPU)
            return writer.submit(lambda: torch.save(handle.get(), folder / "state.pt"))

        # It keeps its pinned copy of the state. Each save names its own folder.
        caching = FileSystemWriter(tempfile.gettempdir(), cache_staged_state_dict=True)
        savers: dict[str, Saver] = {
            OURS: ours,
            "torch.save": lambda folder: torch.save(state, folder / "state.pt"),
            "async_save": lambda folder: async_save(state, checkpoint_id=folder),
            "async_save, cached staging": lambda folder: async_save(
                state, checkpoint_id=folder, storage_writer=caching
            ),
        }
        laps = [
            {name: _stall(bench, save) for name, save in savers.items()}
            for _ in range(bench.rounds + 1)
        ]
        with tempfile.TemporaryDirectory() as folder:
            ours(Path(folder)).result()
            rivals.require_equal(torch.load(Path(folder, "state.pt")), state, CPU)
    table.rows["the first save"] = laps[0]
    table.rows["a later one"] = {
        name: statistics.median(lap[name] for lap in laps[1:]) for name in savers
    }
    yield table


def _stall(bench: Bench, save: Saver) -> float:
    """The ms until the step's stream could begin its next kernel."""
    with tempfile.TemporaryDirectory() as folder:
        bench.synchronize()
        began = perf_counter()
        future = save(Path(folder))
        torch.cuda.current_stream().synchronize()
        elapsed = perf_counter() - began
        if future is not None:
            future.result()
    return 1000 * elapsed
