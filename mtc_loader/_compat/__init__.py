"""Every use of another library's private name, in one module for each library.

Each function looks its names up when it is called, and says so in its result where one is missing.
Its caller then takes a plain route. No library is imported here but torch: another one's objects
can only turn up once the program has imported it.
"""

from . import (
    callers,
    checkpoints,
    dataloader,
    lightning,
    nodes,
    pyg,
    tensors,
    torchvision,
    transformers,
)
from .probes import is_unpatched, loaded, method_of

__all__ = [
    "callers",
    "checkpoints",
    "dataloader",
    "is_unpatched",
    "lightning",
    "loaded",
    "method_of",
    "nodes",
    "pyg",
    "tensors",
    "torchvision",
    "transformers",
]
