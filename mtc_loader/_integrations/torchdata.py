"""torchdata's StatefulDataLoader, and the Loader of its nodes."""

from typing import Any

from torch.utils.data import DataLoader

from .._compat import loaded, process_mapper
from .._prefetch import Adapter, starts_afresh

_PACKAGE = "torchdata.stateful_dataloader"
_NODES = "torchdata.nodes"


def _iterates_as(source: object, module: str, name: str) -> bool:
    method = loaded(module, f"{name}.__iter__")
    return method is not None and getattr(type(source), "__iter__", None) is method


class TorchdataAdapter(Adapter):
    def loader_behind(self, source: Any) -> Any:
        if type(source) is not loaded(_NODES, "Loader"):
            return None
        is_wrapper = type(source.root) is loaded(_NODES, "IterableWrapper")
        stock = (DataLoader, loaded(_PACKAGE, "StatefulDataLoader"))
        return source.root.iterable if is_wrapper and type(source.root.iterable) in stock else None

    def loaders_inside(self, source: Any) -> list[Any]:
        base, loader = loaded(_NODES, "BaseNode"), loaded(_NODES, "Loader")
        if base is None or self.loader_behind(source) is not None:
            return []
        nodes, found = [source.root if isinstance(source, loader) else source], []
        seen = set()
        for node in nodes:  # It grows meanwhile.
            if isinstance(node, base) and id(node) not in seen:
                seen.add(id(node))
                parts = vars(node)
                several = parts.get("source_nodes")
                nodes += [parts.get("source"), *(several.values() if type(several) is dict else ())]
                is_loader = isinstance(parts.get("iterable"), DataLoader)
                found.append(parts["iterable"] if is_loader else process_mapper(node))
        return [each for each in found if each is not None]

    def starts_afresh(self, source: object) -> bool:
        inner = self.sampler_inside(source)
        return self.draws_at_its_start(source) if inner is None else starts_afresh(inner)

    def sampler_inside(self, sampler: Any) -> Any:
        is_batcher = _iterates_as(sampler, f"{_PACKAGE}.sampler", "BatchSampler")
        return sampler.sampler if is_batcher else None

    def draws_at_its_start(self, sampler: object) -> bool:
        names = ("RandomSampler", "StatefulDistributedSampler")
        return any(_iterates_as(sampler, f"{_PACKAGE}.sampler", name) for name in names)

    def is_like_torchs(self, source: object) -> bool:
        return _iterates_as(source, _PACKAGE, "StatefulDataLoader")

    def moves_only_next_pass(self, source: object, method: str) -> bool:
        loaders = (loaded(_PACKAGE, "StatefulDataLoader"), loaded(_NODES, "Loader"))
        return method == "load_state_dict" and isinstance(source, tuple(filter(None, loaders)))
