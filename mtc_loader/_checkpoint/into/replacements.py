"""Gives a model new tensors, such as real ones for those on the meta device, and can undo that."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter

from ... import _compat
from .names import quoted
from .sharded import is_sharded
from .survey import Survey, Target, survey


def _like(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """It has the old tensor's role and attributes."""
    if not isinstance(old, Parameter):
        return values.requires_grad_(old.requires_grad)
    new = Parameter(values, old.requires_grad)
    vars(new).update({name: x for name, x in vars(old).items() if name not in vars(new)})
    return new


def _meta_attributes(model: Module) -> Iterator[str]:
    """The modules of Transformers are made to be built on the meta device, and are left out."""
    for prefix, module in Module.named_modules(model):
        is_safe = type(module).__module__.startswith("transformers.")
        if not is_safe and not _compat.checkpoints.derives_tensors(module):
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    yield f"{prefix}.{name}".lstrip(".")


class Replacements:
    """A context in which the target has no meta tensors. An error puts all old tensors back."""

    def __init__(
        self,
        target: Target,
        found: Survey,
        device: torch.device | None,
        dtype_of: Callable[[str, torch.dtype], torch.dtype],
    ) -> None:
        self._target, self._found, self._device, self._dtype_of = target, found, device, dtype_of
        self._old: list[tuple[Module, str, torch.Tensor]] = []
        self._surveyed = 0
        self._storages: dict[tuple[int, torch.dtype], tuple[Any, torch.UntypedStorage]] = {}
        #: By its id, each new tensor that has no values yet, with its name.
        self.empty: dict[int, tuple[str, torch.Tensor]] = {}

    def __enter__(self) -> "Replacements":
        places = list(self._places())
        if on_meta := [path for path, _, _, tensor in places if tensor.is_meta]:
            if self._device is None or not isinstance(self._target, Module):
                raise RuntimeError(
                    f"These tensors are on the meta device, where nothing can be loaded: "
                    f"{quoted(on_meta)}. Pass a module, and with device= where to make them."
                )
            if lost := list(_meta_attributes(self._target)):
                raise RuntimeError(
                    f"These tensors of the meta device are neither parameters nor buffers, so no "
                    f"file gives them values: {quoted(lost)}. Make them on a real device."
                )
            self._make_real(places, self._device)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for module, name, tensor in reversed(self._old) if kind is not None else ():
            setattr(module, name, tensor)

    def survey(self) -> Survey:
        """The target as it is now."""
        if self._surveyed != len(self._old):
            self._found, self._surveyed = survey(self._target), len(self._old)
        return self._found

    def replace(self, module: Module, name: str, tensor: torch.Tensor) -> None:
        self._old.append((module, name, getattr(module, name)))
        setattr(module, name, tensor)

    def untie(self, module: Module, name: str) -> None:
        """Gives this one name a tensor of its own, which has no values yet."""
        old = getattr(module, name)
        self.replace(module, name, _like(old, torch.empty_like(old)))

    def _places(self) -> Iterator[tuple[str, Any, str, torch.Tensor]]:
        if not isinstance(self._target, Module):
            yield from ((key, None, key, tensor) for key, tensor in self._target.items())
            return
        for prefix, module in Module.named_modules(self._target):
            for name, tensor in _compat.checkpoints.tensors_in(module).items():
                yield f"{prefix}.{name}".lstrip("."), module, name, tensor

    def _make_real(self, places: list[Any], device: torch.device) -> None:
        made: dict[int, torch.Tensor] = {}
        try:
            for path, module, name, old in places:
                # Accelerate's init_empty_weights() leaves the buffers on the CPU.
                follows = old.is_cpu and not isinstance(old, Parameter) and device.type != "cpu"
                if id(old) not in made and old.is_meta:
                    new = made[id(old)] = _like(old, self._empty_like(path, old, device))
                    self.empty[id(new)] = path, new
                elif id(old) not in made and follows:
                    made[id(old)] = old.to(device)
                if id(old) in made:
                    self.replace(module, name, made[id(old)])
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def _empty_like(self, path: str, old: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Views of one storage stay that."""
        dtype = self._dtype_of(path, old.dtype)
        if is_sharded(old) or type(old) not in (torch.Tensor, Parameter) or dtype != old.dtype:
            return torch.empty_like(old.detach(), device=device, dtype=dtype)
        storage = old.untyped_storage()
        if (key := (id(storage), dtype)) not in self._storages:
            self._storages[key] = storage, torch.UntypedStorage(storage.nbytes(), device=device)
        place = old.storage_offset(), old.shape, old.stride()
        return torch.empty(0, dtype=dtype, device=device).set_(self._storages[key][1], *place)
