"""Pickles what travels beside a worker's block.

PyTorch sends each tensor as a shared-memory segment, whose descriptor the trainer must fetch from
the worker through a socket. Metadata such as PyG's slices or MONAI's affines is quicker by value.
"""

import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

_MOST_BYTES_BY_VALUE = 32 * 1024


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        # By address, so that views of one storage still share their memory.
        self._memories: dict[int, tuple[torch.UntypedStorage, bytearray]] = {}

    def reducer_override(self, tensor: Any) -> Any:
        if type(tensor) is not torch.Tensor or not _goes_by_value(tensor):
            return NotImplemented
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._memories:
            raw = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            self._memories[storage.data_ptr()] = storage, bytearray(raw.numpy().data)
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _rebuild, (self._memories[storage.data_ptr()][1], tensor.dtype, *place)


def _goes_by_value(tensor: torch.Tensor) -> bool:
    """One that is shared already may be meant to be."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    size = tensor.untyped_storage().nbytes()
    fits = 0 < size <= _MOST_BYTES_BY_VALUE and size % tensor.element_size() == 0
    return fits and not tensor.is_shared()


def _rebuild(memory: bytearray, dtype: torch.dtype, *place: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided(*place)


def dumps(objects: list[Any]) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(objects)
    return file.getvalue()
