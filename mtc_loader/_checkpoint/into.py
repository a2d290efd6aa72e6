"""Loads a checkpoint into a model.

The model's own `load_state_dict` still runs, with its hooks and its result. In place of each value
that the engine fills, it is given the model's own tensor, and copying that to itself does nothing.
"""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._devices import CPU
from .filling import can_fill, fill, fill_or_copy
from .outline import Outline, Stored
from .targets import FillTime, Survey, apart, identity_of, survey

Target = torch.nn.Module | Mapping[str, torch.Tensor]


class _Mismatches(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    #: By its key, a sentence for each value that its tensor cannot take.
    wrong: dict[str, str]

    def errors(self, strict: bool, but_under: tuple[str, ...] = ()) -> list[str]:
        """The sentences of the error. They begin as PyTorch's do, since programs match those."""
        lists = {"Missing": self.missing, "Unexpected": self.unexpected} if strict else {}
        sentences = []
        for kind, keys in lists.items():
            if quoted := [f'"{key}"' for key in keys if not str(key).startswith(but_under)]:
                sentences.append(f"{kind} key(s) in state_dict: {', '.join(quoted)}.")
        wrong = (x for key, x in self.wrong.items() if not str(key).startswith(but_under))
        return [*sentences, *wrong]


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
        if type(first := next(iter(tensors))) in (torch.Tensor, torch.nn.Parameter):
            return first.device
    return CPU


def weights_of(content: Any) -> Any:
    """The model's weights, which Lightning and timm keep under "state_dict" in a checkpoint."""
    inner = content.get("state_dict") if isinstance(content, Mapping) else None
    return inner if isinstance(inner, Mapping) else content


def write(target: Target, saved: Mapping[str, Any], outlines: list[Outline], strict: bool) -> Any:
    state = _compat.checkpoints.with_versions(OrderedDict(saved), [saved])
    found = survey(target, state)
    ties = found.ties()
    for names in ties.values():
        if len(names) > 1 and (given := [name for name in names if name in state]):
            state.update({name: state[given[-1]] for name in names if name not in given})
    mismatches = _mismatches_of(found, state)
    if errors := mismatches.errors(strict, but_under=found.hooked):
        heading = f"Error(s) in loading state_dict for {type(target).__name__}, which is unchanged:"
        raise RuntimeError("\n\t".join([heading, *errors]))
    # A hook may mend the other mismatches, or rename a key whose shape then does not fit. If the
    # load fails for that, the tensors are put back as they were.
    unread = {key for key in mismatches.unexpected if not str(key).startswith(found.hooked)}
    may_fail = bool(mismatches.errors(strict)) or len(unread) < len(mismatches.unexpected)
    fill_times = (FillTime.AFTER,) if may_fail else (FillTime.BEFORE, FillTime.AFTER)
    fast = _choose(found, ties, fill_times, state, outlines)
    if len(fast) == len(state) == len(found.tensors) and not (found.hooked or found.extra_states):
        # load_state_dict() would find nothing to do, and takes long over that.
        fill((found.tensors[names[0]], fast[names[0]]) for names in ties.values())
        torch.autograd.graph.increment_version(list(found.tensors.values()))
        return _result([], [])
    # set_extra_state() may add a submodule that reads them after all.
    keepers = tuple(key[: key.rfind(".") + 1] for key in found.extra_states)
    unread = {key for key in unread if not str(key).startswith(keepers)}
    _detach_from_files(state, state.keys() - fast.keys() - unread, outlines)
    state.update({key: found.tensors[key] for key in fast})
    _fill(found, {key: x for key, x in fast.items() if found.fill_times[key] is FillTime.BEFORE})
    at_risk = (
        tensor
        for key, tensor in found.tensors.items()
        if key not in fast and (key in state or key.startswith(found.hooked))
    )
    with _undone_on_error(at_risk if may_fail else ()):
        result = _load_plainly(target, state, strict, mismatches)
    late = {key: x for key, x in fast.items() if found.fill_times[key] is FillTime.AFTER}
    # set_extra_state() may have replaced what is inside its module.
    _fill(survey(target, state) if found.extra_states else found, late)
    return result


def _mismatches_of(found: Survey, state: Mapping[str, Any]) -> _Mismatches:
    expected = dict.fromkeys([*found.tensors, *found.extra_states])
    missing = [key for key in expected if key not in state and key not in found.optional]
    unexpected = [x for x in state if x not in expected and not str(x).startswith(found.ignored)]
    wrong = {}
    for key, tensor in found.tensors.items():
        if key not in state or torch.nn.parameter.is_lazy(tensor):
            continue
        if not torch.overrides.is_tensor_like(state[key]):
            wrong[key] = f"{key} is no tensor in the file, but {type(state[key]).__name__}."
        elif (shape := state[key].shape) != tensor.shape and (shape, tensor.ndim) != ((1,), 0):
            wrong[key] = f"size mismatch for {key}: the file has {shape}, the model {tensor.shape}."
    return _Mismatches(missing, unexpected, wrong)


def _choose(
    found: Survey,
    ties: dict[Hashable, list[str]],
    fill_times: tuple[FillTime, ...],
    state: Mapping[str, Any],
    outlines: list[Outline],
) -> dict[str, Stored]:
    """The keys that the engine fills. Of a tensor's names the last one wins, as it does plainly."""
    fast: dict[str, Stored] = {}
    homes = {id(value): each for each in outlines for value in weights_of(each.content).values()}
    for place in apart(ties):
        *others, key = names = ties[place]
        fill_time, tensor, saved = found.fill_times[key], found.tensors[key], state.get(key)
        if (
            saved is None
            or fill_time not in fill_times
            or (stored := homes[id(saved)].find(saved)) is None
        ):
            continue
        # An inference tensor or a wrong shape is left to load_state_dict(), which refuses it.
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            continue
        if any(getattr(state[name], "shape", None) != place.shape for name in others):
            continue
        if all(found.fill_times[name] is fill_time for name in others) and can_fill(
            tensor, place, saved
        ):
            fast.update(dict.fromkeys(names, stored))
    return fast


def _detach_from_files(state: dict[str, Any], keys: set[str], outlines: list[Outline]) -> None:
    """Copies these values out of the mapped files, which may change while user code keeps them."""
    mapped = {id(x) for each in outlines if each.mapped for x in weights_of(each.content).values()}
    state.update(copy.deepcopy({key: state[key] for key in keys if id(state[key]) in mapped}))


def _fill(found: Survey, chosen: dict[str, Stored]) -> None:
    pairs = [(x, chosen[key]) for key, x in found.tensors.items() if key in chosen]
    fill_or_copy({identity_of(x): (x, stored.tensor, stored) for x, stored in pairs}.values())


def _load_plainly(target: Target, state: Any, strict: bool, mismatches: _Mismatches) -> Any:
    if isinstance(target, torch.nn.Module):
        return target.load_state_dict(state, strict=strict)
    with torch.no_grad():
        for key in filter(state.__contains__, target):
            target[key].copy_(state[key].reshape(()) if target[key].ndim == 0 else state[key])
    return _result(mismatches.missing, mismatches.unexpected)


def _result(missing: list[str], unexpected: list[str]) -> Any:
    return type(torch.nn.Module().load_state_dict({}))(missing, unexpected)


@contextlib.contextmanager
def _undone_on_error(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    known = [x for x in tensors if not torch.nn.parameter.is_lazy(x) and not x.is_meta]
    before = [x.detach().to("cpu", copy=True) for x in known]
    try:
        yield
    except Exception:
        with torch.no_grad():
            for tensor, values in zip(known, before, strict=True):
                if tensor.shape == values.shape:
                    tensor.copy_(values)
        raise
