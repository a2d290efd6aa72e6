"""What `load_state_dict` would write, and where the user's code would run meanwhile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _compat

Target = torch.nn.Module | Mapping[str, torch.Tensor]


@dataclass
class Survey:
    """A target's tensors and hooks. A hook is assumed to write only to its own module's tree."""

    #: The target's tensors by key, in the order of their loading.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    extra_states: list[str] = field(default_factory=list)
    #: Each key without the names that wrappers add, and the key itself.
    by_plain_name: dict[str, str] = field(default_factory=dict)
    #: The counters of batch norms, which a checkpoint of their first version lacks.
    counters: list[str] = field(default_factory=list)
    #: The keys of tensors after whose loading the user's code runs before another is loaded.
    before_code: set[str] = field(default_factory=set)
    #: The prefixes of the modules that have hooks, of the children that `set_extra_state()` may
    #: replace, and of submodules that are None.
    hooked: tuple[str, ...] = ()
    replaceable: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    #: Whether `load_state_dict` does more than to copy each value.
    runs_code: bool = False

    def expects(self, key: Any) -> bool:
        return key in self.tensors or key in self.by_plain_name or key in self.extra_states

    def mark_code(self) -> None:
        self.runs_code = True
        if self.tensors:
            self.before_code.add(next(reversed(self.tensors)))


def survey(target: Target) -> Survey:
    if not isinstance(target, torch.nn.Module):
        return Survey(dict(target))
    found = Survey()
    if (
        not _compat.checkpoints.loads_as_stock(target)
        or torch.__future__.get_swap_module_params_on_conversion()
    ):
        found.hooked, found.runs_code = ("",), True
    _visit(target, "", "", found)
    return found


def _visit(module: torch.nn.Module, prefix: str, plain: str, found: Survey) -> None:
    loading = _compat.checkpoints.loading_of(module)
    found.runs_code |= loading.has_torchs_hooks or loading.counter is not None
    if loading.is_hooked:
        found.hooked += (prefix,)
        found.mark_code()
    for name, tensor in loading.tensors.items():
        found.tensors[prefix + name] = tensor
        found.by_plain_name[plain + name] = prefix + name
    if loading.counter is not None:
        found.counters.append(prefix + loading.counter)
    if loading.extra_state is not None:
        found.extra_states.append(prefix + loading.extra_state)
        found.by_plain_name[plain + loading.extra_state] = prefix + loading.extra_state
        found.replaceable += (prefix,)
        found.mark_code()
    wrapped, is_in_keys = _compat.checkpoints.wrapped_child(module)
    for name, child in loading.children.items():
        own = f"{prefix}{name}." if is_in_keys or name != wrapped else prefix
        if child is None:
            found.ignored += (own,)
        else:
            _visit(child, own, plain if name == wrapped else f"{plain}{name}.", found)
