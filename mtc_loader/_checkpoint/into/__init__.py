"""Loads a checkpoint into a model.

The file's entries get the target's names, and are checked against it. The model's own
`load_state_dict` then runs, with its hooks and its result, over values that have not been read.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._devices import CPU
from ..outline import Outline
from ..shards import Shards
from . import hugging_face, names, peft
from .loading import load_state
from .replacements import Replacements
from .survey import Target, survey
from .values import values_of


def require_target(target: object) -> None:
    if isinstance(target, torch.nn.Module):
        return
    if not isinstance(target, Mapping):
        raise TypeError(f"target must be a module or a mapping, got {type(target).__name__}")
    for key, value in target.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"target[{key!r}] must be a tensor, got {type(value).__name__}")


def likely_device(target: Target) -> torch.device:
    """Guesses the target's device, and never raises, even if `parameters` is overridden."""
    with contextlib.suppress(Exception):
        tensors = target.parameters() if isinstance(target, torch.nn.Module) else target.values()
        return next(iter(tensors)).device
    return CPU


def write(
    target: Target,
    files: Shards,
    outlines: list[Outline],
    strict: bool,
    device: torch.device | None,
    rename: Callable[[Any], Any] | None,
) -> Any:
    found = survey(target)
    contents = [values_of(names.weights_of(each.content, found), each) for each in outlines]
    state, dropped = files.merge_with_gaps(contents)
    skipped = set()
    if rename is not None:
        new_names = {key: rename(key) for key in state}
        skipped = {key for key, name in new_names.items() if name is None}
        state = names.renamed(state, new_names.get)
        skipped -= state.keys()
        dropped = {rename(key): error for key, error in dropped.items()}
    model = names.unwrapped(target)
    with Replacements(target, found, device, hugging_face.dtypes_of(model)) as replacements:
        load = functools.partial(load_state, target, replacements, dropped, strict)
        if peft.is_adapter_of(model, state, found, files):
            return peft.load_adapter(model, state, found, load)
        return load(*hugging_face.converted(model, state, found, replacements, skipped))
