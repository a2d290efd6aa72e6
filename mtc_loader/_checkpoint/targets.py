"""What `load_state_dict` would write, and where the user's code would run meanwhile."""

import enum
import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _compat
from .filling import Footprint, footprint_of


class FillTime(enum.Enum):
    """When a tensor may be filled, so that the user's code meets it as it would without us."""

    BEFORE = "Its own module's set_extra_state() follows its loading."
    AFTER = "No code of the user's follows its loading."
    PLAINLY = "Only load_state_dict() may write it."


@dataclass
class Survey:
    """A target's tensors and hooks. A hook is assumed to touch only its own module's tree."""

    #: The target's tensors by key, in the order of their loading.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    fill_times: dict[str, FillTime] = field(default_factory=dict)
    extra_states: list[str] = field(default_factory=list)
    #: Keys that a checkpoint may lack.
    optional: set[str] = field(default_factory=set)
    #: The prefixes of the modules that have hooks, and of submodules that are None.
    hooked: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    def ties(self) -> dict[Hashable, list[str]]:
        """The names of each tensor, by its `identity_of`."""
        groups: dict[Hashable, list[str]] = {}
        for key, tensor in self.tensors.items():
            groups.setdefault(identity_of(tensor), []).append(key)
        return groups


def identity_of(tensor: torch.Tensor) -> Footprint | int:
    return footprint_of(tensor) or id(tensor)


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


def survey(target: torch.nn.Module | Mapping[str, torch.Tensor], state: Any) -> Survey:
    if not isinstance(target, torch.nn.Module):
        return Survey(dict(target), dict.fromkeys(target, FillTime.AFTER))
    found = Survey()
    if (
        not _compat.checkpoints.loads_as_stock(target)
        or torch.__future__.get_swap_module_params_on_conversion()
    ):
        found.hooked = ("",)
    _visit(target, "", state, found, follows_code=False)
    return found


def _visit(
    module: torch.nn.Module, prefix: str, state: Any, found: Survey, follows_code: bool
) -> None:
    loading = _compat.checkpoints.loading_of(module, prefix, state)
    if loading.is_hooked:
        found.hooked += (prefix,)
    fill_time = FillTime.AFTER
    if loading.extra_state is not None:
        found.extra_states.append(loading.extra_state)
        fill_time, follows_code = FillTime.PLAINLY if follows_code else FillTime.BEFORE, True
    found.tensors |= loading.tensors
    found.fill_times |= dict.fromkeys(
        loading.tensors, FillTime.PLAINLY if prefix.startswith(found.hooked) else fill_time
    )
    found.optional |= loading.optional
    for name, child in loading.children.items():
        if child is None:
            found.ignored += (f"{prefix}{name}.",)
        else:
            _visit(child, f"{prefix}{name}.", state, found, follows_code)
