"""The other ways to move a batch, and the check that every way gives the same."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import start_copy
from .table import OURS

Mover = Callable[[Any], Any]


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def map_tensors(function: Callable[[torch.Tensor], Any], node: Any) -> Any:
    cls = type(node)
    if cls is torch.Tensor:
        return function(node)
    if cls is dict:
        return {key: map_tensors(function, value) for key, value in node.items()}
    if cls is list or cls is tuple:
        return cls([map_tensors(function, item) for item in node])
    if cls is np.ndarray:
        return function(torch.from_numpy(node))
    if cls is str:
        return node
    if dataclasses.is_dataclass(cls):
        return cls(**map_tensors(function, vars(node)))
    if isinstance(node, dict):
        return cls(map_tensors(function, dict(node)))
    if isinstance(node, tuple):
        return cls(*map_tensors(function, tuple(node)))
    return node


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, batch)
    return found


def require_equal(result: Any, batch: Any, device: torch.device) -> None:
    for got, source in zip(tensors_in(result), tensors_in(batch), strict=True):
        if got.device != device or not torch.equal(got.cpu(), source.cpu()):
            raise AssertionError(f"a tensor of shape {tuple(source.shape)} came out wrong")


def ours(device: torch.device, **options: Any) -> Mover:
    return lambda batch: start_copy(batch, device, **options).get()


def plain_to(device: torch.device) -> Mover:
    return partial(map_tensors, lambda tensor: tensor.to(device))


def non_blocking(device: torch.device) -> Mover:
    return partial(map_tensors, lambda tensor: tensor.to(device, non_blocking=True))


def movers(device: torch.device, *, peers: bool = True) -> dict[str, Mover]:
    """Our mover and PyTorch's, and with `peers` those of the libraries that are installed."""
    found = {OURS: ours(device), ".to()": plain_to(device), "non_blocking": non_blocking(device)}
    if device.type == "cuda":
        found["pin + non_blocking"] = partial(
            map_tensors, lambda tensor: tensor.pin_memory().to(device, non_blocking=True)
        )
    if peers and (copier := optional("accvlab.multi_tensor_copier")):
        found["accvlab"] = lambda batch: copier.start_copy(batch, device).get()
        found["accvlab, no thread"] = lambda batch: copier.start_copy(
            batch, device, use_background_thread=False
        ).get()
    return found


def through_tensordict(device: torch.device, batch: Any) -> dict[str, Mover]:
    """TensorDict's mover, if it is installed and can move such a batch."""
    tensordict = optional("tensordict")
    if tensordict is None or device.type != "cuda":
        return {}

    def move(batch: Any) -> Any:
        flat = tensordict.TensorDict({str(i): leaf for i, leaf in enumerate(tensors_in(batch))})
        return list(flat.consolidate(pin_memory=True).to(device).values())

    try:
        require_equal(move(batch), batch, device)
    except (AssertionError, RuntimeError):
        return {}
    return {"TensorDict": move}


def wire(batch: Any, gpu: torch.device, upward: bool) -> Mover:
    """One copy of as many bytes between pinned memory and the GPU."""
    size = sum(tensor.nbytes for tensor in tensors_in(batch))
    host = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    remote = host.to(gpu)
    into, source = (remote, host) if upward else (host, remote)
    return lambda _: into.copy_(source, non_blocking=True)
