"""A file's tensors before they are read, and the queue of the copies that are asked of them."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from ... import _compat
from ..._devices import CPU
from ..filling import Footprint, can_fill, fill, fill_or_copy, footprint_of
from ..outline import Outline, Stored
from .sharded import is_sharded, parts_of


class Unread:
    """Stands for a tensor in a state dict. `load_state_dict` asks for its shape, and copies it.

    Any other use reads it.
    """

    is_meta = False

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self.queue: CopyQueue | None = None
        self.flushes = False

    def copied_by(self, queue: "CopyQueue", flushes: bool) -> "Unread":
        """The same value, whose copy joins the queue. With `flushes`, the queue is then emptied."""
        value = object.__new__(type(self))
        vars(value).update(vars(self), queue=queue, flushes=flushes)
        return value

    def read(self, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor that does not depend on the file."""
        raise NotImplementedError

    def write_to(self, target: torch.Tensor, queue: "CopyQueue") -> None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and args[1].queue is not None:
            target, value = args
            value.write_to(target, value.queue)
            if value.flushes:
                value.queue.flush()
            return target
        return func(*(x.read() if isinstance(x, Unread) else x for x in args), **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.read(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.read()[index]


class Saved(Unread):
    """A tensor of an outline."""

    def __init__(self, tensor: torch.Tensor, outline: Outline) -> None:
        super().__init__(tensor.shape)
        self.tensor, self.outline = tensor, outline

    def read(self, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        return read_together([self], device, dtype)[0]

    def write_to(self, target: torch.Tensor, queue: "CopyQueue") -> None:
        if is_sharded(target):
            queue.add_sharded(target, self)
        else:
            queue.add(target, self.tensor, self.outline.find(self.tensor))


class Kept(Unread):
    """Stands for a tensor of the target that needs no value of its own."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.shape)
        self.tensor = tensor

    def read(self, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.tensor.detach()

    def write_to(self, target: torch.Tensor, queue: "CopyQueue") -> None:
        pass


def values_of(content: Any, outline: Outline) -> Any:
    """The content, with an unread value for each plain tensor in it."""
    if not isinstance(content, Mapping):
        return content
    state = _compat.checkpoints.with_versions(OrderedDict(), [content])
    for key, value in content.items():
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu
        is_dense = is_plain and value.layout == torch.strided and not value.is_quantized
        state[key] = Saved(value, outline) if is_dense and not value.is_nested else value
    return state


def read_together(values: list[Saved], device: torch.device, dtype: Any) -> list[torch.Tensor]:
    tensors = [torch.empty_like(x.tensor, device=device, dtype=dtype) for x in values]
    jobs = zip(tensors, values, strict=True)
    fill_or_copy((into, x.tensor.detach(), x.outline.find(x.tensor)) for into, x in jobs)
    return tensors


def read_all(state: dict[Any, Any], keys: Iterable[Any]) -> None:
    """Replaces these values by what `torch.load` gives, apart from files that may change later."""
    to_copy = {}
    for key in keys:
        if is_sharded(value := state[key]):
            continue  # PyTorch cannot copy a shard that is a view.
        if not isinstance(value, Unread):
            to_copy[key] = value
        elif not isinstance(value, Saved):
            state[key] = value.read()
        else:
            (to_copy if value.outline.mapped else state)[key] = value.tensor
    state.update(copy.deepcopy(to_copy))


class CopyQueue:
    """Collects copies, so that the engine makes many at once. The result is that of their order."""

    def __init__(self) -> None:
        self._jobs: list[tuple[Footprint, torch.Tensor, Stored]] = []
        self._sharded: list[tuple[torch.Tensor, Saved]] = []

    def add_sharded(self, target: torch.Tensor, value: Saved) -> None:
        """Its memory is looked up at the flush, since FSDP's hooks may replace that meanwhile."""
        self._sharded.append((target, value))

    def add(self, target: torch.Tensor, saved: torch.Tensor, stored: Stored | None) -> None:
        place = footprint_of(target)
        may_write = not target.is_inference() or torch.is_inference_mode_enabled()
        if (
            place is not None
            and stored is not None
            and may_write
            and can_fill(target, place, saved)
        ):
            self._jobs.append((place, target, stored))
            return
        if place is None or any(_may_overlap(place, job[0]) for job in self._jobs):
            self.flush()
        with torch.no_grad():
            target.copy_(saved)

    def flush(self) -> None:
        sharded, self._sharded = self._sharded, []
        for target, value in sharded:
            for part, index in parts_of(target):
                self.add(part, saved := value.tensor[index], value.outline.find(saved))
            torch.autograd.graph.increment_version(target)
        jobs, self._jobs = self._jobs, []
        last = {job[0]: job for job in jobs}  # Of a tied tensor's values, the last one wins.
        alone = set(apart(last))
        fill(last[place][1:] for place in alone)
        for place, target, stored in jobs:
            if place not in alone:
                target.detach().copy_(stored.tensor)
        torch.autograd.graph.increment_version([target for _, target, _ in jobs])


def _may_overlap(one: Footprint, other: Footprint) -> bool:
    return one.gpu == other.gpu and one.begin < other.end and other.begin < one.end


def apart(identities: Iterable[Hashable]) -> list[Footprint]:
    """The footprints among the identities that surely share no byte with another."""
    places = sorted((x for x in identities if isinstance(x, Footprint)), key=lambda x: x[:2])
    is_apart, furthest = [True] * len(places), 0
    for index, place in enumerate(places[1:], start=1):
        reach = places[furthest]
        if place.gpu == reach.gpu and place.begin < reach.end:
            is_apart[index] = is_apart[furthest] = False
        if place.gpu != reach.gpu or place.end > reach.end:
            furthest = index
    return list(itertools.compress(places, is_apart))


def takes_unread(tensor: torch.Tensor) -> bool:
    """Whether copying to this tensor runs no code of a subclass."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_sharded(tensor)
