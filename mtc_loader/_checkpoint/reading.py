"""Reads ranges of a checkpoint into tensors."""

import io
import math
import os
import pickle
import shutil
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

import torch

from .._devices import cuda_is_usable
from .._extension import _C
from .._options import default_spec

# Where an array starts in the file, its dtype and its shape.
Array = tuple[int, torch.dtype, Sequence[int]]
# A function that starts reading a file, and returns a function that waits for the content.
Start = Callable[[], Callable[[], Any]]

T = TypeVar("T")

_HEAD_BYTES = 2048
_LARGE_FILE = 1 << 24


class _Default(int):
    def __repr__(self) -> str:
        return "True"


#: True, unless the environment tells `torch.load` otherwise. It overrules no explicit argument.
AS_TORCH_DOES: Any = _Default(True)


class Damaged(Exception):
    """What is wrong with the file. `NamingErrors` adds its name."""


class _Remainder(io.RawIOBase):
    """A file object from its position on, whose reads are never short. It needs no other methods
    than `torch.load` does."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._start = file, file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._file.seek(offset + self._start * (whence == os.SEEK_SET), whence)
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        view, done = memoryview(buffer).cast("B"), 0
        while done < len(view) and (data := self._file.read(min(len(view) - done, 1 << 24))):
            view[done : done + len(data)] = data
            done += len(data)
        return done


@dataclass(eq=False)
class Input:
    file: Any
    name: str
    size: int
    #: Whether the engine may read through the file's descriptor.
    direct: bool
    #: The first bytes, where most of what is asked of a small file lies.
    _head: bytes = b""

    @staticmethod
    def of_path(file: IO[bytes], name: str) -> "Input":
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return Input.of_object(file, name)
        if status.st_size >= _LARGE_FILE:  # The kernel then reads further ahead of a cold file.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        return Input(file, name, status.st_size, True, os.pread(file.fileno(), _HEAD_BYTES, 0))

    @staticmethod
    def of_object(file: IO[bytes], name: str) -> "Input":
        try:
            file.seek(file.tell())
        except (AttributeError, OSError):
            stream, file = file, io.BytesIO()
            shutil.copyfileobj(stream, file)
            file.seek(0)
        remainder = _Remainder(file)
        return Input(remainder, name, remainder.seek(0, os.SEEK_END), False)

    def read(self, offset: int, count: int) -> bytes:
        if 0 <= offset <= len(self._head) - count:
            return self._head[offset : offset + count]
        data = b""
        if offset >= 0 and offset + count <= self.size:
            data = os.pread(self.file.fileno(), count, offset) if self.direct else b""
            if len(data) < count:  # One system call returns at most 2 GiB.
                self.file.seek(offset)
                data = self.file.read(count)
        if len(data) != count:
            raise Damaged(f"it is truncated: it has {self.size} bytes and needs {offset + count}")
        return data

    def rewound(self) -> Any:
        self.file.seek(0)
        return self.file

    def suits_engine(self, device: torch.device) -> bool:
        return self.direct and device.type in ("cpu", "cuda")


class NamingErrors:
    """A context that adds the file's name to any error raised inside it."""

    def __init__(self, source: Input) -> None:
        self._source = source

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, Exception) or isinstance(
            error, (MemoryError, OSError, ImportError)
        ):
            return
        heading = f"cannot load {self._source.name}"
        if isinstance(error, Damaged):
            raise ValueError(f"{heading}: {error}") from error.__cause__
        if isinstance(error, (pickle.UnpicklingError, torch.OutOfMemoryError)):
            raise type(error)(f"{heading}: {error}") from error
        # An unpickler fails in every way on bytes that are wrong.
        raise ValueError(f"{heading}: {type(error).__name__}: {error}") from error

    def call(self, function: Callable[[], T]) -> T:
        with self:
            return function()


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


def expect_reads(sources: list[Input], device: torch.device) -> None:
    """Lets a process's first load pin its staging memory while the headers are being read."""
    for source in sources:
        if source.size >= _LARGE_FILE and source.direct and device.type == "cuda":
            cuda_is_usable(device)
            _C.expect_upload(device.index, source.size)
            return


def start_reading(source: Input, arrays: list[Array], device: torch.device) -> _C.Copy:
    cuda_is_usable(device)
    copy = _C.copy_file(source.file.fileno(), arrays, default_spec(device, False))
    copy.peek()
    return copy
