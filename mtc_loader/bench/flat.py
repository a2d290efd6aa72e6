"""A strong way through workers without us: one buffer for a batch, cut up again on the GPU."""

import math
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._compat.tensors import shared_bytes
from . import rivals

_ALIGNMENT = 8
# The buffer, and a pickle of its outline. Pinning would walk an outline that is not in bytes.
Flat = tuple[torch.Tensor, bytes]


def flatten(batch: Any) -> Flat:
    """A `collate_fn`. In the outline, a slice of dtype and shape stands for each tensor."""
    groups: dict[torch.dtype, list[torch.Tensor]] = {}

    def note(tensor: torch.Tensor) -> slice:
        groups.setdefault(tensor.dtype, []).append(tensor.view(-1))
        return slice(tensor.dtype, tuple(tensor.shape))

    outline = rivals.map_tensors(note, batch)
    counts = {dtype: [part.numel() for part in parts] for dtype, parts in groups.items()}
    buffer = shared_bytes(sum(_room(*group) for group in counts.items()))
    for dtype, part in _parts(buffer, counts).items():
        torch.cat(groups[dtype], out=part)
    return buffer, pickle.dumps((outline, counts))


def _room(dtype: torch.dtype, counts: list[int]) -> int:
    return math.ceil(sum(counts) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT


def _parts(buffer: torch.Tensor, counts: dict[torch.dtype, list[int]]) -> dict[torch.dtype, Any]:
    rooms = buffer.split([_room(*group) for group in counts.items()])
    pairs = zip(rooms, counts.items(), strict=True)
    return {dtype: room.view(dtype)[: sum(sizes)] for room, (dtype, sizes) in pairs}


def unflatten(flat: Flat) -> Any:
    outline, counts = pickle.loads(flat[1])
    parts = _parts(flat[0], counts)
    pieces = {dtype: iter(parts[dtype].split(sizes)) for dtype, sizes in counts.items()}

    def build(node: Any) -> Any:
        if type(node) is slice:
            return next(pieces[node.start]).view(node.stop)
        if type(node) is dict:
            return {key: build(value) for key, value in node.items()}
        return type(node)(map(build, node)) if type(node) in (list, tuple) else node

    return build(outline)


def by_hand(loader: Iterable[Flat], device: torch.device) -> Iterator[Any]:
    for buffer, outline in loader:
        yield unflatten((buffer.to(device, non_blocking=True), outline))


def by_spdl(loader: Iterable[Flat]) -> Iterator[Any]:
    """SPDL's thread pins each buffer, and uploads it on a stream of its own."""
    builder = rivals.optional("spdl.pipeline").PipelineBuilder().add_source(loader)
    builder.pipe(rivals.optional("spdl.io").transfer_tensor_h2d).add_sink(2)
    pipeline = builder.build(num_threads=2)
    with pipeline.auto_stop():
        yield from map(unflatten, pipeline.get_iterator())
