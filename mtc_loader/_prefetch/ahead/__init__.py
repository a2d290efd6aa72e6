"""What a pass needs only if it reads ahead, or if its iterator is kept for the next loop."""

from .dropped import LostBatchWarning
from .forks import join_readers_of
from .read_ahead import ReadAheadPass, passes_over
from .snapshots import Snapshot

__all__ = ["LostBatchWarning", "ReadAheadPass", "Snapshot", "join_readers_of", "passes_over"]
