"""Real models with random weights in each trainer, with and without us."""

import gc
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.queues import Queue
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from .. import Prefetcher
from . import rivals
from .copies import rotation
from .table import OURS, Table
from .timing import Bench
from .workers import Prepared

PLAIN = "without us"
# The warm-up uses up what the workers had ready, and lets us lock all of their memory.
_WARM_UP_STEPS, _WARM_UP_SECONDS = 12, 0.8
_SECONDS = 0.7


class _Done(Exception):
    """Ends a timed run, and carries the ms a step as its argument."""


class _Timed(nn.Module):
    """Gives a batch's loss, and ends the run once it has timed enough steps."""

    def __init__(self, model: nn.Module, loss_of: Callable[[Any, Any], torch.Tensor]) -> None:
        super().__init__()
        self.model, self._loss_of = model, loss_of
        self._steps, self._began, self._is_warm = 0, 0.0, False

    def forward(self, **batch: Any) -> dict[str, torch.Tensor]:
        elapsed = perf_counter() - self._began
        if self._is_warm and self._steps > 4 and elapsed > _SECONDS:
            torch.cuda.synchronize()
            raise _Done(1000 * (perf_counter() - self._began) / self._steps)
        if not self._is_warm and self._steps == 1:
            self._began = perf_counter()
        elif not self._is_warm and self._steps >= _WARM_UP_STEPS and elapsed > _WARM_UP_SECONDS:
            torch.cuda.synchronize()
            self._steps, self._began, self._is_warm = 0, perf_counter(), True
        self._steps += 1
        with torch.autocast("cuda", torch.bfloat16):
            return {"loss": self._loss_of(self.model, batch)}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)


def _gpt2() -> tuple[nn.Module, Callable[[Any, Any], torch.Tensor]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss_of(model: Any, batch: Any) -> Any:
        return model(
            batch["input_ids"],
            attention_mask=batch["attention_mask"].sign(),
            labels=batch["labels"],
        ).loss

    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=256, n_head=4, use_cache=False)), loss_of


def _resnet() -> tuple[nn.Module, Callable[[Any, Any], torch.Tensor]]:
    """A ResNet that learns the class of each scene's first object, from a crop of the image."""
    from torchvision.models import resnet18

    def loss_of(model: Any, batch: Any) -> torch.Tensor:
        crops = torch.stack([image[:, :640, :640] for image in batch["images"]]) / 255
        labels = torch.stack([scene["world"]["labels"][0] for scene in batch["targets"]])
        return functional.cross_entropy(model(crops), labels)

    return resnet18(num_classes=10), loss_of


def _only(items: list[Any]) -> Any:
    return items[0]


def _loop(model: Any, optimizer: Any, batches: Any, backward: Callable[[Any], Any]) -> None:
    for batch in batches:
        backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def _lightning(timed: _Timed, loader: Any, with_us: bool) -> None:
    from ..lightning import PrefetchCallback

    lightning = rivals.optional("lightning.pytorch")

    class Model(lightning.LightningModule):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.timed = timed

        def training_step(self, batch: Any) -> Any:
            return self.timed(**batch)

        def configure_optimizers(self) -> Any:
            return timed.optimizer()

    parts = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger")
    options = {"devices": [torch.cuda.current_device()], **dict.fromkeys(parts, False)}
    callbacks = [PrefetchCallback()] if with_us else []
    lightning.Trainer(max_epochs=1, callbacks=callbacks, **options).fit(Model(), loader)


def _fabric(timed: _Timed, loader: Any, with_us: bool) -> None:
    fabric = rivals.optional("lightning.fabric").Fabric(devices=[torch.cuda.current_device()])
    model, optimizer = fabric.setup(timed, timed.optimizer())
    batches = fabric.setup_dataloaders(loader)
    _loop(model, optimizer, Prefetcher(batches) if with_us else batches, fabric.backward)


def _accelerate(timed: _Timed, loader: Any, with_us: bool) -> None:
    accelerate = rivals.optional("accelerate")
    tuned = accelerate.DataLoaderConfiguration(non_blocking=True)
    accelerator = accelerate.Accelerator(dataloader_config=tuned)
    model, optimizer, batches = accelerator.prepare(timed, timed.optimizer(), loader)
    _loop(model, optimizer, Prefetcher(batches) if with_us else batches, accelerator.backward)


def _trainer(timed: _Timed, loader: Any, with_us: bool) -> None:
    from transformers import Trainer, TrainingArguments

    from ..transformers import enable_prefetch

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            dataloader_num_workers=loader.num_workers,
            accelerator_config={"non_blocking": True},
            remove_unused_columns=False,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(timed, arguments, _only, loader.dataset)
        (enable_prefetch(trainer) if with_us else trainer).train()


def _nodes(timed: _Timed, loader: Any, with_us: bool) -> None:
    from torchdata import nodes

    from ..torchdata import PrefetchNode

    source = nodes.IterableWrapper(loader)
    move = rivals.non_blocking(torch.device("cuda"))
    # Without workers, torchdata's own thread has something to overlap.
    plain = source if loader.num_workers else nodes.Prefetcher(source, 2)
    root = PrefetchNode(source) if with_us else nodes.Mapper(plain, move)
    _loop(timed, timed.optimizer(), nodes.Loader(root), torch.Tensor.backward)


#: Each trainer's function, with the module that it needs.
TRAINERS = {
    "Lightning": (_lightning, "lightning.pytorch"),
    "Fabric": (_fabric, "lightning.fabric"),
    "Accelerate": (_accelerate, "accelerate"),
    "Trainer": (_trainer, "accelerate"),
    "torchdata": (_nodes, "torchdata.nodes"),
}
_CASES = (
    ("tokens", 0, _gpt2, "transformers"),
    ("tokens", 4, _gpt2, "transformers"),
    ("detection", 4, _resnet, "torchvision"),
)


def races(bench: Bench) -> Iterator[Table]:
    for workload, workers, make, library in _CASES:
        if workload not in bench.workloads or not rivals.optional(library):
            continue
        table = Table(f"In each trainer: {workload}, {workers} workers", "ms a step")
        model, loss_of = make()
        dataset = Prepared(rotation(workload), 10_000)
        for name in TRAINERS:
            run, needed = TRAINERS[name]
            if not rivals.optional(needed) or (
                run is _trainer and not rivals.optional("transformers")
            ):
                continue
            times: dict[str, list[float]] = {OURS: [], PLAIN: []}
            for round_ in range(bench.rounds):
                for way in list(times)[:: -1 if round_ % 2 else 1]:
                    loader = DataLoader(
                        dataset, num_workers=workers, collate_fn=_only, pin_memory=True
                    )
                    times[way].append(
                        _pace(run, _Timed(model.cuda(), loss_of), loader, way == OURS)
                    )
                    end_abandoned_workers()
            table.rows[name] = {way: statistics.median(each) for way, each in times.items()}
        yield table


def end_abandoned_workers() -> None:
    """A trainer leaves its loader in a cycle, which must not be collected in a later run's time."""
    # If its queues are collected with it, PyTorch waits five seconds for each worker.
    queues = [each for each in gc.get_objects() if type(each) is Queue]
    gc.collect()
    queues.clear()


def _pace(run: Callable[[_Timed, Any, bool], None], *arguments: Any) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            run(*arguments)
        except _Done as done:
            return float(done.args[0])
        finally:
            logging.disable(logging.NOTSET)
    raise RuntimeError("the loader ended before its steps had been timed")
