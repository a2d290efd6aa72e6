"""The private names of Hugging Face's Trainer, and of its rules for loading a model."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .checkpoints import tensors_in
from .probes import MISSING, find, loaded

_INITIALIZED = "_is_hf_initialized"

#: The methods that get a batch before the Trainer's own code has moved it.
TRAINERS_MOVERS = (
    *("get_batch_samples", "training_step", "prediction_step", "evaluation_loop"),
    *("_prepare_inputs", "_prepare_input"),
)


def is_imported() -> bool:
    return loaded("transformers.modeling_utils", "PreTrainedModel") is not None


def is_model(model: object) -> bool:
    cls = loaded("transformers.modeling_utils", "PreTrainedModel")
    return cls is not None and isinstance(model, cls)


class Naming(NamedTuple):
    #: For a file's key: the model's name, and the converter and its pattern if one takes the value.
    of: Callable[[str], tuple[str, Any, Any]]
    #: The key by which the library sorts a file's keys, which orders the experts.
    order: Callable[[str], Any]


def naming_of(model: Any, own: Mapping[str, object]) -> Naming:
    """How `from_pretrained` names a file's keys. Before version 5, it only changes the prefix."""
    base = model.base_model_prefix
    rules_of = loaded("transformers.conversion_mapping", "get_model_conversion_mapping")
    parts = "rename_source_key", "dot_natural_key", "WeightRenaming", "WeightConverter"
    rename, order, *kinds = found = [loaded("transformers.core_model_loading", x) for x in parts]
    if rules_of is None or None in found:

        def by_prefix(key: str) -> tuple[str, Any, Any]:
            choices = key, key.removeprefix(f"{base}."), f"{base}.{key}"
            return next(filter(own.__contains__, choices), key), None, None

        return Naming(by_prefix, str)
    rules = rules_of(model)
    renamings, converters = ([x for x in rules if isinstance(x, kind)] for kind in kinds)
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def by_rules(key: str) -> tuple[str, Any, Any]:
        name, pattern = rename(key, renamings, converters, base, own)
        if name not in own and key in own:
            name, pattern = key, None
        return name, by_pattern.get(pattern), pattern

    return Naming(by_rules, order)


def tied_groups(model: Any) -> list[list[str]]:
    """The names of the weights that the configuration ties. Each group begins with its source."""
    expand, groups = find(model, "get_expanded_tied_weights_keys"), dict[str, list[str]]()
    for name, source in (expand(all_submodels=True) if expand is not None else {}).items():
        groups.setdefault(source, [source]).append(name)
    return list(groups.values())


def was_initialized(module: torch.nn.Module) -> bool:
    """Whether the library has given the module values once. It gives none on the meta device."""
    return bool(vars(module).get(_INITIALIZED))


def forgiven_keys(model: Any, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
    """Those of the missing and of the unexpected keys that `from_pretrained` does not report."""
    adjust = find(model, "_adjust_missing_and_unexpected_keys")
    if adjust is None or list(inspect.signature(adjust).parameters) != ["loading_info"]:
        return set(), set()
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    if missing or unexpected:
        adjust(report)
    return missing - report.missing_keys, unexpected - report.unexpected_keys


def planned_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    plan_for = find(model, "_get_dtype_plan")
    matcher = loaded("transformers.core_model_loading", "build_glob_alternation")
    plan = plan_for(dtype) if plan_for is not None and matcher is not None else {}
    if not plan:
        return dtype
    pattern, globs, _ = matcher(list(plan))
    return dtype if (found := pattern.search(name)) is None else plan[globs[found.lastgroup]]


def initialize(model: Any, chosen: set[int]) -> None:
    """Has the model initialise the tensors with these ids, and leave all others alone."""
    run = find(model, "initialize_weights")
    # Before version 5, the library's initialisers do not look at a tensor's mark.
    if not chosen or run is None or loaded("transformers.initialization", "copy_") is None:
        return
    marks: dict[int, tuple[Any, bool]] = {}
    for module in reversed(list(model.modules())):  # A parent may initialise a child's tensor.
        own = {id(x): (x, id(x) not in chosen) for x in tensors_in(module).values()}
        inner = [marks.get(id(x), (x, False)) for x in module.children()]
        marks |= own | {id(module): (module, all(x[1] for x in (*own.values(), *inner)))}
        if not chosen.isdisjoint(own):
            _forget_lengths(module)
    before = [vars(owner).get(_INITIALIZED, MISSING) for owner, _ in marks.values()]
    for owner, is_done in marks.values():
        vars(owner)[_INITIALIZED] = is_done
    try:
        run()
    finally:
        for (owner, _), mark in zip(marks.values(), before, strict=True):
            vars(owner).pop(_INITIALIZED, None)
            vars(owner).update({} if mark is MISSING else {_INITIALIZED: mark})


def _forget_lengths(module: torch.nn.Module) -> None:
    """A dynamic rotary embedding notes for which length it has last changed its buffers."""
    if (original := vars(module).get("original_max_seq_len")) is not None:
        vars(module).update({x: original for x in vars(module) if x.endswith("max_seq_len_cached")})
