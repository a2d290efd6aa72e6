"""Takes a state as it is now. Each function returns another, which writes it to a file later."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from ... import _compat
from ..._copy import start_copy
from .. import safetensors

Write = Callable[[IO[bytes]], None]


def _refuse_sharded(value: object) -> None:
    if isinstance(value, _compat.checkpoints.sharded_classes()):
        raise TypeError(
            f"a {type(value).__name__} holds only one rank's part. Save it with dcp.save of "
            "torch.distributed.checkpoint, or gather it first"
        )


def _on_host(tensors: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Starts row-major copies of the tensors' values as of now. The result waits for them."""
    row_major = torch.contiguous_format
    downloads = start_copy([x for x in tensors if x.is_cuda], "cpu", contiguous=True)
    copies = [
        None if x.is_cuda else x.to("cpu", copy=True, memory_format=row_major) for x in tensors
    ]

    def finish() -> list[torch.Tensor]:
        downloaded = iter(downloads.get())
        return [next(downloaded) if x is None else x for x in copies]

    return finish


def as_safetensors(state: Any) -> Write:
    if not isinstance(state, Mapping):
        raise TypeError(f"safetensors holds a mapping of tensors, got {type(state).__name__}")
    for key, value in state.items():
        _refuse_sharded(value)
        safetensors.require_writable(key, value)
    names = list(state)
    plain = [
        x.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg() for x in state.values()
    ]
    finish = _on_host(plain)
    return lambda file: safetensors.write(dict(zip(names, finish(), strict=True)), file)


class _Taker(pickle.Pickler):
    """Pickles all but the storages, which it lists. That fixes every object, and keeps the ties."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.storages: dict[int, torch.UntypedStorage] = {}
        # These are held, so that no other object gets one's id.
        self._tensors: list[torch.Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            if not _is_simple(obj):
                _refuse_sharded(obj)
                return None
            self._tensors.append(obj)  # PyTorch's own way takes ten times as long.
            place = obj.storage_offset(), tuple(obj.shape), obj.stride()
            return self._number_of(obj.untyped_storage()), obj.dtype, id(obj), place
        if torch.is_storage(obj):
            storage, dtype = _compat.checkpoints.parts_of_storage(obj)
            return self._number_of(storage), dtype, None, None
        return None

    def _number_of(self, storage: torch.UntypedStorage) -> int:
        self.storages[id(storage)] = storage
        return id(storage)


def _is_simple(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or vars(tensor):
        return False
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return not (is_odd or tensor.requires_grad or tensor.is_meta)


class _Rebuilder(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[int, torch.UntypedStorage]) -> None:
        super().__init__(file)
        self._storages = storages
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> Any:
        number, dtype, identity, place = pid
        if place is None:
            return _compat.checkpoints.storage_of(self._storages[number], dtype)
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(self._storages[number], *place)
        return self._tensors.setdefault(identity, tensor)


def as_pickle(state: Any) -> Write:
    taker = _Taker(pickled := io.BytesIO())
    try:
        taker.dump(state)
    except (AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"the state cannot be pickled: {error}") from error
    numbers = list(taker.storages)
    finish = _on_host(
        [
            torch.empty(0, dtype=torch.uint8, device=x.device).set_(x)
            for x in taker.storages.values()
        ]
    )

    def write(file: IO[bytes]) -> None:
        storages = {n: x.untyped_storage() for n, x in zip(numbers, finish(), strict=True)}
        torch.save(_Rebuilder(io.BytesIO(pickled.getvalue()), storages).load(), file)

    return write
