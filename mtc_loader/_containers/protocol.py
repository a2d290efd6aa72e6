"""How a container is taken apart.

An opener returns the container's children, their keys (None for positions), and a function that
builds a new container from the moved children and the device. The device is None where the batch
is only being restored after a worker's hand-off. That function must pickle, and hold no child.
An opener may return a Treatment instead, for an instance that is a leaf after all.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._extension import _C

Rebuild = Callable[[list[Any], torch.device | None], Any]
Parts = tuple[Sequence[Any], Sequence[Any] | None, Rebuild]
Opener = Callable[[Any], Parts | _C.Treatment]
