"""What the C++ walk asks Python for: leaves that move themselves, and errors with a path."""

import copy
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import _compat, _images, _padding
from ._containers import classify_for_walk
from ._extension import _C
from ._overlap import find_overlap
from ._paths import Field, format_path
from ._ranks import local_ranks
from ._signatures import signature_of

_KEPT_ERROR_TYPES = (torch.OutOfMemoryError, MemoryError, TypeError, ValueError)
_SPARSE_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def move(
    leaf: Any, device: torch.device, always_copy: bool, contiguous: bool, pins: bool, queue: bool
) -> Any:
    """Moves a leaf by its own `.to()`.

    With `pins`, the leaf's loader has left pinning to us. With `queue`, the leaf is a download
    whose values the host reads only after an event.
    """
    if queue:
        if not leaf.is_contiguous():  # PyTorch might close its gaps on the host, and wait for that.
            leaf = leaf.contiguous() if contiguous else leaf.clone()
        return leaf.to(device, non_blocking=True)
    if isinstance(leaf, np.ndarray):
        leaf = torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("=")))
    # A blocking copy waits for all that the step has queued, once for every tensor.
    may_queue = pins and device.type == "cuda"
    if not isinstance(leaf, torch.Tensor):
        cls: type = type(leaf)
        options = {"non_blocking": True} if may_queue and _offers_non_blocking(cls) else {}
        # Many a `.to()` works in place, and some of those return nothing.
        clone = copy.copy(leaf)
        moved = clone.to(device, **options)
        return clone if moved is None else moved
    if may_queue and _has_pinned_copy(leaf):
        tensor = leaf.pin_memory().to(device, non_blocking=True)
    else:
        tensor = leaf.to(device)
    if contiguous and tensor.layout == torch.strided:
        tensor = tensor.contiguous()
    return leaf.to(device, copy=True) if always_copy and tensor is leaf else tensor


@functools.lru_cache(maxsize=1024)
def _offers_non_blocking(cls: Any) -> bool:
    try:
        return "non_blocking" in signature_of(cls.to).parameters
    except (TypeError, ValueError):
        return False


def _has_pinned_copy(tensor: torch.Tensor) -> bool:
    """Whether pinning gives the same tensor in new memory, which no source can refill."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.is_cpu and not tensor.requires_grad and not tensor.is_pinned()


def late_cast(dtype: torch.dtype) -> Callable[[list[Any], Any], Any]:
    """Rebuilds a node whose one child is a tensor, for a cast that the engine leaves to PyTorch."""
    return lambda children, _device: children[0].to(dtype)


def warn_of_unmatched(keys: set[Any]) -> None:
    """Empties the set, so that the warning comes once."""
    listed = ", ".join(sorted(map(repr, keys)))
    keys.clear()
    warnings.warn(
        f"These keys of dtype match nothing in the batch: {listed}. A key is a dict key, a field's "
        "name, or a position in a batch that is itself a list or a tuple.",
        stacklevel=2,
    )


def pin(leaf: Any, moves: bool) -> Any:
    """Pins what came beside a worker's block, as its loader would have. `move` pins a tensor."""
    pin_memory = _compat.dataloader.loaders_pinning()
    if pin_memory is None or (moves and isinstance(leaf, torch.Tensor)):
        return leaf
    return pin_memory(leaf)


def use_on_current_stream(leaf: Any, tracked: bool, opens: bool = False, levels: int = 8) -> None:
    """Protects the GPU memory of a leaf that moved itself on another stream than the current one.

    Unless the allocator has `tracked` the use, freeing that memory waits for this stream. With
    `opens`, the leaf's attributes count even if it has no `.to()`.
    """
    if levels == 0:
        return
    parts: list[Any] = list(getattr(leaf, "__dict__", {}).values())
    if isinstance(leaf, torch.Tensor):
        if not leaf.is_cuda:
            return
        stream = torch.cuda.current_stream(leaf.device)
        if leaf.layout == torch.sparse_coo:
            if (coo_parts := _compat.tensors.coo_parts(leaf.detach())) is None:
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
    elif not opens and not hasattr(type(leaf), "to"):
        return
    for part in parts:
        use_on_current_stream(part, tracked, False, levels - 1)


def blame(path: list[Any], cause: BaseException) -> BaseException:
    if not isinstance(cause, Exception):
        return cause
    kind = next((kind for kind in _KEPT_ERROR_TYPES if isinstance(cause, kind)), RuntimeError)
    reason = str(cause) if type(cause) is kind else f"{type(cause).__name__}: {cause}"
    error = kind(f"{format_path('batch', path)}: {reason}")
    error.__cause__ = cause
    return error


def install() -> None:
    _padding.register_padded()
    _C.set_hooks(
        classify=classify_for_walk,
        move=move,
        use_on_current_stream=use_on_current_stream,
        blame=blame,
        field=Field,
        pin=pin,
        late_cast=late_cast,
        padded_class=_padding.Padded,
        new_pad=_padding.new_pad,
        plan_padding=_padding.plan_padding,
        pad_plainly=_padding.pad_plainly,
        open_deferred_pad=_images.open_deferred_pad,
        new_blobs=_images.Blobs,
        describe_images=_images.describe,
        find_overlap=find_overlap,
        warn_of_unmatched=warn_of_unmatched,
        local_ranks=local_ranks,
    )
