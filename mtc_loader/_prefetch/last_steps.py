"""`transform` and `out` for a wrapping loader, which may take a batch before it yields the last."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._copy import write_out
from .._options import Settings
from .adapters import Wrapping


class _Failure:
    """Passes through the wrapping loader in place of a batch. Raised there, it would end it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _attempt(transform: Callable[[Any], Any], batch: Any) -> Any:
    try:
        try:
            return transform(batch)
        except StopIteration as error:  # It would pass for the end of the source.
            raise RuntimeError("the transform raised StopIteration") from error
    except Exception as error:
        return _Failure(error)


class LastSteps:
    """Divides them between the inner prefetcher and the outer one."""

    def __init__(self, wrapping: Wrapping, device: torch.device, settings: Settings) -> None:
        self._device, self._settings = device, settings
        self.given = {name: settings[name] for name in ("transform", "out")}
        transform = settings["transform"]
        attempt = None if transform is None else partial(_attempt, transform)
        # Only inside can it overlap the step, but it must see the batches that are delivered.
        self._outside = attempt if wrapping.regroups else None
        self.inner = {"transform": None if wrapping.regroups else attempt, "out": None}

    def finish(self, batch: Any) -> Any:
        if self._outside is not None:
            batch = self._outside(batch)
        if type(batch) is _Failure:
            raise vars(batch).pop("error")  # Its traceback leads back to the holder.
        return write_out(batch, self._device, self._settings)
