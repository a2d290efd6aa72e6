"""PyTorch's private names for pickling storages and for loading a module's state."""

import functools
import inspect
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch

from .probes import MISSING, find, is_unpatched, loaded


@functools.lru_cache(maxsize=8)
def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


_LOAD_PARAMETERS = {"pickle_file", "overall_storage", "weights_only", "pickle_load_args"}
_MODULE_PARTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_WRAPPERS = [
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod", True),
    ("torch.nn.parallel", "DistributedDataParallel", "module", True),
    ("torch.nn.parallel", "DataParallel", "module", True),
    (_CHECKPOINTING, "ActivationWrapper", "_checkpoint_wrapped_module", False),
]
# The hooks of these modules reshard parameters or rename keys, and read no value.
_BLIND_HOOKS = ("torch.distributed.fsdp._fully_shard.", _CHECKPOINTING)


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


def move_versions(old: Any, new: Any, moves: dict[str, str]) -> None:
    """Gives a renamed state dict the versions of the modules, under their old and new names."""
    if (versions := find(old, "_metadata")) is not None:
        moved = {moves[name]: version for name, version in versions.items() if name in moves}
        new._metadata = OrderedDict({**versions, **moved})


def predates_counter(state: object, key: str) -> bool:
    """Whether the batch norm that has this counter was saved in its first version."""
    return (find(state, "_metadata", {}).get(key.rpartition(".")[0], {}).get("version") or 1) < 2


def parts_of_storage(storage: Any) -> tuple[torch.UntypedStorage, type, int]:
    """A storage's memory, and the class and the length by which `torch.save` describes it."""
    if isinstance(storage, torch.UntypedStorage):
        return storage, torch.UntypedStorage, storage.nbytes()
    # The public ways work as well, and warn that typed storages are deprecated.
    untyped, name_of = find(storage, "_untyped_storage"), find(storage, "_pickle_storage_type")
    untyped = storage.untyped() if untyped is None else untyped
    cls = getattr(torch, (name_of or storage.pickle_storage_type)())
    return untyped, cls, untyped.nbytes() // storage.dtype.itemsize


def is_fully_sharded(model: torch.nn.Module) -> bool:
    cls = loaded("torch.distributed.fsdp", "FSDPModule")
    return cls is not None and any(isinstance(x, cls) for x in model.modules())


def derives_tensors(module: torch.nn.Module) -> bool:
    """Whether a hook may set the module's attributes before each call, as `weight_norm` does."""
    return bool(find(module, "_forward_pre_hooks"))


def sharded_classes() -> tuple[type, ...]:
    """The classes of tensors of which each rank holds a part."""
    older = loaded("torch.distributed._shard.sharded_tensor", "ShardedTensor")
    return tuple(filter(None, [loaded("torch.distributed.tensor", "DTensor"), older]))


def wrapped_child(module: torch.nn.Module) -> tuple[str | None, bool]:
    """The name of the model that the module wraps, or None, and whether its keys show that name."""
    for owner, name, child, is_in_keys in _WRAPPERS:
        if (cls := loaded(owner, name)) is not None and isinstance(module, cls):
            return child, is_in_keys
    return None, True


def tensors_in(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The module's own parameters and buffers, also those that are not saved."""
    parts = [find(module, name) for name in _MODULE_PARTS[:2]]
    if None in parts:
        methods = torch.nn.Module.named_parameters, torch.nn.Module.named_buffers
        parts = [dict(method(module, recurse=False, remove_duplicate=False)) for method in methods]
    return {name: x for part in parts for name, x in part.items() if x is not None}


def loads_as_stock(model: torch.nn.Module) -> bool:
    """Whether the model's `load_state_dict` is PyTorch's own, and nobody has patched Module."""
    names = ("load_state_dict", "_load_from_state_dict")
    is_inherited = find(model.load_state_dict, "__func__") is torch.nn.Module.load_state_dict
    return is_inherited and all(is_unpatched(torch.nn.Module, name) for name in names)


class Loading(NamedTuple):
    """What `load_state_dict` does with one module. The names have no prefix."""

    tensors: dict[str, torch.Tensor]
    children: dict[str, Any]
    #: Whether loading this module runs a hook, or other code that we do not know.
    is_hooked: bool
    has_torchs_hooks: bool = False
    extra_state: str | None = None
    #: The counter of a batch norm.
    counter: str | None = None


def loading_of(module: torch.nn.Module) -> Loading:
    stock = find(torch.nn.Module, "_load_from_state_dict")
    suffix = find(torch.nn.modules.module, "_EXTRA_STATE_KEY_SUFFIX")
    parts = [find(module, name, MISSING) for name in (*_MODULE_PARTS, *_LOAD_HOOKS)]
    if stock is None or suffix is None or any(part is MISSING for part in parts):
        named = module.state_dict(keep_vars=True).items()
        return Loading({k: x for k, x in named if torch.is_tensor(x)}, {}, True)
    parameters, buffers, passing, children, before, after = parts
    own = [*parameters.items(), *(item for item in buffers.items() if item[0] not in passing)]
    method = find(module, "_load_from_state_dict.__func__", MISSING)
    # Batch norm's own loading method only adds the counter that its first version lacked.
    is_norm = method is not stock and method is find(torch.nn.BatchNorm1d, "_load_from_state_dict")
    homes = [
        str(find(find(x, "hook", x), "__module__")) for x in (*before.values(), *after.values())
    ]
    has_extra = type(module).set_extra_state is not torch.nn.Module.set_extra_state
    return Loading(
        {name: tensor for name, tensor in own if tensor is not None},
        children,
        not all(x.startswith(_BLIND_HOOKS) for x in homes) or not (method is stock or is_norm),
        bool(homes),
        suffix if has_extra else None,
        "num_batches_tracked" if is_norm and module.track_running_stats else None,
    )
