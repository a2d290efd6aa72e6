"""Pickles what travels beside a worker's block.

PyTorch sends each tensor as a shared-memory segment, whose descriptor the trainer must fetch from
the worker through a socket. Metadata such as PyG's slices or MONAI's affines is quicker by value.
"""

import functools
import io
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .._compat import is_unpatched, loaded
from .._extension import _C

_MOST_BYTES_BY_VALUE = 32 * 1024
_GRAPH_CLASSES = ("Batch", "Data", "HeteroData")


class _Memory:
    """Unpickles as a storage with the same bytes."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage)
        return _rebuild_storage, (raw.numpy().tobytes(),)


class _Pickler(ForkingPickler):
    """Keeps the protocol of the loader's queue, since another changes how NumPy arrays arrive."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # The keys are the storages' ids, so that views of one storage still share it.
        self._memories: dict[int, _Memory] = {}

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor:
            return self._reduce_tensor(obj) if _goes_by_value(obj) else NotImplemented
        if _is_stock_graph_batch(type(obj)) and type(obj) not in self.dispatch_table:
            maker, bases, state = obj.__reduce__()
            return _new_graph_batch, (type(maker), *bases), state
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        memory = self._memories.setdefault(id(storage), _Memory(storage))
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _rebuild, (memory, tensor.dtype, *place)


def _goes_by_value(tensor: torch.Tensor) -> bool:
    """Whether it is a small, plain tensor. One in shared memory may be meant to stay shared."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    size = tensor.untyped_storage().nbytes()
    fits = 0 < size <= _MOST_BYTES_BY_VALUE and size % tensor.element_size() == 0
    return fits and not tensor.is_shared()


def _rebuild_storage(data: bytes) -> _C.ReceivedMemory:
    return _C.ReceivedMemory(data)


def _rebuild(memory: _C.ReceivedMemory, *place: Any) -> torch.Tensor:
    return memory.view(*place)


def _is_stock_graph_batch(cls: Any) -> bool:
    """Whether `cls` is the class of PyG's batches of `Data`, or of `HeteroData`."""
    if len(cls.__bases__) != 2:
        return False
    batch, *graphs = (loaded("torch_geometric.data", name) for name in _GRAPH_CLASSES)
    if cls.__bases__ not in [(batch, graph) for graph in graphs]:
        return False
    inherits = cls.__reduce__ is batch.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    return inherits and is_unpatched(batch, "__reduce__")


def _new_graph_batch(*recipe: type) -> Any:
    """Makes an empty batch for pickle to fill. PyG's own way defines a new class each time."""
    return object.__new__(_graph_batch_class(*recipe))


@functools.cache
def _graph_batch_class(maker: type, *bases: type) -> type:
    return type(maker()(*bases))


def dumps(objects: list[Any]) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(objects)
    return file.getvalue()
