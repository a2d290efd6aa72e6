"""Connects the queue in C++ to one iterator of a source, by the form that the read plan names."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _compat
from .._copy import last_steps
from .._devices import cuda_is_usable, prepare_to_pin
from .._extension import _C
from .._workers import PacketRequest, guard_packets
from .read_plan import BatchForm, ReadPlan
from .source import Source
from .tables import Table


def new_queue(
    source: Source,
    totals: _C.Totals,
    advance: Callable[[], None] | None = None,
    record_state: Callable[[int], None] | None = None,
) -> _C.BatchQueue:
    finish = last_steps(source.device, source.settings)
    transforms = source.settings["transform"] is not None
    return _C.BatchQueue(totals, finish, transforms, advance, record_state)


def attach(queue: _C.BatchQueue, source: Source, iterator: Iterator[Any], plan: ReadPlan) -> None:
    """Has the queue pull from this iterator."""
    device, settings, pins = source.device, source.settings, source.pins
    cuda_is_usable(device)  # This raises in a forked child that cannot use its GPU.
    classify = None if source.rules is None else source.rules.classify
    if settings["out"] is not None and settings["transform"] is None:
        settings = settings | {"independent_outputs": False}  # Only `out` reaches the caller.
    spec = _C.Spec(device, True, settings, pins, classify, source.unmatched_keys)
    # An upload takes every plain tensor through pinned memory of our own.
    stages_all = device.type == "cuda" and settings["use_pinned_staging"]
    skips_pinning = stages_all and pins and not settings["exclude"]
    pin = _compat.dataloader.take_over_pinning(iterator) if skips_pinning else None
    pulled = source.with_late_workers(iterator)
    asker: object = SimpleNamespace(images=source.images)
    if plan.form is BatchForm.TABLE:
        asker = table = Table(iterator)
        pulled = table.batches(iterator) if type(source.iterable) is DataLoader else iterator
    elif plan.form is BatchForm.PACKETS:
        asker = PacketRequest.of(source.loader, settings, source.images)
        guard_packets(iterator)
        if pins and device.type == "cpu":
            prepare_to_pin()
    queue.attach(
        pulled,
        spec,
        asker=asker,
        pin_objects=None
        if pin is None or plan.form is BatchForm.TABLE
        else partial(_pin_objects, pin),
        pin_slot=lambda packet: packet.channel.pin(packet.slot, spec),
        uses_cuda=torch.cuda.is_initialized,
        from_workers=plan.form in (BatchForm.WORKERS, BatchForm.PACKETS),
        # The loader's own pinning or collating would let the step write to the dataset at once.
        stages_at_once=pin is not None or plan.form is BatchForm.TABLE,
        uploads=plan.uploads,
        workers=source.loader.num_workers if plan.uploads else 0,
        in_order=bool(getattr(source.loader, "in_order", True)),
    )


def _pin_objects(pin: Callable[[Any], Any], node: Any) -> Any:
    """Pins the objects that may reach the user unmoved. The upload stages plain tensors."""
    cls = type(node)
    if isinstance(node, torch.Tensor) or cls is str:
        return node
    if cls is dict:
        return {key: _pin_objects(pin, value) for key, value in node.items()}
    if cls is list or cls is tuple:
        return cls(_pin_objects(pin, item) for item in node)
    return pin(node)
