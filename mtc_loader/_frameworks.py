"""Keeps a prefetcher right beside Accelerate, Fabric and Lightning, without importing any."""

import sys
import warnings
from collections.abc import Generator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


class Wrapping(NamedTuple):
    """The attributes in which a framework's loader keeps its inner loader and its device."""

    inner: str
    device: str


_WRAPPINGS = {
    "DataLoaderAdapter": Wrapping("base_dataloader", "device"),
    "_FabricDataLoader": Wrapping("_dataloader", "_device"),
}
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def wrapping_of(source: object) -> Wrapping | None:
    for cls in type(source).__mro__:
        package = cls.__module__.partition(".")[0]
        if (
            package in ("accelerate", "lightning", "lightning_fabric")
            and cls.__name__ in _WRAPPINGS
        ):
            return _WRAPPINGS[cls.__name__]
    return None


def iterate_around(loader: Any, wrapping: Wrapping, inner: Any) -> Generator[Any, None, None]:
    """Iterates a framework's loader with `inner` in place of its own inner loader.

    Such a loader tells the training loop where in the epoch it is, so it must not be read ahead.
    """
    attributes = vars(loader)
    # With no device it does not walk the batch a second time.
    ours = {wrapping.inner: inner, wrapping.device: None}
    ours = {name: value for name, value in ours.items() if name in attributes}
    batches = iter(loader)
    while True:
        theirs = {name: attributes[name] for name in ours}
        attributes.update(ours)
        try:
            batch = next(batches)
        except StopIteration:
            return
        finally:
            attributes.update(theirs)
        yield batch
        del batch


def is_lightnings_probe(caller: FrameType) -> bool:
    """Lightning calls iter() on what is not a DataLoader, only to see that it can.

    Passed on, that call would start workers and draw a seed, and so change the epoch's order.
    """
    return caller.f_code.co_name == "_check_dataloader_iterable" and _is_lightning(caller)


def check_sharding(source: object, caller: FrameType) -> None:
    """Frameworks shard DataLoaders alone, and would let every rank read all of a prefetcher."""
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return
    samplers = (source.sampler, getattr(source.batch_sampler, "sampler", None))
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        return
    if _lightning_would_shard(source, caller):
        raise RuntimeError(
            "Lightning cannot add its distributed sampler to a DataLoader inside a Prefetcher, so "
            "every rank would read the whole dataset. Pass the DataLoader itself, and add "
            "mtc_loader.lightning.PrefetchCallback() to the Trainer's callbacks."
        )
    state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    if getattr(state, "_shared_state", {}).get("num_processes", 1) > 1:
        warnings.warn(
            "This Prefetcher's DataLoader is not sharded, and accelerator.prepare() cannot see "
            "into a Prefetcher. Use Prefetcher(accelerator.prepare(loader)).",
            stacklevel=3,
        )


def _is_lightning(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_LIGHTNING)


def _lightning_would_shard(loader: DataLoader[Any], frame: FrameType | None) -> bool:
    while frame is not None and _is_lightning(frame):
        if (trainer := frame.f_locals.get("trainer")) is not None:
            return bool(trainer._data_connector._requires_distributed_sampler(loader))
        frame = frame.f_back
    return False
