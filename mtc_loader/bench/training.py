"""Whole training steps, fed through a prefetcher, by `.to()`, and from data already on the GPU."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import Prefetcher
from . import rivals, workloads
from .copies import rotation
from .table import OURS, RESIDENT, Table
from .timing import Bench, gpu_stall

Step = Callable[[Any], Any]


def steps(bench: Bench) -> Iterator[Table]:
    table = Table("Training steps", "ms a step", limits=(RESIDENT,))
    detection = rotation("detection")
    scratch = torch.ones(256, device=bench.device)

    def kernel(milliseconds: float) -> Step:
        stall = gpu_stall(milliseconds)

        def step(_: Any) -> None:
            stall()
            bench.synchronize()

        return step

    def small_kernels(_: Any) -> None:
        for _ in range(3000):
            scratch.mul_(1.0)

    table.rows["20 ms kernel and a sync, detection"] = _feed(bench, kernel(20), detection)
    table.rows["2 ms kernel and a sync, meta"] = _feed(bench, kernel(2), rotation("meta"))
    table.rows["3,000 small kernels, detection"] = _feed(bench, small_kernels, detection)
    if vision := rivals.optional("torchvision"):
        table.rows["ResNet-50, images"] = _feed(bench, _resnet(bench, vision), rotation("images"))
        batches = [_for_detector(workloads.detection(seed)) for seed in range(2)]
        table.rows["RetinaNet, detection"] = _feed(bench, _detector(bench, vision), batches)
    yield table


def _feed(bench: Bench, step: Step, batches: list[Any]) -> dict[str, float]:
    move = rivals.plain_to(bench.device)
    resident = move(batches)
    feeds: dict[str, Callable[[], Any]] = {
        OURS: lambda: Prefetcher(itertools.cycle(batches), bench.device, depth=2),
        "on demand": lambda: Prefetcher(itertools.cycle(batches), bench.device),
        ".to()": lambda: map(move, itertools.cycle(batches)),
        RESIDENT: lambda: itertools.cycle(resident),
    }
    times: dict[str, list[float]] = {name: [] for name in feeds}
    for _ in range(bench.rounds):
        for name, feed in feeds.items():
            times[name].append(bench.pace(feed(), step, warm_up=len(batches), seconds=0.3))
    return {name: statistics.median(values) for name, values in times.items()}


def _trainer(model: torch.nn.Module, loss_of: Callable[[Any], torch.Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(batch: Any) -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _resnet(bench: Bench, vision: Any) -> Step:
    model = vision.models.resnet50().to(bench.device, memory_format=torch.channels_last)
    loss = torch.nn.functional.cross_entropy
    return _trainer(model, lambda batch: loss(model(batch[0]), batch[1]))


def _for_detector(batch: dict[str, Any]) -> dict[str, Any]:
    for scene in batch["targets"]:
        boxes = scene["cameras"][0]["boxes"].mul_(300)
        boxes[:, 2:] += boxes[:, :2] + 8
    return batch


def _detector(bench: Bench, vision: Any) -> Step:
    build = vision.models.detection.retinanet_resnet50_fpn
    model = build(weights_backbone=None, num_classes=10, min_size=400, max_size=666)
    model.to(bench.device)

    def loss_of(batch: Any) -> torch.Tensor:
        targets = [scene["cameras"][0] for scene in batch["targets"]]
        losses = model([image / 255 for image in batch["images"]], targets)
        return torch.stack(list(losses.values())).sum()

    return _trainer(model, loss_of)
