"""Reads ranges of a checkpoint into tensors."""

import io
import math
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import torch

from .._devices import cuda_is_usable
from .._extension import _C
from .._options import default_spec

# Where an array starts in the file, its dtype and its shape.
Array = tuple[int, torch.dtype, Sequence[int]]


class Damaged(Exception):
    """What is wrong with the file. `load` adds its name."""


@dataclass(frozen=True)
class Input:
    file: IO[bytes]
    name: str
    start: int
    size: int
    #: Whether the engine may read through the file's descriptor.
    direct: bool

    @staticmethod
    def of(file: IO[bytes], name: str, direct: bool) -> "Input":
        if not file.seekable():
            file, direct = io.BytesIO(file.read()), False
        direct = direct and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        start = file.tell()
        return Input(file, name, start, file.seek(0, os.SEEK_END) - start, direct)

    def read(self, offset: int, count: int) -> bytes:
        if offset < 0 or offset + count > self.size:
            raise Damaged(f"it is truncated: it has {self.size} bytes and needs {offset + count}")
        if self.direct:
            return os.pread(self.file.fileno(), count, offset)
        self.file.seek(self.start + offset)
        return self.file.read(count)

    def rewound(self) -> IO[bytes]:
        self.file.seek(self.start)
        return self.file

    def suits_engine(self, device: torch.device) -> bool:
        return self.direct and device.type in ("cpu", "cuda")


def byte_count(array: Array) -> int:
    _, dtype, shape = array
    return math.prod(shape) * dtype.itemsize


def require_inside_and_apart(source: Input, ranges: list[tuple[int, int, str]]) -> None:
    """Holds the memory that a file can claim to its own size. A range is (start, bytes, name)."""
    end = 0
    for start, count, name in sorted(ranges):
        if start + count > source.size:
            raise Damaged(f"it is truncated, or its sizes lie: {name} ends past its last byte")
        if count > 0 and start < end:
            raise Damaged(f"its offsets lie: {name} overlaps another entry")
        end = max(end, start + count)


def start_reading(source: Input, arrays: list[Array], device: torch.device) -> _C.Copy:
    cuda_is_usable(device)
    return _C.copy_file(source.file.fileno(), arrays, default_spec(device, False))
