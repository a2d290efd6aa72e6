"""Which parts of a whole tensor one rank's DTensor holds. No rank talks to another."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ... import _compat

_MODULE = "torch.distributed.tensor"


def is_sharded(tensor: object) -> bool:
    cls = _compat.loaded(_MODULE, "DTensor")
    return cls is not None and isinstance(tensor, cls)


def local_of(tensor: Any) -> torch.Tensor:
    """The tensor's memory on this rank."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def is_partial(tensor: Any) -> bool:
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def parts_of(tensor: Any) -> Iterator[tuple[torch.Tensor, tuple[slice, ...]]]:
    """Views that cover the tensor's memory on this rank, each with its index in the whole."""
    if not is_sharded(tensor):
        yield tensor, ()
        return
    local, layout = local_of(tensor), (tensor.device_mesh, tuple(tensor.placements))
    if local.numel() == 0:
        return
    runs = [_runs_of(*layout, dim, size) for dim, size in enumerate(tensor.shape)]
    if tuple(each[-1][0].stop if each else 0 for each in runs) != local.shape:
        raise RuntimeError(f"a shard of {tuple(local.shape)} does not fit {tensor.placements}")
    for choice in itertools.product(*runs):
        yield local[tuple(own for own, _ in choice)], tuple(whole for _, whole in choice)


@functools.lru_cache(maxsize=256)
def _runs_of(mesh: Any, placements: Any, dim: int, size: int) -> list[tuple[slice, slice]]:
    """The places in this rank's shard, and in the whole, of each run of neighbours along `dim`.

    PyTorch shards the numbers of the places, so any kind of placement means what it means there.
    """
    splits = [getattr(placement, "dim", None) == dim for placement in placements]
    if not any(splits):
        return [(slice(0, size), slice(0, size))]
    whole = _compat.loaded(_MODULE, "Replicate")()
    along = [x if is_along else whole for x, is_along in zip(placements, splits, strict=True)]
    numbers = torch.arange(size, device="cpu").view(*[1] * dim, size)
    shard = _compat.loaded(_MODULE, "distribute_tensor")(numbers, mesh, along, src_data_rank=None)
    places = shard.to_local().flatten().cpu()
    starts = [0, *(places.diff().ne(1).nonzero().flatten() + 1).tolist(), len(places)]
    return [
        (slice(begin, end), slice(int(places[begin]), int(places[begin]) + end - begin))
        for begin, end in itertools.pairwise(starts)
        if end > begin
    ]
