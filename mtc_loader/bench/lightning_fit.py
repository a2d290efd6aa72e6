"""A Lightning fit with a 20 ms step, with and without the callback."""

import logging
import statistics
import warnings
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch

from . import rivals
from .table import OURS, Table
from .timing import Bench, gpu_stall
from .workers import loader_of

_WARM_UP = 12
_STEPS = 24


def fits(bench: Bench) -> Iterator[Table]:
    lightning = rivals.optional("lightning.pytorch") or rivals.optional("pytorch_lightning")
    if lightning is None:
        return
    from ..lightning import PrefetchCallback

    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    table = Table("Lightning fit with a 20 ms step", "ms a step")
    for name, workers in (("detection", 4), ("detection", 0), ("tokens", 4)):
        loader = loader_of(name, workers, gpu=True, length=_WARM_UP + _STEPS)
        ours, plain = [], []
        for _ in range(bench.rounds):
            ours.append(_fit(bench, lightning, loader, [PrefetchCallback()]))
            plain.append(_fit(bench, lightning, loader, []))
        table.rows[f"{name}, {workers} workers"] = {
            OURS: statistics.median(ours),
            "without the callback": statistics.median(plain),
        }
    yield table


def _fit(bench: Bench, lightning: Any, loader: Any, callbacks: list[Any]) -> float:
    stall = gpu_stall(20)
    ends: list[float] = []

    class Model(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, _batch: Any) -> torch.Tensor:
            stall()
            return self.weight.sum()

        def on_train_batch_end(self, *_: Any) -> None:
            bench.synchronize()
            ends.append(perf_counter())

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lightning.Trainer(
            accelerator="gpu",
            devices=[bench.device.index],
            max_epochs=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Model(), loader)
    return 1000 * (ends[-1] - ends[_WARM_UP - 1]) / (len(ends) - _WARM_UP)
