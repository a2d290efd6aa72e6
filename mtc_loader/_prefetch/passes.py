"""The iterators that a prefetcher hands to its consumer."""

import itertools
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from .._extension import _C
from .ahead import ReadAheadPass

if TYPE_CHECKING:
    from .pipeline import Pipeline

    _Map = map[Any]
else:
    _Map = map


class PassIterator(_Map):
    """Delivers the batches of one queue.

    It is a `map` so that its `next()` runs no Python, in which Ctrl-C could lose a batch. A pass
    that is read on demand has no other owner, so a `break` drops the source's iterator at once.
    """

    queue: _C.BatchQueue
    pipeline: "Pipeline"
    reference: "PassReference | None" = None

    def __new__(cls, queue: _C.BatchQueue, pipeline: "Pipeline") -> Self:
        self = super().__new__(cls, next, itertools.repeat(queue))
        self.queue, self.pipeline = queue, pipeline
        return self

    def __len__(self) -> int:
        return self.pipeline.source.length_of_iterator()

    def __bool__(self) -> bool:
        return True


class PassReference:
    """Counts one iterator of a pass that reads ahead. The pass stops with the last one."""

    def __init__(self, read_ahead: ReadAheadPass) -> None:
        self._read_ahead = read_ahead
        read_ahead.references += 1

    def __del__(self) -> None:
        self._read_ahead.references -= 1
        if self._read_ahead.references == 0:
            self._read_ahead.leave()
