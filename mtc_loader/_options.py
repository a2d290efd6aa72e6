"""Declares, checks and documents every option.

An option is one field below. The functions that take `**options` get their signatures, their
docstrings and their checks from it, and the extension reads a copy option by the same name.
"""

import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, get_args

import numpy as np
import torch

from ._extension import _C
from ._paths import PADDED_SIZES

MAX_DEPTH = 1024
#: How many batches are in flight where the user has given no depth.
USUAL_DEPTH = 2
SHAPING = ("dtype", "transform", "out")
_LARGEST_SIZE = 1 << 40  # No array is larger, so a larger option means the same.

#: Every option of one kind, checked.
Settings = dict[str, Any]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def positive_int(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return operator.index(value)


def key_set(name: str, keys: Iterable[Hashable]) -> frozenset[Hashable]:
    if isinstance(keys, (str, bytes)):
        return frozenset([keys])
    try:
        return frozenset(keys)
    except TypeError as error:
        raise TypeError(f"{name} must hold dict keys or field names, got {keys!r}") from error


def _size(name: str, value: Any) -> int:
    return min(positive_int(name, value), _LARGEST_SIZE)


def _depth(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if positive_int(name, value) > MAX_DEPTH:
        raise ValueError(f"{name} must be at most {MAX_DEPTH}, got {value}")
    return operator.index(value)


def flag(name: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, (int, np.bool_)) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _choice(name: str, value: Any) -> bool | None:
    if value not in (None, True, False):
        raise TypeError(f"{name} must be True, False or None, got {value!r}")
    return None if value is None else bool(value)


def casts(name: str, value: Any) -> torch.dtype | frozenset[tuple[Hashable, torch.dtype]] | None:
    """A mapping becomes a set of its items, which can be hashed, and checked again."""
    if value is None or isinstance(value, torch.dtype):
        return value
    if not isinstance(value, (Mapping, frozenset)):
        raise TypeError(f"{name} must be a torch.dtype or a mapping to them, got {value!r}")
    rules = dict(value)
    for key, dtype in rules.items():
        if isinstance(key, np.dtype) or (isinstance(key, type) and issubclass(key, np.generic)):
            raise TypeError(f"{name} knows an array by its torch.dtype, and not by {key!r}")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{name}[{key!r}] must be a torch.dtype, got {dtype!r}")
    if any(key is torch.int64 or not isinstance(key, torch.dtype) for key in rules):
        rules[str(PADDED_SIZES)] = torch.int64  # A Padded that is copied again keeps its sizes.
    return frozenset(rules.items())


def cast_keys(settings: Settings) -> set[Hashable]:
    """The names and positions in the `dtype` option, each of which should match something."""
    rules = settings["dtype"] if isinstance(settings["dtype"], frozenset) else ()
    return {key for key, _ in rules if not isinstance(key, torch.dtype) and key != PADDED_SIZES}


def _function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, got {value!r}")
    return value


def _anything(_name: str, value: Any) -> Any:
    return value


class Option(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    doc: str


class Options(TypedDict, total=False):
    """The options of one copy."""

    use_pinned_staging: Annotated[
        bool,
        Option(True, flag, "Upload through pinned memory of ours, and pin GPU-to-CPU results."),
    ]
    pack_cpu_tensors: Annotated[
        bool, Option(True, flag, "Let tensors of up to 256 KiB share their copies.")
    ]
    min_packed_alignment_bytes: Annotated[
        int,
        Option(
            16,
            _size,
            "With `independent_outputs=False`, a packed output's offset in its storage is a "
            "multiple of this, rounded up to a multiple of its element size.",
        ),
    ]
    max_packed_chunk_bytes: Annotated[
        int, Option(32 * 1024 * 1024, _size, "The most that one packed buffer holds.")
    ]
    independent_outputs: Annotated[
        bool,
        Option(
            True,
            flag,
            "Give every output an allocation of its own, as `.to()` does. With False, small ones "
            "are views of shared buffers, which is faster.",
        ),
    ]
    contiguous: Annotated[
        bool, Option(False, flag, "Make outputs row-major, in place of the strides of `.to()`.")
    ]
    exclude: Annotated[
        Iterable[Hashable],
        Option((), key_set, "Dict keys and field names, at any depth, whose values stay as is."),
    ]
    convert_numpy: Annotated[bool, Option(True, flag, "Turn numeric NumPy arrays into tensors.")]
    dtype: Annotated[
        torch.dtype | Mapping[Any, torch.dtype] | None,
        Option(
            None,
            casts,
            "One dtype for the floating-point leaves, or a mapping. Its keys are dtypes of "
            "leaves, positions in a batch that is a list or a tuple, or dict keys and field names "
            "at any depth, of which the nearest wins.",
        ),
    ]


class ReadingOptions(Options, total=False):
    """The options of a stream of copies, but for those that change the type of a batch."""

    depth: Annotated[
        int | None,
        Option(
            None,
            _depth,
            "For a DataLoader with workers, how many finished batches are uploaded ahead, where "
            "None means 2. Any other source is read so many batches ahead, so that its code runs "
            "early, and None reads it on demand. In a trainer, that takes `background=True`.",
        ),
    ]
    background: Annotated[
        bool | None,
        Option(
            None,
            _choice,
            "True reads the source ahead on a thread of ours, and False never uses one. With None, "
            "`depth` does, except for a list, a DataLoader, or one of several ranks. A DataLoader "
            "with workers is always read on the caller's thread.",
        ),
    ]
    pack_in_workers: Annotated[
        bool, Option(True, flag, "Have a DataLoader's workers send each batch as one block.")
    ]
    track_state: Annotated[
        bool,
        Option(
            True,
            flag,
            "Keep the source's `state_dict()` for each batch that is read ahead. If false, it is "
            "never asked for, and `state_dict()` raises an error.",
        ),
    ]
    continues: Annotated[
        bool | None,
        Option(
            None,
            _choice,
            "Whether the loop after a `break` goes on with the same iterator, and with what was "
            "read ahead. None does so for a plain iterator, and warns of a possible loss.",
        ),
    ]


class PrefetchOptions(ReadingOptions, total=False):
    """The options of a stream of copies."""

    transform: Annotated[
        Callable[[Any], Any] | None,
        Option(
            None,
            _function,
            "Is called in `next()` with each batch on the device, in the current stream. What it "
            "returns is delivered.",
        ),
    ]
    out: Annotated[
        Any,
        Option(
            None,
            _anything,
            "Tensors on the device, in the structure of a batch. `next()` writes each batch into "
            "them, and delivers them in place of its own.",
        ),
    ]


@functools.cache
def _declared(kind: type) -> dict[str, tuple[Any, Option]]:
    """The type and the declaration of each option."""
    fields = {name: get_args(field) for name, field in kind.__annotations__.items()}
    return {name: (hint, option) for name, (hint, option) in fields.items()}


def check(kind: type, given: Mapping[str, Any], caller: str = "mtc_loader") -> Settings:
    declared = _declared(kind)
    for name in given:
        if name not in declared:
            raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}")
    return {
        name: option.check(name, given.get(name, option.default))
        for name, (_, option) in declared.items()
    }


def stored(settings: Settings) -> Settings:
    """A prefetcher's options for a pickle."""
    return {"format": 3, **settings}


def restored(pickled: Mapping[str, Any]) -> Settings:
    """The options of a pickle. In one without a format number, old defaults become today's."""
    options = {name: value for name, value in pickled.items() if name not in ("device", "format")}
    if "format" not in pickled:
        options["independent_outputs"] = True
        options["depth"] = None if options["depth"] == USUAL_DEPTH else options["depth"]
    return check(PrefetchOptions, options)


def changes_batches(settings: Settings) -> bool:
    """Whether a run without us would give the step other batches."""
    return any(settings[name] is not None for name in SHAPING)


def only(kind: type, settings: Settings) -> Settings:
    return {name: settings[name] for name in _declared(kind)}


def takes(kind: type, **defaults: Any) -> Callable[[FunctionT], FunctionT]:
    """Spells `**options` out for `help()` and `inspect`. They join the docstring's Args."""

    def spell_out(function: FunctionT) -> FunctionT:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        head, heading, tail = inspect.cleandoc(function.__doc__ or "").partition("\n\nRaises:")
        lines = [head]
        for name, (hint, option) in _declared(kind).items():
            default = defaults.get(name, option.default)
            parameters.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint
                )
            )
            text = f"    {name}: {option.doc} The default is {default!r}."
            lines += textwrap.wrap(text, 96, subsequent_indent=" " * 8)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines) + heading + tail
        return function

    return spell_out


@functools.cache
def default_spec(device: torch.device, always_copy: bool, pins: bool = False) -> _C.Spec:
    return _C.Spec(device, always_copy, check(Options, {}), pins)
