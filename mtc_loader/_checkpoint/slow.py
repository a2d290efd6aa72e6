"""`torch.load` itself, kept from trusting the sizes that a file claims."""

from functools import partial
from typing import Any

import torch

from .._extension import _C
from .reading import AS_TORCH_DOES, Damaged, Input, Start


def prepare(source: Input, device: torch.device, weights_only: bool) -> Start:
    """Prepares to read a file in a legacy format, which has no header to check."""
    return lambda: partial(load, source, device, weights_only, most_bytes=source.size)


def load(source: Input, device: torch.device, weights_only: bool, most_bytes: int) -> Any:
    """`most_bytes` is all that the file's storages can hold together."""
    chosen = None if weights_only is AS_TORCH_DOES else weights_only
    plain_load = partial(torch.load, weights_only=chosen, mmap=False)
    if device.type == "meta":
        return plain_load(source.rewound(), map_location=device)
    placed: list[torch.Tensor] = []

    def place(storage: Any, _location: str) -> Any:
        nonlocal most_bytes
        most_bytes -= storage.nbytes()
        if most_bytes < 0:
            raise Damaged("it is truncated, or its sizes lie: it claims more bytes than it has")
        moved: torch.UntypedStorage = storage.to(device=device)
        placed.append(torch.empty(0, dtype=torch.uint8, device=device).set_(moved))
        # A shape that is too large for its storage would otherwise make the storage grow.
        _C.set_resizable(placed[-1], False)
        return moved

    try:
        return plain_load(source.rewound(), map_location=place)
    except (RuntimeError, ValueError) as error:
        # Wrapper subclasses and TorchScript need to be told the device by name.
        if "map_location" not in str(error):
            raise
    finally:
        for tensor in placed:
            _C.set_resizable(tensor, True)
    placed.clear()
    return plain_load(source.rewound(), map_location=device)
