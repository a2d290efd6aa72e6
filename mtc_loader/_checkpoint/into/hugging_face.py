"""Loads a Transformers model by the rules of `from_pretrained`, which the library is asked for."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._compat import transformers as library
from ..._devices import CPU
from .loading import Conventions
from .names import renamed
from .replacements import Replacements
from .survey import Survey
from .values import Saved, Unread, read_together


class _Fusion:
    """One of the library's conversions, such as that of all experts into one weight."""

    def __init__(self, model: Any, converter: Any, name: str) -> None:
        self._model, self._converter, self._name = model, converter, name
        self._results: dict[str, torch.Tensor] = {}
        #: The key, the pattern that it has matched, and the value of each source.
        self.sources: list[tuple[str, str, Saved]] = []

    def shapes(self) -> dict[str, torch.Size]:
        blanks = [torch.empty_like(value.tensor, device="meta") for _, _, value in self.sources]
        try:
            results = self._run(blanks)
        except Exception:  # It reads values, or it fails in the same way with real tensors.
            results = self._run(self._read(CPU, None))
        return {name: tensor.shape for name, tensor in results.items()}

    def take(self, name: str, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
        """Each result is kept only until it is taken."""
        if name not in self._results:
            self._results = self._run(self._read(device, dtype))
        return self._results.pop(name).to(device)

    def _read(self, device: torch.device, dtype: torch.dtype | None) -> list[torch.Tensor]:
        return read_together([value for _, _, value in self.sources], device, dtype)

    def _run(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converter)
        for (key, pattern, _), tensor in zip(self.sources, tensors, strict=True):
            converter.add_tensor(self._name, key, pattern, lambda tensor=tensor: tensor)
        try:
            results = converter.convert(self._name, model=self._model, config=self._model.config)
        except (RuntimeError, KeyError, ValueError) as error:
            raise RuntimeError(
                f'The file\'s tensors do not make "{self._name}": {error}'
            ) from error
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


class _Fused(Unread):
    def __init__(self, fusion: _Fusion, name: str, shape: torch.Size) -> None:
        super().__init__(shape)
        self.fusion, self.name = fusion, name

    def read(self, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.fusion.take(self.name, device, dtype)


def dtypes_of(model: object) -> Callable[[str, torch.dtype], torch.dtype]:
    """The dtype in which to make a tensor. The library keeps some modules in float32."""
    if not library.is_model(model):
        return lambda _name, dtype: dtype
    return functools.partial(library.planned_dtype, model)


def converted(
    model: Any, state: dict[Any, Any], found: Survey, replacements: Replacements
) -> tuple[dict[Any, Any], Conventions]:
    """The state under the names of the plain model, and what else the library would do."""
    if not library.is_model(model):
        return state, Conventions()
    own = found.by_plain_name
    if not all(key in own or found.expects(key) for key in state):
        state = _with_the_models_names(model, state, own)
    _follow_ties(model, state, own, replacements)
    found = replacements.survey()
    absent = {name for name, key in own.items() if name not in state and key not in state}
    unknown = {key for key in state if isinstance(key, str) and not found.expects(key)}
    forgiven, stale = library.forgiven_keys(model, absent, unknown)
    for key in stale:
        del state[key]
    saved = set(map(id, found.tensors.values()))
    tensors = [x for each in model.modules() for x in _compat.checkpoints.tensors_in(each).values()]
    # After to_empty(), a buffer that no file holds has no values either.
    prepared = {id(x) for x in tensors if id(x) not in saved}
    prepared |= {id(found.tensors.get(own[name])) for name in forgiven} & replacements.empty.keys()
    prepare = functools.partial(library.initialize, model, prepared)
    return state, Conventions({own[name] for name in forgiven}, (), prepare, prepared)


def _with_the_models_names(
    model: Any, state: dict[Any, Any], own: dict[str, str]
) -> dict[Any, Any]:
    naming = library.naming_of(model, own)
    names: dict[Any, Any] = {}
    fusions: dict[str, _Fusion] = {}
    for key in sorted((key for key in state if isinstance(key, str)), key=naming.order):
        name, converter, pattern = naming.of(key)
        if name in own and converter is not None and isinstance(state[key], Saved):
            fusion = fusions.setdefault(name, _Fusion(model, converter, name))
            fusion.sources.append((key, pattern, state[key]))
            names[key] = None
        elif converter is None and (name in own or key not in own.values()):
            names[key] = name
    result = renamed(state, lambda key: names.get(key, key))
    for fusion in fusions.values():
        result.update({name: _Fused(fusion, name, x) for name, x in fusion.shapes().items()})
    return result


def _follow_ties(
    model: Any, state: dict[Any, Any], own: dict[str, str], replacements: Replacements
) -> None:
    """Ties what the file has once, which `to_empty()` unties, and unties what differs there."""

    def place(name: str) -> tuple[torch.nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return model.get_submodule(path), attribute

    for pair in library.tied_names(model).items():
        if not all(name in own for name in pair):
            continue
        values = [state.get(name, state.get(own[name])) for name in pair]
        tensors = [getattr(*place(name)) for name in pair]
        if values.count(None) == 1 and tensors[0] is not tensors[1]:
            lacking = values.index(None)
            if tensors[0].shape == tensors[1].shape:
                replacements.replace(*place(pair[lacking]), tensors[1 - lacking])
                replacements.empty.pop(id(tensors[lacking]), None)
        elif tensors[0] is tensors[1] and _differ(*values):
            replacements.untie(*place(pair[0]))


def _differ(one: Any, other: Any) -> bool:
    if not (isinstance(one, Saved) and isinstance(other, Saved)) or one.shape != other.shape:
        return False
    is_same = one.tensor.is_set_to(other.tensor)
    return not is_same and not torch.equal(one.tensor, other.tensor.to(one.tensor.dtype))
