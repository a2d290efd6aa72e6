"""Times rivals in turns, so that a noisy host slows them all alike."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from .._compat.tensors import keep_gpu_busy

_TURN_SECONDS = 0.04


@dataclass(frozen=True)
class Bench:
    device: torch.device
    rounds: int
    #: The batch workloads to run.
    workloads: Sequence[str]
    #: The whole jobs to run.
    jobs: Sequence[str] = ()
    #: The batch sizes to run each job with, in place of its own.
    sizes: Sequence[int] = ()
    #: The folder of JPEG files. Without one, the suites make their own.
    photos: Path | None = None

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def race(
        self, rivals: Mapping[str, Callable[[Any], Any]], inputs: Iterable[Any], calls: int = 4
    ) -> dict[str, float]:
        """Median ms from the call until the device is idle. Freeing the result is not counted.

        A list of inputs is rotated. An iterator gives one for every call.
        """
        source = inputs if isinstance(inputs, Iterator) else itertools.cycle(inputs)
        samples: dict[str, list[float]] = {name: [] for name in rivals}
        for round_ in range(self.rounds + 1):
            for name, run in rivals.items():
                turn = self._turn(run, source, calls)
                samples[name] += turn if round_ > 0 else []
        return {name: 1000 * statistics.median(times) for name, times in samples.items()}

    def _turn(self, run: Callable[[Any], Any], inputs: Iterator[Any], calls: int) -> list[float]:
        times: list[float] = []
        end = perf_counter() + _TURN_SECONDS
        while len(times) < calls or perf_counter() < end:
            data = next(inputs)
            self.synchronize()
            began = perf_counter()
            result = run(data)
            self.synchronize()
            times.append(perf_counter() - began)
            del result
        return times

    def pace(
        self, batches: Iterable[Any], step: Callable[[Any], Any], warm_up: int, seconds: float
    ) -> float:
        """Mean ms a batch of a loop, after `warm_up` batches and for about `seconds`."""
        began, count = 0.0, 0
        for index, batch in enumerate(batches, start=1):
            step(batch)
            if index == warm_up:
                self.synchronize()
                began = perf_counter()
            count = index - warm_up
            if count >= warm_up and perf_counter() - began >= seconds:
                break
        self.synchronize()
        return 1000 * (perf_counter() - began) / count


def gpu_stall(milliseconds: float) -> Callable[[], None]:
    """A function that queues a kernel of that length."""
    probe = 20_000_000
    keep_gpu_busy(probe)
    torch.cuda.synchronize()
    began = perf_counter()
    keep_gpu_busy(probe)
    torch.cuda.synchronize()
    cycles = int(probe * milliseconds / (1000 * (perf_counter() - began)))
    return lambda: keep_gpu_busy(cycles)
