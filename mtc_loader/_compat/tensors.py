"""PyTorch's private names for tensors and for its registry of containers."""

from typing import Any

import torch

from .probes import find, has


def pytree() -> Any:
    """PyTorch's registry of containers, or None."""
    module = find(torch.utils, "_pytree")
    names = ("SUPPORTED_NODES", "GetAttrKey", "MappingKey", "register_pytree_node")
    return module if has(module, *names, "tree_map", "tree_map_only") else None


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """The indices and values of a sparse COO tensor. The public methods need a coalesced one."""
    methods = [find(tensor, "_indices"), find(tensor, "_values")]
    return None if None in methods else [method() for method in methods]


def shared_bytes(count: int) -> torch.Tensor:
    """A new tensor that a worker can send without another copy, as `default_collate` makes it."""
    new_shared = find(torch.UntypedStorage, "_new_shared")
    storage = new_shared(count) if new_shared else torch.UntypedStorage(count)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def keep_gpu_busy(cycles: int) -> None:
    """Occupies the current stream, for a time in proportion to `cycles`."""
    if sleep := find(torch.cuda, "_sleep"):
        sleep(cycles)
    else:
        torch.ones(2, cycles // 256 + 1, device="cuda").cumsum(1)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[torch.Tensor]:
    """PyTorch's quickest way to write many tensors. Returns the targets."""
    if copy_all := find(torch, "_foreach_copy_"):
        copy_all(targets, sources, non_blocking=True)
        return targets
    return [x.copy_(y, non_blocking=True) for x, y in zip(targets, sources, strict=True)]


def version_of(tensor: torch.Tensor) -> int | None:
    """A number that changes with each write in place, or None for a tensor that has none."""
    return None if tensor.is_inference() else find(tensor, "_version")


def wrapper_maker() -> Any:
    """The function that makes a tensor of a subclass, with a shape and no memory, or None."""
    has_all = has(torch, "_C.DisableTorchFunctionSubclass", "_C._DisableTorchDispatch")
    make = find(torch.Tensor, "_make_wrapper_subclass") if has_all else None
    forbid_address = find(torch, "_C._set_throw_on_mutable_data_ptr", id)

    def make_wrapper(*args: Any, **kwargs: Any) -> Any:
        wrapper = make(*args, **kwargs)  # type: ignore[misc]
        forbid_address(wrapper)  # An extension then gets an error, and not a null pointer.
        return wrapper

    return None if make is None else make_wrapper


def untraced(function: Any) -> Any:
    """What `torch.compiler.disable` gives, without importing the compiler before the first call."""
    return find(torch, "_disable_dynamo", lambda same: same)(function)


def without_overrides() -> Any:
    """A context that skips `__torch_function__` of subclasses. It needs a `wrapper_maker()`."""
    return torch._C.DisableTorchFunctionSubclass()


def plain_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A Tensor over the memory of an instance of a subclass that has `__torch_dispatch__`."""
    with without_overrides(), torch._C._DisableTorchDispatch():
        return torch.Tensor.as_subclass(tensor, torch.Tensor)
