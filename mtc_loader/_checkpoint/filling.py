"""Reads a file's tensors into tensors that exist.

Bytes that lie in the file as they will in memory go straight to their place. The others pass, in
pieces, through a few buffers on the target, from which `copy_` casts and arranges them.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._devices import cuda_is_usable
from .._extension import _C
from .._options import default_spec
from .outline import Stored
from .reading import Input, NamingErrors

_READS_AT_ONCE = 3
_BUFFER_BYTES = {"cuda": 64 << 20, "cpu": 16 << 20}
_ALIGNMENT = 512


class Footprint(NamedTuple):
    """Which bytes a tensor's elements are. Two tensors with the same one are the same weight."""

    #: The GPU's index, which is negative for the CPU.
    gpu: int
    begin: int
    end: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    @property
    def is_solid(self) -> bool:
        """Whether every byte of its range is one of its own."""
        size = 1
        for stride, count in sorted(zip(self.strides, self.shape, strict=True)):
            if count > 1 and stride != size:
                return False
            size *= count
        return True

    def lies_inside(self, other: "Footprint") -> bool:
        return self.gpu == other.gpu and other.begin <= self.begin and self.end <= other.end


def footprint_of(tensor: torch.Tensor) -> Footprint | None:
    """The tensor's footprint, or None unless it has elements that are plain bytes in memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return None
    if not (tensor.is_cuda or tensor.is_cpu) or not (extent := tensor.nbytes):
        return None
    shape, strides, begin = tensor.shape, tensor.stride(), tensor.data_ptr()
    if not tensor.is_contiguous():
        steps = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        extent = (steps + 1) * tensor.itemsize
    return Footprint(tensor.get_device(), begin, begin + extent, tensor.dtype, shape, strides)


def identity_of(tensor: torch.Tensor) -> Footprint | int:
    return footprint_of(tensor) or id(tensor)


def can_fill(target: torch.Tensor, place: Footprint | None, saved: torch.Tensor) -> bool:
    """Whether the engine can read `saved`, which an outline has found, into this target."""
    if place is None or place.shape != saved.shape or saved.is_conj() or saved.is_neg():
        return False
    storage = target.untyped_storage()
    is_whole = place.end <= storage.data_ptr() + storage.nbytes()
    if not is_whole or place.end - place.begin < target.nbytes:  # A freed or expanded target.
        return False
    return saved.is_contiguous() or saved.permute(_order_of(saved)).is_contiguous()


def _order_of(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def fill_or_copy(jobs: Iterable[tuple[torch.Tensor, torch.Tensor, Stored | None]]) -> None:
    """Does `target.copy_(saved)` for each job. No two targets may overlap."""
    pairs = []
    for target, saved, stored in jobs:
        if stored is not None and can_fill(target, footprint_of(target), saved):
            pairs.append((target, stored))
        else:
            target.detach().copy_(saved)
    fill(pairs)


def fill(pairs: Iterable[tuple[torch.Tensor, Stored]]) -> None:
    """Fills targets that pass `can_fill` and do not overlap, and waits for their values."""
    by_device: dict[torch.device, list[tuple[torch.Tensor, Stored]]] = {}
    for pair in sorted(pairs, key=lambda pair: (pair[1].source.name, pair[1].offset)):
        by_device.setdefault(pair[0].device, []).append(pair)
    for device, own in by_device.items():
        filler = _Filler(device, sum(stored.tensor.nbytes + _ALIGNMENT for _, stored in own))
        try:
            for target, stored in own:
                filler.add(target, stored)
            filler.finish()
        finally:
            filler.cancel()


@dataclass
class _Read:
    """One transfer from one file."""

    source: Input
    places: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    #: The pieces that pass through its buffer, as the arguments of `copy_`.
    pieces: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    buffer: torch.Tensor | None = None
    used: int = 0
    copy: Any = None


class _Filler:
    def __init__(self, device: torch.device, most_bytes: int) -> None:
        cuda_is_usable(device)
        self._device = device
        self._buffer_bytes = min(_BUFFER_BYTES[device.type], most_bytes)
        self._free_buffers: list[torch.Tensor] = []
        self._next: _Read | None = None
        self._started: deque[_Read] = deque()
        self._synchronize()  # Queued work may still use the targets.

    def add(self, target: torch.Tensor, stored: Stored) -> None:
        saved, source, offset = stored
        if not saved.is_contiguous():
            target = target.detach().permute(_order_of(saved))
        if target.dtype == saved.dtype and target.is_contiguous():
            self._read_of(source, 0).places.append((offset, target))
            return
        for piece in _pieces(target.detach(), self._buffer_bytes // saved.itemsize):
            count = piece.numel() * saved.itemsize
            read = self._read_of(source, count)
            if read.buffer is None:
                read.buffer = self._take_buffer()
            place = read.buffer[read.used : read.used + count]
            read.places.append((offset, place))
            read.pieces.append((piece, place.view(saved.dtype).view(piece.shape)))
            read.used += count + -count % _ALIGNMENT
            offset += count

    def finish(self) -> None:
        self._start()
        while self._started:
            self._finish_oldest()

    def cancel(self) -> None:
        """Nothing is written once this returns, even if a traceback keeps the reads."""
        for read in self._started:
            read.copy = None

    def _read_of(self, source: Input, buffer_bytes: int) -> _Read:
        read = self._next
        if (
            read is None
            or read.source is not source
            or read.used + buffer_bytes > self._buffer_bytes
        ):
            self._start()
            read = self._next = _Read(source)
        return read

    def _take_buffer(self) -> torch.Tensor:
        if self._free_buffers:
            return self._free_buffers.pop()
        buffer = torch.empty(self._buffer_bytes, dtype=torch.uint8, device=self._device)
        self._synchronize()  # The allocator hands out memory that queued work may still use.
        return buffer

    def _start(self) -> None:
        read, self._next = self._next, None
        if read is not None:
            self._started.append(read)
            spec = default_spec(self._device, False)
            with NamingErrors(read.source):
                read.copy = _C.fill_from_file(read.source.file.fileno(), read.places, spec)
                read.copy.peek()
        if len(self._started) == _READS_AT_ONCE:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        read = self._started[0]
        with NamingErrors(read.source):
            read.copy.get()
        self._started.popleft()
        if read.buffer is not None:
            for piece, values in read.pieces:
                piece.copy_(values)
            self._synchronize()
            self._free_buffers.append(read.buffer)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _pieces(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    """Views of at most so many elements, in row-major order."""
    if tensor.numel() <= most:
        yield tensor
    elif rows := most // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        yield from itertools.chain.from_iterable(_pieces(row, most) for row in tensor)
