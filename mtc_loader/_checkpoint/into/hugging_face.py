"""Loads a Transformers model by the rules of `from_pretrained`, which the library is asked for."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ... import _compat
from ..._compat import transformers as library
from .fusions import Fused, Fusion
from .loading import Conventions
from .names import renamed
from .replacements import Replacements
from .survey import Survey
from .values import Saved


def dtypes_of(model: object) -> Callable[[str, torch.dtype], torch.dtype]:
    """The dtype in which to make a tensor. The library keeps some modules in float32."""
    if not library.is_model(model):
        return lambda _name, dtype: dtype
    return functools.partial(library.planned_dtype, model)


def converted(
    model: Any,
    state: dict[Any, Any],
    found: Survey,
    replacements: Replacements,
    skipped: Collection[Any],
) -> tuple[dict[Any, Any], Conventions]:
    """The state under the names of the plain model, and what else the library would do.

    One of its models inside another module has no files of its own, so only its ties and its
    buffers follow the library. `skipped` has the keys of the file that the user has left out.
    """
    inner = dict(_models_in(model, ""))
    if not inner:
        return state, Conventions()
    own, forgiven = found.by_plain_name, set[str]()
    if "" in inner and not all(key in own or found.expects(key) for key in state):
        state = _with_the_models_names(model, state, own)
    for prefix, each in inner.items():
        for group in library.tied_groups(each):
            names = [x for x in group if prefix + x in own and prefix + x not in skipped]
            values = {x: state.get(prefix + x, state.get(own[prefix + x])) for x in names}
            _follow_ties(each, values, replacements)
    found = replacements.survey()
    if "" in inner:
        absent = {name for name, key in own.items() if name not in state and key not in state}
        unknown = {key for key in state if isinstance(key, str) and not found.expects(key)}
        forgiven, stale = library.forgiven_keys(model, absent, unknown)
        for key in stale:
            del state[key]
    excused = {own[name] for name in forgiven}
    prepared = _without_values(inner.values(), found, excused, replacements)

    def prepare() -> None:
        for each in inner.values():
            library.initialize(each, set(prepared))

    return state, Conventions(excused, (), prepare, prepared)


def _models_in(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """The outermost of the library's models, each with the prefix of its plain names."""
    if library.is_model(module):
        yield prefix, module
    elif isinstance(module, torch.nn.Module) and library.is_imported():
        wrapped = _compat.checkpoints.wrapped_child(module)[0]
        for name, child in module.named_children():
            yield from _models_in(child, prefix if name == wrapped else f"{prefix}{name}.")


def _without_values(
    models: Collection[Any], found: Survey, excused: set[str], replacements: Replacements
) -> dict[int, torch.Tensor]:
    """By their ids, the tensors that the file does not fill and that may hold no values.

    Nothing marks what `to_empty()` leaves. So a buffer that is never saved counts as empty, unless
    its module was initialised and it has been written since it was allocated.
    """
    saved = set(map(id, found.tensors.values()))
    given = {id(x) for key, x in found.tensors.items() if key not in excused}
    chosen = {}
    for module in (x for model in models for x in model.modules()):
        was_initialized = library.was_initialized(module)
        for x in _compat.checkpoints.tensors_in(module).values():
            has_values = was_initialized and (id(x) in saved or _compat.tensors.version_of(x))
            if id(x) not in given and (id(x) in replacements.empty or not has_values):
                chosen[id(x)] = x
    return chosen


def _with_the_models_names(
    model: Any, state: dict[Any, Any], own: dict[str, str]
) -> dict[Any, Any]:
    naming = library.naming_of(model, own)
    names: dict[Any, Any] = {}
    fusions: dict[str, Fusion] = {}
    for key in sorted((key for key in state if isinstance(key, str)), key=naming.order):
        name, converter, pattern = naming.of(key)
        if name in own and converter is not None and isinstance(state[key], Saved):
            fusion = fusions.setdefault(name, Fusion(model, converter, name))
            fusion.sources.append((key, pattern, state[key]))
            names[key] = None
        elif converter is None and (name in own or key not in own.values()):
            names[key] = name
    result = renamed(state, lambda key: names.get(key, key))
    for fusion in fusions.values():
        result.update({name: Fused(fusion, name, x) for name, x in fusion.shapes().items()})
    return result


def _follow_ties(model: Any, values: dict[str, Any], replacements: Replacements) -> None:
    """Ties what the file has once, which `to_empty()` unties, and unties what differs there.

    `values` has each name of one tied weight, with the file's value or None.
    """
    places = {x: (model.get_submodule(x.rpartition(".")[0]), x.rpartition(".")[2]) for x in values}
    lead = next((name for name, value in values.items() if value is not None), None)
    if lead is None:
        return
    shared, is_blank = getattr(*places[lead]), not library.was_initialized(model)
    for name, value in values.items():
        tensor = getattr(*places[name])
        if tensor is shared and _differ(values[lead], value):
            _announce_untying(model, name, lead)
            replacements.untie(*places[name])
        elif tensor is not shared and tensor.shape == shared.shape:
            # In a model that has had values, a module that has not is one that the user put there.
            is_lacking = value is None and (is_blank or library.was_initialized(places[name][0]))
            is_equal = value is not None and is_blank and not _differ(values[lead], value)
            if (is_lacking or is_equal) and not _compat.checkpoints.is_fully_sharded(model):
                replacements.replace(*places[name], shared)
                replacements.empty.pop(id(tensor), None)


def _announce_untying(model: Any, name: str, lead: str) -> None:
    problem = f'The model ties "{name}" to "{lead}", and the file has other values for each.'
    cure = "Set tie_word_embeddings=False in its configuration."
    if _compat.checkpoints.is_fully_sharded(model):
        raise RuntimeError(f"{problem} FSDP cannot untie them. {cure}")
    warnings.warn(f"{problem} It gets a parameter that no optimizer has yet. {cure}", stacklevel=1)


def _differ(one: Any, other: Any) -> bool:
    if not (isinstance(one, Saved) and isinstance(other, Saved)) or one.shape != other.shape:
        return False
    first, second = one.tensor, other.tensor.to(one.tensor.dtype)
    if first.is_set_to(second) or torch.equal(first, second):
        return False
    return not bool(first.isnan().any()) or not torch.equal(first.nan_to_num(), second.nan_to_num())
