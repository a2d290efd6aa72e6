"""Hugging Face Accelerate."""

import warnings

from .._compat import loaded
from .._prefetch import Adapter, Wrapping
from .sharding import lacks_sharding


class AccelerateAdapter(Adapter):
    def wrapping_of(self, source: object) -> Wrapping | None:
        cls = loaded("accelerate.data_loader", "DataLoaderAdapter")
        # Its `__class__` claims to be the inner loader's.
        if cls and issubclass(type(source), cls) and "base_dataloader" in vars(source):
            dispatcher = loaded("accelerate.data_loader", "DataLoaderDispatcher")
            regroups = bool(dispatcher) and issubclass(type(source), dispatcher)
            return Wrapping("base_dataloader", "device", regroups)
        return None

    def before_iter(self, source: object) -> bool:
        if _process_count() > 1 and lacks_sharding(source):
            warnings.warn(
                "This Prefetcher's DataLoader is not sharded, and accelerator.prepare() cannot see "
                "into a Prefetcher. Use Prefetcher(accelerator.prepare(loader)).",
                stacklevel=3,
            )
        return False


def _process_count() -> int:
    is_initialized = loaded("accelerate.state", "is_initialized")
    if is_initialized is None or not is_initialized():
        return 1
    return int(loaded("accelerate.state", "PartialState")().num_processes)
