"""A source's state after each batch in flight, so that a checkpoint is never ahead."""

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._extension import _C
from ..adapters import ADAPTERS
from ..source import Source

_SMALLEST_COMPARED_BYTES = 64 * 1024
_NOT_ASKED = (
    "This source cannot be asked for its state between resuming and its first batch, and no batch "
    "has been delivered since. The state that you loaded still holds."
)


def copy_state(state: Any, earlier: Any = None) -> Any:
    """A deep copy, which shares with an earlier copy whatever has not changed since."""
    try:
        return _C.copy_state(state, earlier, _copy_other)
    except RecursionError:
        return copy.deepcopy(state)


def _copy_other(value: Any, earlier: Any, memo: dict[int, Any]) -> Any:
    return earlier if _is_same_index_array(value, earlier) else copy.deepcopy(value, memo)


def _is_same_index_array(value: Any, earlier: Any) -> bool:
    """Only integer arrays count, since equal floating-point values can differ in their bits."""
    if type(value) is not type(earlier):
        return False
    if type(value) is torch.Tensor:
        if not all(
            x.is_cpu and x.layout == torch.strided and not vars(x) for x in (value, earlier)
        ):
            return False
        equal: Any = torch.equal
        is_integer = value.dtype in (torch.int64, torch.int32) and not value.is_nested
    else:
        equal = np.array_equal
        is_integer = type(value) is np.ndarray and value.dtype.kind in "iu"
    large = is_integer and value.nbytes >= _SMALLEST_COMPARED_BYTES
    return bool(large and value.dtype == earlier.dtype and equal(value, earlier))


@dataclass(slots=True)
class Snapshot:
    """The state after so many entries, or the error that asking for it gave."""

    entries: int
    state: Any = None
    error: Exception | None = None

    def restore(self) -> Any:
        if self.error is not None:
            raise _copy_of(self.error)
        return copy_state(self.state)


def _copy_of(error: Exception) -> Exception:
    """Copies a stored error. Raising the original would keep the caller's frames for ever."""
    try:
        twin = type(error).__new__(type(error), *error.args)
        vars(twin).update(vars(error))
        return twin if str(twin) == str(error) else copy.copy(error)
    except Exception:
        return RuntimeError(f"the source's state_dict() raised {error!r}")


class StateSnapshots:
    """The source's state after each batch in flight. The reader writes, and any thread reads."""

    def __init__(self, source: Source) -> None:
        #: False where nothing is read ahead, or the source's state describes another pass.
        self.is_current = True
        self._source = source
        self._snapshots: deque[Snapshot] = deque()

    def record_start(self, delivered: int) -> None:
        """Records the state before a loop pulls its first batch."""
        if not any(adapter.forbids_asking_yet(self._source.iterable) for adapter in ADAPTERS):
            self.record(delivered, delivered)
        elif self._lacks(delivered):
            self._snapshots.append(Snapshot(delivered, error=RuntimeError(_NOT_ASKED)))

    def record(self, entries: int, delivered: int) -> None:
        """Records the state after so many reads, unless that state is recorded already."""
        if not self._lacks(entries):
            return
        snapshots = self._snapshots
        earlier = snapshots[-1].state if snapshots else None
        try:
            snapshot = Snapshot(entries, copy_state(self._source.iterable.state_dict(), earlier))
        except Exception as error:
            snapshot = Snapshot(entries, error=error.with_traceback(None))
        snapshots.append(snapshot)
        while len(snapshots) > 1 and snapshots[1].entries <= delivered:
            snapshots.popleft()

    def as_of(self, delivered: int) -> Snapshot | None:
        snapshots = reversed(self._snapshots.copy())
        return next((each for each in snapshots if each.entries <= delivered), None)

    def forget(self) -> None:
        self._snapshots = deque()

    def _lacks(self, entries: int) -> bool:
        is_known = self._snapshots and self._snapshots[-1].entries >= entries
        return not is_known and self.is_current
