"""WebDataset's, timm's and litdata's loaders, which are built around a DataLoader."""

from typing import Any

from torch.utils.data import DataLoader

from .._compat import loaded
from .._prefetch import Adapter


class WebDatasetAdapter(Adapter):
    def loader_behind(self, source: Any) -> Any:
        if type(source) is not loaded("webdataset", "WebLoader") or len(source.pipeline) != 1:
            return None
        return source.pipeline[0] if type(source.pipeline[0]) is DataLoader else None

    def loaders_inside(self, source: Any) -> list[Any]:
        cls = loaded("webdataset", "DataPipeline")
        if cls is None or not isinstance(source, cls) or self.loader_behind(source) is not None:
            return []
        return [stage for stage in source.pipeline if isinstance(stage, DataLoader)]


class TimmAdapter(Adapter):
    def loader_behind(self, source: object) -> Any:
        return source if self.keeper_of(source) else None

    def keeper_of(self, source: object) -> tuple[object, str] | None:
        is_timms = type(source) is loaded("timm.data.loader", "MultiEpochsDataLoader")
        return (source, "iterator") if is_timms and hasattr(source, "iterator") else None


class LitdataAdapter(Adapter):
    def forbids_asking_yet(self, source: Any) -> bool:
        # The loader's dataset would overwrite the epoch of a loaded state with the one that it had
        # before.
        cls = loaded("litdata", "StreamingDataLoader")
        return cls is not None and isinstance(source, cls) and getattr(source, "restore", True)
