"""torchdata's StatefulDataLoader, and the Loader of its nodes."""

from typing import Any

from torch.utils.data import DataLoader

from .._compat import loaded
from .._compat.nodes import iterator_attribute, process_mapper
from .._prefetch import Adapter

_PACKAGE = "torchdata.stateful_dataloader"
_NODES = "torchdata.nodes"


class TorchdataAdapter(Adapter):
    def loader_behind(self, source: Any) -> Any:
        if type(source) is not loaded(_NODES, "Loader"):
            return None
        is_wrapper = type(source.root) is loaded(_NODES, "IterableWrapper")
        stock = (DataLoader, loaded(_PACKAGE, "StatefulDataLoader"))
        is_known = is_wrapper and iterator_attribute(source.root) is not None
        return source.root.iterable if is_known and type(source.root.iterable) in stock else None

    def keeper_of(self, source: Any) -> tuple[object, str] | None:
        name = None if self.loader_behind(source) is None else iterator_attribute(source.root)
        return None if name is None else (source.root, name)

    def repositions_at_iter(self, source: object) -> bool:
        stock, methods = loaded(_NODES, "Loader"), ("__iter__", "load_state_dict", "state_dict")
        is_loader = stock is not None and isinstance(source, stock)
        return is_loader and all(getattr(type(source), x) is getattr(stock, x) for x in methods)

    def loaders_inside(self, source: Any) -> list[Any]:
        base, loader = loaded(_NODES, "BaseNode"), loaded(_NODES, "Loader")
        if base is None or self.loader_behind(source) is not None:
            return []
        nodes, found = [source.root if isinstance(source, loader) else source], []
        seen = set()
        for node in nodes:  # The list grows during the loop.
            if isinstance(node, base) and id(node) not in seen:
                seen.add(id(node))
                parts = vars(node)
                several = parts.get("source_nodes")
                nodes += [parts.get("source"), *(several.values() if type(several) is dict else ())]
                is_loader = isinstance(parts.get("iterable"), DataLoader)
                found.append(parts["iterable"] if is_loader else process_mapper(node))
        return [each for each in found if each is not None]
