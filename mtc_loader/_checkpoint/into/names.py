"""Gives a file's entries the target's names, and says what would fit where none does."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ... import _compat
from .survey import Survey, Target

_MOST_LISTED = 5


def listed(sentences: Sequence[str], separator: str = ", ") -> str:
    """A few of them, and the count of the rest."""
    rest = len(sentences) - _MOST_LISTED
    return separator.join([*sentences[:_MOST_LISTED], *[f"and {rest} more"] * (rest > 0)])


def quoted(keys: Sequence[Any]) -> str:
    return listed([f'"{key}"' for key in keys])


def unwrapped(target: Target) -> Target:
    """The model inside torch.compile, DDP and activation checkpointing."""
    while isinstance(target, torch.nn.Module):
        if (name := _compat.checkpoints.wrapped_child(target)[0]) is None:
            break
        target = getattr(target, name)
    return target


def weights_of(content: Any, found: Survey) -> Any:
    """The model's weights, which a training checkpoint keeps under one of two names."""
    if not isinstance(content, Mapping):
        return content
    if isinstance(content.get("state_dict"), Mapping):
        return content["state_dict"]
    is_inside = isinstance(content.get("model"), Mapping) and not any(map(found.expects, content))
    return content["model"] if is_inside else content


def renamed(state: Mapping[Any, Any], rename: Callable[[Any], Any]) -> dict[Any, Any]:
    """The entries under their new names, without those whose name is None."""
    origins: dict[Any, Any] = {}
    for key in state:
        if (name := rename(key)) is not None and origins.setdefault(name, key) is not key:
            raise ValueError(f"the file's {origins[name]!r} and {key!r} would both fill {name!r}")
    result = OrderedDict((name, state[key]) for name, key in origins.items())
    _compat.checkpoints.move_versions(state, result, dict(_moves_of_modules(origins)))
    return result


def _moves_of_modules(origins: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    """The old and the new name of each module, as far as the keys of its tensors show them."""
    for name, key in origins.items():
        old, new = str(key), str(name)
        while old != new and old and new and old.rpartition(".")[2] == new.rpartition(".")[2]:
            old, new = old.rpartition(".")[0], new.rpartition(".")[0]
            yield old, new


def inside_wrappers(state: dict[Any, Any], found: Survey) -> dict[Any, Any]:
    """A wrapped model takes the plain model's file too."""
    names = found.by_plain_name
    if all(key in found.tensors or names.get(key, key) == key for key in state):
        return state
    return renamed(state, lambda key: key if key in found.tensors else names.get(key, key))


def what_would_fit(state: Mapping[Any, Any], found: Survey) -> str | None:
    """The cure for a file of which no key is used, if a prefix or one of its entries would fit."""
    for key, value in state.items():
        if isinstance(value, Mapping) and any(map(found.expects, value)):
            return (
                f'Its entry "{key}" would fit. Pass load(f, "cpu")["{key}"] to load_state_dict().'
            )
    shapes = {str(key): getattr(value, "shape", None) for key, value in state.items()}
    wanted = {key: x.shape for key, x in found.tensors.items() if not _is_lazy(x)}
    wanted |= {name: wanted[key] for name, key in found.by_plain_name.items() if key in wanted}
    if (prefix := _commonest_prefix(shapes, wanted)) is not None:
        cure = f'rename=lambda key: key.removeprefix("{prefix}")'
        return f'Its keys would fit without the prefix "{prefix}". Pass {cure}.'
    if (prefix := _commonest_prefix(wanted, shapes)) is not None:
        cure = f'rename=lambda key: "{prefix}" + key'
        return f'Its keys would fit with the prefix "{prefix}". Pass {cure}.'
    return None


def _is_lazy(tensor: torch.Tensor) -> bool:
    return bool(torch.nn.parameter.is_lazy(tensor))


def _commonest_prefix(longer: dict[Any, Any], shorter: dict[Any, Any]) -> str | None:
    prefixes = Counter(
        key[: place + 1]
        for key, shape in longer.items()
        if isinstance(key, str) and shape is not None
        for place, letter in enumerate(key)
        if letter == "." and shorter.get(key[place + 1 :]) == shape
    )
    return max(prefixes, key=prefixes.__getitem__, default=None)
