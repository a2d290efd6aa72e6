"""What the C++ walk asks Python for: leaves that move themselves, and errors with a path."""

import copy
import weakref
from typing import Any

import numpy as np
import torch

from . import _compat
from ._containers import classify
from ._extension import _C
from ._paths import format_path

_KEPT_ERROR_TYPES = (torch.OutOfMemoryError, MemoryError, TypeError, ValueError)
_SPARSE_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def move(leaf: Any, device: torch.device, always_copy: bool, contiguous: bool, queue: bool) -> Any:
    if queue:  # A download, whose values the host must not read yet.
        if not leaf.is_contiguous():  # PyTorch might close its gaps on the host, and wait for that.
            leaf = leaf.contiguous() if contiguous else leaf.clone()
        return leaf.to(device, non_blocking=True)
    if isinstance(leaf, np.ndarray):
        leaf = torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("=")))
    if not isinstance(leaf, torch.Tensor):
        # Many a `.to()` works in place, and some of those return nothing.
        clone = copy.copy(leaf)
        moved = clone.to(device)
        return clone if moved is None else moved
    tensor = leaf.to(device)
    if contiguous and tensor.layout == torch.strided:
        tensor = tensor.contiguous()
    return leaf.to(device, copy=True) if always_copy and tensor is leaf else tensor


def use_on_current_stream(leaf: Any, tracked: bool, levels: int = 8) -> None:
    """Protects the GPU memory of a leaf that moved itself on another stream than the current one.

    Unless the allocator has `tracked` the use, freeing that memory waits for this stream.
    """
    if levels == 0:
        return
    parts: list[Any] = list(getattr(leaf, "__dict__", {}).values())
    if isinstance(leaf, torch.Tensor):
        if not leaf.is_cuda:
            return
        stream = torch.cuda.current_stream(leaf.device)
        if leaf.layout == torch.sparse_coo:
            if (coo_parts := _compat.coo_parts(leaf.detach())) is None:
                weakref.finalize(leaf, stream.synchronize)
            parts += coo_parts or []
        elif leaf.layout in _SPARSE_PARTS:
            parts += [getattr(leaf.detach(), name)() for name in _SPARSE_PARTS[leaf.layout]]
        elif hasattr(leaf, "__tensor_flatten__"):
            pass  # Its memory is that of the tensors among its attributes.
        elif tracked:
            alias = torch.empty(0, dtype=torch.uint8, device=leaf.device)
            alias.set_(leaf.untyped_storage()).record_stream(stream)
        else:
            weakref.finalize(leaf.untyped_storage(), stream.synchronize)
    elif isinstance(leaf, dict):
        parts += leaf.values()
    elif isinstance(leaf, (list, tuple)):
        parts += leaf
    elif not hasattr(type(leaf), "to"):
        return
    for part in parts:
        use_on_current_stream(part, tracked, levels - 1)


def blame(path: list[Any], cause: BaseException) -> BaseException:
    if not isinstance(cause, Exception):
        return cause
    kind = next((kind for kind in _KEPT_ERROR_TYPES if isinstance(cause, kind)), RuntimeError)
    reason = str(cause) if type(cause) is kind else f"{type(cause).__name__}: {cause}"
    error = kind(f"{format_path('batch', path)}: {reason}")
    error.__cause__ = cause
    return error


def install() -> None:
    _C.set_hooks(classify, move, use_on_current_stream, blame)
