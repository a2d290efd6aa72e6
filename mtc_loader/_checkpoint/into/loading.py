"""Checks a state against the target, and then has `load_state_dict` ask for each copy."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ... import _compat
from . import names
from .misfits import Misfits, complete, misfits_of
from .replacements import Replacements
from .sharded import is_sharded, local_of
from .survey import Survey, Target
from .values import CopyQueue, Kept, Saved, Unread, read_all, takes_unread


@dataclass
class Conventions:
    """What a model's library adds to the rules of `load_state_dict`."""

    #: Keys that the file may lack.
    excused: Collection[str] = ()
    #: Further keys that count as missing, by their names in the file.
    missing: Sequence[str] = ()
    #: Runs once the checks have passed. It gives values to tensors that no file holds.
    prepare: Callable[[], None] = lambda: None
    #: The tensors that it has to give values to, by their ids.
    prepared: dict[int, torch.Tensor] = field(default_factory=dict)


def load_state(
    target: Target,
    replacements: Replacements,
    dropped: Mapping[Any, Exception],
    strict: bool,
    state: dict[Any, Any],
    conventions: Conventions,
) -> Any:
    """`dropped` has the error for each key that an index lists in vain. A tie excuses it."""
    found = replacements.survey()
    state = names.inside_wrappers(state, found)
    _require_a_used_key(target, state, found)
    complete(state, found, conventions.excused)
    for key, error in dropped.items():
        if key is not None and found.by_plain_name.get(key, key) not in state:
            raise error
    misfits = misfits_of(found, state)
    final = misfits.outside(found)
    if errors := final._replace(missing=[*final.missing, *conventions.missing]).errors(strict):
        _refuse(target, errors)
    # The model's code may mend the other misfits, or rename a key whose shape then does not fit. If
    # the load fails for that, the tensors are put back as they were.
    may_fail = bool(misfits.errors(strict)) or misfits.unexpected != final.unexpected
    awaited = _check_empty(target, replacements, found, state, conventions, final)
    written = [*found.tensors.values(), *conventions.prepared.values()]
    at_risk = [x for x in written if id(x) not in replacements.empty]
    with _undone_on_error(at_risk if may_fail else ()):
        _prepare(target, replacements, conventions)
        result = _write(target, state, found, strict, misfits, set(final.unexpected))
        _require_written(target, awaited)
    if conventions.missing:
        result.missing_keys.extend(conventions.missing)
    return result


def _refuse(target: Target, sentences: list[str]) -> NoReturn:
    heading = f"Error(s) in loading state_dict for {type(target).__name__}, which is unchanged:"
    raise RuntimeError("\n\t".join([heading, *sentences]))


def _refuse_unfilled(target: Target, paths: list[str]) -> None:
    if paths:
        _refuse(target, [f"These tensors of the meta device get no values: {names.quoted(paths)}."])


def _require_a_used_key(target: Target, state: Mapping[Any, Any], found: Survey) -> None:
    is_used = any(found.expects(key) or str(key).startswith(found.hooked) for key in state)
    if not is_used and (cure := names.what_would_fit(state, found)) is not None:
        misfits = misfits_of(found, state)
        _refuse(target, [*misfits.errors(True), f"No key of the file is used. {cure}"])


#: A tensor that has no values, its name, and its version while it has none.
_Awaited = tuple[str, torch.Tensor, int | None]


def _check_empty(
    target: Target,
    replacements: Replacements,
    found: Survey,
    state: Mapping[Any, Any],
    conventions: Conventions,
    final: Misfits,
) -> list[_Awaited]:
    """Refuses new tensors that would stay empty, and returns those that a hook may yet fill."""
    if not replacements.empty:
        return []
    filled, undecided, missing = set(conventions.prepared), set(), set(final.missing)
    for key, tensor in found.tensors.items():
        if key in state and not (isinstance(state[key], Kept) and key in conventions.excused):
            filled.add(id(tensor))
        elif key in found.counters and key not in missing and id(tensor) in replacements.empty:
            filled.add(id(tensor.zero_()))
        elif key not in missing and key not in state:
            undecided.add(id(tensor))
    empty = {key: each for key, each in replacements.empty.items() if key not in filled}
    _refuse_unfilled(target, [path for key, (path, _) in empty.items() if key not in undecided])
    return [(path, x, _compat.tensors.version_of(x)) for path, x in empty.values()]


def _prepare(target: Target, replacements: Replacements, conventions: Conventions) -> None:
    empty = [each for key, each in replacements.empty.items() if key in conventions.prepared]
    awaited = [(path, x, _compat.tensors.version_of(x)) for path, x in empty]
    conventions.prepare()
    _require_written(target, awaited)


def _require_written(target: Target, awaited: list[_Awaited]) -> None:
    """A tensor that the model's code has replaced needs no values."""
    same = [x for x in awaited if x[2] is not None and _compat.tensors.version_of(x[1]) == x[2]]
    if same and isinstance(target, torch.nn.Module):
        held = {id(x) for m in target.modules() for x in _compat.checkpoints.tensors_in(m).values()}
        _refuse_unfilled(target, [path for path, x, _ in same if id(x) in held and x.numel()])


def _write(
    target: Target,
    state: dict[Any, Any],
    found: Survey,
    strict: bool,
    misfits: Misfits,
    unused: set[Any],
) -> Any:
    queue, flushes = CopyQueue(), _keys_before_code(found, state)

    def is_unread(key: Any) -> bool:
        """Only PyTorch's own code gets an unread value, except that no other fits a DTensor."""
        if not isinstance(state[key], Unread):
            return False
        tensor = found.tensors.get(key)
        is_hidden = not str(key).startswith(found.hooked) or is_sharded(tensor)
        return is_hidden and tensor is not None and takes_unread(tensor)

    read_all(state, [key for key in state if key not in unused and not is_unread(key)])
    for key, value in state.items():
        if isinstance(value, Unread):
            state[key] = value.copied_by(queue, flushes=key in flushes)
    if isinstance(target, torch.nn.Module) and (found.runs_code or _needs_torch(found, state)):
        result = target.load_state_dict(state, strict=strict)
    else:  # load_state_dict() would only make these copies, and takes long over that.
        with torch.no_grad():
            for key in filter(state.__contains__, found.tensors):
                tensor, value = found.tensors[key], state[key]
                tensor.copy_(value[0] if len(value.shape) > tensor.ndim else value)
        result = type(torch.nn.Module().load_state_dict({}))(misfits.missing, misfits.unexpected)
    queue.flush()
    return result


def _needs_torch(found: Survey, state: Mapping[Any, Any]) -> bool:
    """Whether a copy could fail, which `load_state_dict` reports in its own way."""
    return not all(
        isinstance(state[key], (Saved, Kept)) and not tensor.is_inference()
        for key, tensor in found.tensors.items()
        if key in state
    )


def _keys_before_code(found: Survey, state: Mapping[Any, Any]) -> set[Any]:
    """The keys after whose copy the user's code may run, and must find all earlier ones made."""
    keys: set[Any] = set()
    last = None
    for key in found.tensors if found.runs_code else ():
        last = (
            key if isinstance(state.get(key), Unread) and not key.startswith(found.hooked) else last
        )
        if key in found.before_code:
            keys.add(last)
    return keys | {key for key in state if str(key).startswith(found.hooked + found.replaceable)}


@contextlib.contextmanager
def _undone_on_error(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    known = [local_of(x) for x in tensors if not torch.nn.parameter.is_lazy(x)]
    before = [x.detach().to("cpu", copy=True) for x in known]
    try:
        yield
    except Exception:
        with torch.no_grad():
            for tensor, values in zip(known, before, strict=True):
                if tensor.shape == values.shape:
                    tensor.copy_(values)
        raise
