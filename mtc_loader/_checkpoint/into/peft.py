"""Loads an adapter into a PEFT model. PEFT's own function gives the entries their names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def _saved_names(model: Any, adapter: str) -> list[str]:
    options = {"adapter_name": adapter, "save_embedding_layers": False}
    return list(loaded("peft", "get_peft_model_state_dict")(model, **options))


def is_adapter_of(model: Any, state: dict[Any, Any], found: Survey, files: Shards) -> bool:
    """An adapter's file leaves the adapter's name out of its keys, and a model's does not."""
    if (adapter := _adapter_of(model)) is None or all(map(found.expects, state)):
        return False
    is_named_so = Path(files.sources[0].name).name.startswith("adapter_model.")
    return is_named_so or any(
        x in state and not found.expects(x) for x in _saved_names(model, adapter)
    )


def load_adapter(
    model: Any,
    state: dict[Any, Any],
    found: Survey,
    load: Callable[[dict[Any, Any], Conventions], Any],
) -> Any:
    adapter = str(_adapter_of(model))
    saved = {key.removeprefix("base_model.model.") for key in state}
    lacking = [
        x for x in _saved_names(model, adapter) if x.removeprefix("base_model.model.") not in saved
    ]
    is_prompt = model.peft_config[adapter].is_prompt_learning

    def load_state_dict(named: dict[Any, Any], **_options: object) -> Any:
        del model.load_state_dict
        own = [name for name in found.by_plain_name if adapter in name.split(".")]
        # PEFT may have converted older keys, and it loads a prompt by itself afterwards.
        missing = lacking if any(name not in named for name in own) else []
        named = {key: x for key, x in named.items() if not is_prompt or found.expects(key)}
        return load(values_of(named, Outline(named)), Conventions(found.tensors.keys(), missing))

    read_all(state, list(state))
    vars(model)["load_state_dict"] = load_state_dict
    try:
        return loaded("peft", "set_peft_model_state_dict")(model, dict(state), adapter)
    except KeyError as error:
        raise RuntimeError(f"Missing key(s) in state_dict: {error}.") from error
    finally:
        vars(model).pop("load_state_dict", None)
