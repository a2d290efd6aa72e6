"""torchdata's StatefulDataLoader, and the Loader of its nodes."""

from .._compat import loaded
from .._prefetch import Adapter, starts_afresh

_PACKAGE = "torchdata.stateful_dataloader"


def _inherits(source: object, module: str, name: str, method: str = "__iter__") -> bool:
    theirs = loaded(module, f"{name}.{method}")
    return theirs is not None and getattr(type(source), method, None) is theirs


class TorchdataAdapter(Adapter):
    def starts_afresh(self, source: object) -> bool:
        if _inherits(source, f"{_PACKAGE}.sampler", "BatchSampler"):
            return starts_afresh(source.sampler)  # type: ignore[attr-defined]
        names = ("RandomSampler", "StatefulDistributedSampler")
        return any(_inherits(source, f"{_PACKAGE}.sampler", name) for name in names)

    def is_like_torchs(self, source: object) -> bool:
        return _inherits(source, _PACKAGE, "StatefulDataLoader")

    def moves_only_next_pass(self, source: object, method: str) -> bool:
        loaders = ((_PACKAGE, "StatefulDataLoader"), ("torchdata.nodes", "Loader"))
        return any(_inherits(source, *loader, method) for loader in loaders)
