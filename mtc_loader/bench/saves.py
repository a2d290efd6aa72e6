"""What saving a checkpoint costs the training step."""

import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from time import perf_counter

import torch

from .. import save
from .._devices import CPU
from . import rivals, workloads
from .table import OURS, Table
from .timing import Bench, gpu_stall

# Starts a save into an empty folder, and returns a function that says whether it has ended.
Saver = Callable[[Path], Callable[[], bool]]
Step = Callable[[], object]
FIRST_WAIT, WAIT, WHOLE = "the step's first wait", "its later waits", "until the file is whole"
ALONE = "without a save"


def stalls(bench: Bench) -> Iterator[Table]:
    state = rivals.plain_to(bench.device)(workloads.checkpoint(0))
    savers, steps = _savers(state), _steps(bench)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About running in one process.
        first, *later = (
            {name: _time(saver, steps) for name, saver in savers.items()}
            for _ in range(bench.rounds + 1)
        )
    with tempfile.TemporaryDirectory() as folder:
        save(state, path := Path(folder, "state.pt")).get()
        rivals.require_equal(torch.load(path), state, CPU)
    table = Table("A save of 1.2 GB", "ms", limits=(ALONE,))
    table.rows[FIRST_WAIT] = {name: times[WAIT] for name, times in first.items()}
    for row in (WAIT, WHOLE, *steps):
        names = [name for name in savers if all(row in lap[name] for lap in later)]
        table.rows[row] = {x: statistics.median(lap[x][row] for lap in later) for x in names}
    for row, step in steps.items():
        table.rows[row][ALONE] = statistics.mean(_ms_of(step) for _ in range(50))
    yield table


def _savers(state: dict[str, torch.Tensor]) -> dict[str, Saver]:
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import async_save

    def in_the_background(folder: Path) -> Callable[[], bool]:
        future = async_save(state, checkpoint_id=folder, storage_writer=caching)
        assert isinstance(future, Future)
        return future.done

    def at_once(folder: Path) -> Callable[[], bool]:
        torch.save(state, folder / "state.pt")
        return lambda: True

    # It keeps its pinned copy of the state. Each save names its own folder.
    caching = FileSystemWriter(tempfile.gettempdir(), cache_staged_state_dict=True)
    return {
        # This comes first, since it would otherwise keep the pinned memory that we have freed.
        "async_save, cached staging": in_the_background,
        OURS: lambda folder: save(state, folder / "state.pt").ready,
        "torch.save, without a flush": at_once,
    }


def _steps(bench: Bench) -> dict[str, Step]:
    counter = torch.zeros(1, device=bench.device)

    def launches(count: int) -> None:
        for _ in range(count):
            counter.add_(1)

    count = int(10 * 1000 / min(_ms_of(lambda: launches(1000)) for _ in range(3)))
    return {
        "a step meanwhile, of one kernel": gpu_stall(10),
        "a step meanwhile, of many launches": lambda: launches(count),
    }


def _ms_of(step: Step) -> float:
    began = perf_counter()
    step()
    torch.cuda.current_stream().synchronize()
    return 1000 * (perf_counter() - began)


def _time(saver: Saver, steps: dict[str, Step]) -> dict[str, float]:
    """The wait ends when the step's stream could begin a kernel. Then the steps take turns."""
    with tempfile.TemporaryDirectory() as folder:
        torch.cuda.synchronize()
        began = perf_counter()
        has_ended = saver(Path(folder))
        torch.cuda.current_stream().synchronize()
        times = {WAIT: 1000 * (perf_counter() - began)}
        laps = []
        while not has_ended():
            laps.append({name: _ms_of(step) for name, step in steps.items()})
        times[WHOLE] = 1000 * (perf_counter() - began)
    return times | {name: statistics.mean(lap[name] for lap in laps) for name in steps if laps}
