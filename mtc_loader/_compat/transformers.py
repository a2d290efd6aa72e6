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


def tied_names(model: Any) -> dict[str, str]:
    """The name of each weight that the configuration ties, and that of its source."""
    return dict(find(model, "all_tied_weights_keys") or {})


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
    for module in model.modules():
        tensors = tensors_in(module).values()
        marks[id(module)] = module, not any(id(x) in chosen for x in tensors)
        marks |= {id(x): (x, id(x) not in chosen) for x in tensors}
    before = [vars(owner).get(_INITIALIZED, MISSING) for owner, _ in marks.values()]
    for owner, is_done in marks.values():
        vars(owner)[_INITIALIZED] = is_done
    try:
        run()
    finally:
        for (owner, _), mark in zip(marks.values(), before, strict=True):
            vars(owner).pop(_INITIALIZED, None)
            vars(owner).update({} if mark is MISSING else {_INITIALIZED: mark})
