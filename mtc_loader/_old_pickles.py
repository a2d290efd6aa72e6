"""The private names in pickles of commit 97c5ffb, and what they stand for now."""

import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from . import _options
from ._prefetch import Prefetcher, PrefetchStats
from ._workers import Channel, PackedCollate, open_channel, packed_collate


class _CopyOptions(NamedTuple):
    use_pinned_staging: Any
    pack_cpu_tensors: Any
    min_packed_alignment_bytes: Any
    max_packed_chunk_bytes: Any
    independent_outputs: Any
    contiguous: Any
    exclude: Any
    convert_numpy: Any


class _Settings(Mapping[str, Any]):
    """The settings object of an old pickle, which reads like today's dict of settings."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._values = {name: value for name, value in state.items() if name != "options"}
        self._values |= state["options"]._asdict()

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class _PackingCollate(PackedCollate):
    def __setstate__(self, state: dict[str, Any]) -> None:
        PackedCollate.__init__(self, state["__wrapped__"], state["_channel"])
        vars(self).update({name: value for name, value in state.items() if name[0] != "_"})


def _channel(options: _CopyOptions) -> Channel | None:
    return open_channel(_options.check(_options.Options, options._asdict()))


_MODULES: dict[str, dict[str, object]] = {
    "_channel": {"Channel": _channel},
    "_hand_off": {"PackingCollate": _PackingCollate, "packed_collate": packed_collate},
    "_pipeline": {"Settings": _Settings},
    "_prefetcher": {"Prefetcher": Prefetcher, "_Inner": Prefetcher},
    "_stats": {"PrefetchStats": PrefetchStats},
}


def install() -> None:
    vars(_options)["CopyOptions"] = _CopyOptions
    for name, members in _MODULES.items():
        module = sys.modules[f"{__package__}.{name}"] = types.ModuleType(f"{__package__}.{name}")
        vars(module).update(members)
    # Allowing the class with add_safe_globals covers only its present name.
    torch.serialization.add_safe_globals([(PrefetchStats, f"{__package__}._stats.PrefetchStats")])
