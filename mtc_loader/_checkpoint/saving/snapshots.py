"""Takes a state as it is now. Each function returns another, which writes it to a file later."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch

from ... import _compat
from ..._copy import start_copy
from .. import safetensors
from . import archive

Write = Callable[[IO[bytes]], None]
# A download starts once so much has been pickled, so that the bus works while the pickling goes on.
_GROUP_BYTES = 64 << 20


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
    """Pickles as `torch.save` does, and starts a copy of each storage that it meets."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.groups: list[Callable[[], list[torch.Tensor]]] = []
        # The storages are held, so that no other one gets their id.
        self._numbers: dict[tuple[int, type], tuple[int, torch.UntypedStorage]] = {}
        self._waiting: list[torch.Tensor] = []
        self._waiting_bytes = 0

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            _refuse_sharded(obj)
        if not torch.is_storage(obj):
            return None
        storage, cls, length = _compat.checkpoints.parts_of_storage(obj)
        if (key := (id(storage), cls)) not in self._numbers:
            self._numbers[key] = len(self._numbers), storage
            blank = torch.empty(0, dtype=torch.uint8, device=storage.device)
            self._waiting.append(blank.set_(storage))
            self._waiting_bytes += storage.nbytes()
            if self._waiting_bytes >= _GROUP_BYTES:
                self.start_group()
        return "storage", cls, str(self._numbers[key][0]), "cpu", length

    def start_group(self) -> None:
        self.groups.append(_on_host(self._waiting))
        self._waiting, self._waiting_bytes = [], 0


def as_pickle(state: Any) -> Write:
    taker = _Taker(pickled := io.BytesIO())
    try:
        taker.dump(state)
    except (AttributeError, pickle.PicklingError) as error:
        raise TypeError(f"the state cannot be pickled: {error}") from error
    taker.start_group()
    groups = taker.groups
    return lambda file: archive.write(
        pickled.getvalue(), [x for finish in groups for x in finish()], file
    )
