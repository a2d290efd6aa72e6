"""PyTorch's private names for unpickling an archive and for loading a module's state."""

import functools
import inspect
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch

from .probes import MISSING, find, is_unpatched


@functools.lru_cache(maxsize=8)
def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


_LOAD_PARAMETERS = {"pickle_file", "overall_storage", "weights_only", "pickle_load_args"}
_MODULE_PARTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def archive_loader() -> Callable[[IO[bytes], torch.device, bool, Any], Any] | None:
    """What `torch.load` unpickles a zip archive with, over storages that the caller provides."""
    load, reader = find(torch.serialization, "_load"), find(torch, "_C.PyTorchFileReader")
    restricted = find(torch, "_weights_only_unpickler")
    if None in (load, reader, restricted):
        return None
    parameters = _parameters_of(load)
    # A parameter that we do not know may switch on a check that we would skip.
    is_known = set(parameters[3:]) <= _LOAD_PARAMETERS and "overall_storage" in parameters
    if parameters[:3] != ["zip_file", "map_location", "pickle_module"] or not is_known:
        return None

    def unpickle(file: IO[bytes], device: torch.device, weights_only: bool, storages: Any) -> Any:
        module = restricted if weights_only else pickle
        checks = {"weights_only": weights_only} if "weights_only" in parameters else {}
        return load(
            reader(file), device, module, overall_storage=storages, encoding="utf-8", **checks
        )

    return unpickle


#: What a pickle can call without anything reading a tensor's values. Any other call is waited for.
BLIND_CALLS = frozenset(
    {f"torch._utils _rebuild_{kind}" for kind in ("parameter", "tensor_v2", "tensor_v3")}
    | {"_codecs encode"}
)


def with_versions(state: Any, parts: list[Any]) -> Any:
    """Gives a state dict the versions of the modules, as they were saved with its parts."""
    if versions := [each for part in parts if (each := find(part, "_metadata")) is not None]:
        state._metadata = OrderedDict(item for each in versions for item in each.items())
    return state


def loads_as_stock(model: torch.nn.Module) -> bool:
    """Whether the model's `load_state_dict` is PyTorch's own, and nobody has patched Module."""
    names = ("load_state_dict", "_load_from_state_dict")
    is_inherited = find(model.load_state_dict, "__func__") is torch.nn.Module.load_state_dict
    return is_inherited and all(is_unpatched(torch.nn.Module, name) for name in names)


class Loading(NamedTuple):
    """What `load_state_dict` does with one module, by the keys in a state dict."""

    tensors: dict[str, torch.Tensor]
    children: dict[str, Any]
    #: Whether loading this module runs a hook, or other code that we do not know.
    is_hooked: bool
    extra_state: str | None
    optional: set[str]


def loading_of(module: torch.nn.Module, prefix: str, state: object) -> Loading:
    stock = find(torch.nn.Module, "_load_from_state_dict")
    suffix = find(torch.nn.modules.module, "_EXTRA_STATE_KEY_SUFFIX")
    parts = [find(module, name, MISSING) for name in (*_MODULE_PARTS, *_LOAD_HOOKS)]
    if stock is None or suffix is None or any(part is MISSING for part in parts):
        named = module.state_dict(prefix=prefix, keep_vars=True).items()
        return Loading({k: x for k, x in named if torch.is_tensor(x)}, {}, True, None, set())
    parameters, buffers, passing, children, *hooks = parts
    own = [*parameters.items(), *(item for item in buffers.items() if item[0] not in passing)]
    tensors = {prefix + name: tensor for name, tensor in own if tensor is not None}
    method = find(module, "_load_from_state_dict.__func__", MISSING)
    # Batch norm's own loading method only adds the counter that its first version lacked.
    is_norm = method is not stock and method is find(torch.nn.BatchNorm1d, "_load_from_state_dict")
    optional = set()
    counts = is_norm and module.track_running_stats
    if counts and (find(state, "_metadata", {}).get(prefix[:-1], {}).get("version") or 1) < 2:
        optional = {f"{prefix}num_batches_tracked"}
    is_hooked = any(hooks) or not (method is stock or is_norm)
    has_extra = type(module).set_extra_state is not torch.nn.Module.set_extra_state
    return Loading(tensors, children, is_hooked, prefix + suffix if has_extra else None, optional)
