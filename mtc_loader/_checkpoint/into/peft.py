"""Loads an adapter into a PEFT model. PEFT's own function gives the entries their names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..._compat import loaded
from ..outline import Outline
from ..shards import Shards
from .loading import Conventions
from .survey import Survey
from .values import read_all, values_of


def _adapter_of(model: Any) -> str | None:
    """The name of the active adapter, or None for any other model."""
    if loaded("peft", "PeftModel") is None or not getattr(model, "peft_config", None):
        return None
    active = getattr(model, "active_adapters", None) or list(model.peft_config)
    return str((active() if callable(active) else active)[0])


def _saved(model: Any, adapter: str, found: Survey) -> dict[str, Any]:
    """What PEFT would save. It gets blank tensors, since it would gather sharded ones."""
    blanks = {key: torch.empty(x.shape, device="meta") for key, x in found.tensors.items()}
    options = {"adapter_name": adapter, "save_embedding_layers": False}
    return dict(loaded("peft", "get_peft_model_state_dict")(model, blanks, **options))


def is_adapter_of(model: Any, state: dict[Any, Any], found: Survey, files: Shards) -> bool:
    """An adapter's file leaves the adapter's name out of its keys, and a model's does not."""
    if (adapter := _adapter_of(model)) is None:
        return False
    if Path(files.sources[0].name).name.startswith("adapter_model."):
        return not any(found.expects(key) and adapter in key.split(".") for key in state)
    strangers = {key for key in state if not found.expects(key)}
    return bool(strangers) and not strangers.isdisjoint(_saved(model, adapter, found))


def load_adapter(
    model: Any,
    state: dict[Any, Any],
    found: Survey,
    load: Callable[[dict[Any, Any], Conventions], Any],
) -> Any:
    adapter = str(_adapter_of(model))
    saved = {key.removeprefix("base_model.model.") for key in state}
    wanted = _saved(model, adapter, found)
    lacking = [x for x in wanted if x.removeprefix("base_model.model.") not in saved]
    # PEFT loads a prompt by itself, after all else.
    is_prompt = model.peft_config[adapter].is_prompt_learning
    prompt = {key: x.shape for key, x in wanted.items() if is_prompt and not found.expects(key)}
    for key, shape in prompt.items():
        if (given := getattr(state.get(key), "shape", None)) != shape:
            raise RuntimeError(f"size mismatch for {key}: the file has {given}, the model {shape}.")

    def load_state_dict(named: dict[Any, Any], **_options: object) -> Any:
        del model.load_state_dict
        own = [name for name in found.by_plain_name if adapter in name.split(".")]
        # PEFT may have converted older keys.
        missing = lacking if not own or any(name not in named for name in own) else []
        named = {key: x for key, x in named.items() if key not in prompt or found.expects(key)}
        return load(values_of(named, Outline(named)), Conventions(found.tensors.keys(), missing))

    read_all(state, list(state))
    vars(model)["load_state_dict"] = load_state_dict
    try:
        return loaded("peft", "set_peft_model_state_dict")(model, dict(state), adapter)
    except KeyError as error:
        raise RuntimeError(f"Missing key(s) in state_dict: {error}.") from error
    finally:
        vars(model).pop("load_state_dict", None)
