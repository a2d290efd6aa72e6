"""What a checkpoint holds, with tensors whose bytes have not been read."""

import mmap
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .reading import Array, Input, byte_count

# Without this flag, Linux refuses a private mapping that is larger than the memory.
_MAP_NORESERVE = 0x4000


class Stored(NamedTuple):
    """A tensor over the mapped file, and the place of its first element there."""

    tensor: torch.Tensor
    source: Input
    offset: int


class MappedFile:
    """A checkpoint mapped into memory. Tensors over it give the structure, and are not read."""

    def __init__(self, source: Input) -> None:
        self.source = source
        self._memory = mmap.mmap(source.file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self.address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()

    @staticmethod
    def of(source: Input) -> "MappedFile | None":
        try:
            return MappedFile(source) if source.direct else None
        except OSError:  # Some file systems map nothing.
            return None

    def tensor(self, array: Array) -> torch.Tensor:
        offset, dtype, shape = array
        if (count := byte_count(array) // dtype.itemsize) == 0:
            return torch.empty(list(shape), dtype=dtype, device="cpu")
        return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset).view(shape)


@dataclass
class Outline:
    content: Any
    #: The file that the content's tensors map, or None if the content has been read.
    mapped: MappedFile | None = None

    @property
    def is_flat(self) -> bool:
        """Whether the content is a dict of plain tensors."""
        return type(self.content) in (dict, OrderedDict) and all(
            type(value) is torch.Tensor and not value.requires_grad and not vars(value)
            for value in self.content.values()
        )

    def find(self, value: Any) -> Stored | None:
        """The value's place in the file, or None unless it is a tensor over the file's bytes."""
        if self.mapped is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        offset = value.data_ptr() - self.mapped.address
        is_inside = value.is_cpu and 0 <= offset < self.mapped.source.size
        return Stored(value, self.mapped.source, offset) if is_inside else None
