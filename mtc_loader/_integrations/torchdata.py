"""torchdata's StatefulDataLoader, and the Loader of its nodes."""

from .._compat import loaded
from .._prefetch import Adapter, starts_afresh

_PACKAGE = "torchdata.stateful_dataloader"


def _iterates_as(source: object, module: str, name: str) -> bool:
    method = loaded(module, f"{name}.__iter__")
    return method is not None and getattr(type(source), "__iter__", None) is method


class TorchdataAdapter(Adapter):
    def starts_afresh(self, source: object) -> bool:
        if _iterates_as(source, f"{_PACKAGE}.sampler", "BatchSampler"):
            return starts_afresh(source.sampler)  # type: ignore[attr-defined]
        names = ("RandomSampler", "StatefulDistributedSampler")
        return any(_iterates_as(source, f"{_PACKAGE}.sampler", name) for name in names)

    def is_like_torchs(self, source: object) -> bool:
        return _iterates_as(source, _PACKAGE, "StatefulDataLoader")

    def moves_only_next_pass(self, source: object, method: str) -> bool:
        loaders = (loaded(_PACKAGE, "StatefulDataLoader"), loaded("torchdata.nodes", "Loader"))
        return method == "load_state_dict" and isinstance(source, tuple(filter(None, loaders)))
