"""Other libraries' tensor subclasses, rebuilt as their own `.to()` leaves them."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .. import _compat
from .._compat import loaded
from .._extension import _C
from .protocol import Opener, Parts

_TV_TENSORS = ("Image", "Mask", "Video", "BoundingBoxes", "KeyPoints")
_MONAI = "monai.data.meta_obj"


def treatment_of(cls: type) -> _C.Treatment | Opener:
    if cls is loaded("monai.data.meta_tensor", "MetaTensor"):
        return _open_meta_tensor
    if any(cls is loaded("torch_geometric", name) for name in ("EdgeIndex", "Index")):
        return _open_graph_index
    if any(cls is loaded("torchvision.tv_tensors", name) for name in _TV_TENSORS):
        return _open_tv_tensor
    return _C.Treatment.OWN_TO


def _open_tv_tensor(tensor: torch.Tensor) -> Parts | _C.Treatment:
    if tensor.requires_grad:
        return _C.Treatment.OWN_TO
    rebuild = partial(_rebuild_subclass, type(tensor), dict(vars(tensor)))
    return [tensor.as_subclass(torch.Tensor)], None, rebuild


def _rebuild_subclass(
    cls: type, metadata: dict[str, Any], children: list[Any], _device: object
) -> Any:
    tensor = children[0].as_subclass(cls)
    vars(tensor).update(metadata)
    return tensor


def _open_meta_tensor(tensor: Any) -> Parts | _C.Treatment:
    plain = tensor.as_tensor()
    if plain.requires_grad:
        return _C.Treatment.OWN_TO
    # A batch shares its metadata with the result, and a single image copies it.
    holder = object.__new__(loaded(_MONAI, "MetaObj"))
    holder.is_batch = tensor.is_batch
    holder.copy_meta_from(tensor, copy_attr=not tensor.is_batch)
    if tensor.is_batch and type(holder.meta) is dict and get_worker_info() is not None:
        holder.meta = {key: _unshared(value) for key, value in holder.meta.items()}
    return [plain], None, partial(_rebuild_meta_tensor, type(tensor), vars(holder))


def _unshared(value: Any) -> Any:
    """Collation gives each entry a segment of its own, which is slow to fetch from a worker."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
    return value.clone() if is_plain and value.is_shared() else value


def _rebuild_meta_tensor(
    cls: type, metadata: dict[str, Any], children: list[Any], device: object
) -> Any:
    if device is not None and not loaded(_MONAI, "get_track_meta")():
        return children[0]
    return _rebuild_subclass(cls, metadata, children, device)


def _open_graph_index(index: Any) -> Parts | _C.Treatment:
    if not _compat.pyg.flattens_whole(index):
        return _C.Treatment.OWN_TO
    names, context = index.__tensor_flatten__()
    rebuild = partial(_rebuild_graph_index, type(index), names, context)
    return [getattr(index, name) for name in names], None, rebuild


def _rebuild_graph_index(
    cls: Any, names: list[str], context: Any, children: list[Any], _device: object
) -> Any:
    parts = dict(zip(names, children, strict=True))
    return cls.__tensor_unflatten__(parts, context, children[0].shape, children[0].stride())
