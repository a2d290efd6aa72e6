"""Containers of other libraries, which are found without importing those libraries."""

import copy
from collections import UserDict
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .._compat import loaded
from .._extension import _C
from .._paths import Field
from . import subclasses
from .protocol import Opener, Parts
from .standard import open_record

_DATA_ELEMENTS = "mmengine.structures.base_data_element"
_HUGGING_FACE_MOVERS = (
    ("transformers.tokenization_utils_base", "BatchEncoding.to"),
    ("transformers.feature_extraction_utils", "BatchFeature.to"),
)


def treatment_of(cls: type) -> _C.Treatment | Opener | None:
    if issubclass(cls, torch.Tensor):
        return subclasses.treatment_of(cls)
    if cls is loaded("tensordict", "TensorDict"):
        return _open_tensordict
    is_collection = loaded("tensordict", "is_tensor_collection")
    if is_collection and is_collection(cls):
        return _C.Treatment.OWN_TO
    # A subclass that has its own `.to()` belongs to no library.
    mover = getattr(cls, "to", None)
    if mover and any(mover is loaded(*place) for place in _HUGGING_FACE_MOVERS):
        return partial(open_record, UserDict)
    if mover and mover is loaded("torch_geometric.data.data", "BaseData.to"):
        return _open_graph
    if mover and all(
        getattr(cls, name, None) is loaded(_DATA_ELEMENTS, f"BaseDataElement.{name}")
        for name in ("to", "new", "__init__")
    ):
        return _open_data_element
    return _open_packed_sequence if cls is PackedSequence else None


def _open_packed_sequence(sequence: PackedSequence) -> Parts:
    names = ("data", "sorted_indices", "unsorted_indices")
    children = [getattr(sequence, name) for name in names]
    # cuDNN reads the sizes on the CPU.
    rebuild = partial(_rebuild_packed_sequence, sequence.batch_sizes.tolist())
    return children, list(map(Field, names)), rebuild


def _rebuild_packed_sequence(sizes: list[int], children: list[Any], _device: object) -> Any:
    data, *indices = children
    return PackedSequence._make([data, torch.tensor(sizes, device="cpu"), *indices])


def _open_tensordict(tensors: Any) -> Parts:
    items = dict(tensors.items())
    names = tensors.names if any(tensors.names) else None
    settings = {"batch_size": tensors.batch_size, "names": names, "lock": tensors.is_locked}
    rebuild = partial(_rebuild_tensordict, type(tensors), list(items), settings, tensors.device)
    return list(items.values()), list(items), rebuild


def _rebuild_tensordict(
    cls: type,
    keys: list[str],
    settings: dict[str, Any],
    old_device: torch.device | None,
    children: list[Any],
    device: torch.device | None,
) -> Any:
    device = device or old_device
    # Given a device, the TensorDict would move the excluded entries too.
    if any(getattr(child, "device", device) != device for child in children):
        device = None
    return cls(dict(zip(keys, children, strict=True)), device=device, non_blocking=True, **settings)


def _open_graph(graph: Any) -> Parts:
    """A shallow copy keeps what `to_data_list()` needs on the CPU, as PyG's own `.to()` does."""
    shell = copy.copy(graph)
    places, children = [], []
    for index, store in enumerate(shell.stores):
        for key, value in list(store.items()):
            places.append((index, key))
            children.append(value)
            del store[key]
    return children, [Field(key) for _, key in places], partial(_rebuild_graph, shell, places)


def _rebuild_graph(
    shell: Any, places: list[tuple[int, str]], children: list[Any], _device: object
) -> Any:
    stores = shell.stores
    for (index, key), child in zip(places, children, strict=True):
        stores[index][key] = child
    return shell


def _open_data_element(element: Any) -> Parts:
    """mmengine moves the values that have a `.to()`, and looks into no list or array."""
    data = dict(element.items())
    names = [name for name, value in data.items() if hasattr(value, "to")]
    children = [data.pop(name) for name in names]
    rebuild = partial(_rebuild_data_element, type(element), element.metainfo, data, names)
    return children, list(map(Field, names)), rebuild


def _rebuild_data_element(
    cls: Any,
    metainfo: dict[str, Any],
    unmoved: dict[str, Any],
    names: list[str],
    children: list[Any],
    _device: object,
) -> Any:
    element = cls(metainfo=metainfo)
    element.set_data(unmoved | dict(zip(names, children, strict=True)))
    return element
