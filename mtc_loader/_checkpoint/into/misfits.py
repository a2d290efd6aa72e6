"""Finds what a file lacks, or has too much of, before anything is written."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..filling import footprint_of, identity_of
from .names import listed, quoted
from .sharded import is_partial
from .survey import Survey
from .values import Kept, Unread


class Misfits(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    #: By its key, a sentence for each value that its tensor cannot take.
    wrong: dict[str, str]

    def outside(self, found: Survey) -> "Misfits":
        """Those that no code of the model's can mend."""

        def is_final(key: Any) -> bool:
            inside = (x for x in found.replaceable if str(key).startswith(x))
            in_child = any("." in str(key)[len(prefix) :] for prefix in inside)
            return not in_child and not str(key).startswith(found.hooked)

        wrong = {key: sentence for key, sentence in self.wrong.items() if is_final(key)}
        missing, unexpected = ([*filter(is_final, x)] for x in (self.missing, self.unexpected))
        return Misfits(missing, unexpected, wrong)

    def errors(self, strict: bool) -> list[str]:
        """The sentences of the error. They begin as PyTorch's do, since programs match those."""
        lists = {"Missing": self.missing, "Unexpected": self.unexpected} if strict else {}
        sentences = [f"{kind} key(s) in state_dict: {quoted(x)}." for kind, x in lists.items() if x]
        return sentences + [listed(list(self.wrong.values()), "\n\t")] * bool(self.wrong)


def misfits_of(found: Survey, state: Mapping[str, Any]) -> Misfits:
    expected = dict.fromkeys([*found.tensors, *found.extra_states])
    optional = {key for key in found.counters if _compat.checkpoints.predates_counter(state, key)}
    missing = [key for key in expected if key not in state and key not in optional]
    unexpected = [x for x in state if x not in expected and not str(x).startswith(found.ignored)]
    wrong = {}
    for key, tensor in found.tensors.items():
        if key not in state or torch.nn.parameter.is_lazy(tensor):
            continue
        if not isinstance(state[key], Unread) and not torch.overrides.is_tensor_like(state[key]):
            wrong[key] = f"{key} is no tensor in the file, but {type(state[key]).__name__}."
        elif (shape := state[key].shape) != tensor.shape and (shape, tensor.ndim) != ((1,), 0):
            wrong[key] = f"size mismatch for {key}: the file has {shape}, the model {tensor.shape}."
        elif is_partial(tensor):
            wrong[key] = f"{key} is a partial DTensor, whose ranks' values a file cannot give."
    return Misfits(missing, unexpected, wrong)


def complete(state: dict[str, Any], found: Survey, excused: Collection[str]) -> None:
    """Adds an entry for each tensor that is tied to a given one, lies inside one, or is excused."""
    absent = [key for key in found.tensors if key not in state]
    if not absent:
        return
    given = {key: tensor for key, tensor in found.tensors.items() if key in state}
    values: dict[Hashable, Any] = {identity_of(x): state[key] for key, x in given.items()}
    solid = [place for x in given.values() if (place := footprint_of(x)) and place.is_solid]
    for key in absent:
        tensor = found.tensors[key]
        if identity_of(tensor) in values:
            state[key] = values[identity_of(tensor)]
        elif key in excused or (
            (place := footprint_of(tensor)) and any(map(place.lies_inside, solid))
        ):
            state[key] = Kept(tensor)
